#!/bin/bash
name=$1
slurm-miso run -- python train.py "$name.txt"
echo "$name" >> experiments.txt

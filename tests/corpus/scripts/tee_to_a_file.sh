#!/bin/bash
slurm-miso run -- python train.py - | tee rows.txt

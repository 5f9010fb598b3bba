#!/bin/bash
rm -rf out
mkdir -p out
slurm-miso run -- python train.py out/rows.txt

#!/bin/bash
number=$(slurm-miso once -- sh -c 'echo x >> counter.txt; wc -l < counter.txt')
mkdir -p "version_$number"
slurm-miso run -- python train.py "version_$number/rows.txt"

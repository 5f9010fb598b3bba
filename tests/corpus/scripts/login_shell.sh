#!/bin/bash -l
#SBATCH --time=30
source ~/.bashrc
ml cuda
time slurm-miso run -- python train.py "$PROJECT-rows.txt"

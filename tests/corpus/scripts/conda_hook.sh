#!/bin/bash
#SBATCH --nodes=1 --ntasks=1
eval "$(conda shell.bash hook)"
conda activate torch
export LR=0.01
srun slurm-miso run -- python train.py rows.txt
conda deactivate

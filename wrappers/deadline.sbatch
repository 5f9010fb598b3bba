#!/bin/bash
# Slurm warns job steps, not scripts, so the wrapper runs under srun. Near the limit it saves and exits with 75.
#SBATCH --gres=mig
#SBATCH --time=2
#SBATCH --signal=USR1@60
srun slurm-miso run -- python train.py "$@"

#!/bin/bash
# Slurm sends --signal to job steps and not to the script, so the wrapper runs under srun. Near the time limit, the
# program saves and the wrapper exits with 75.
#SBATCH --gres=mig
#SBATCH --time=2
#SBATCH --signal=USR1@60
srun slurm-miso run -- python train.py "$@"

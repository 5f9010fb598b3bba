#!/bin/bash
# Any of the Python examples: sbatch python.sbatch lightning_train.py
#SBATCH --gres=mig
slurm-miso run -- python "$@"

#!/bin/bash
# The simplest resizable job. Submit these examples from this folder: sbatch train.sbatch
#SBATCH --gres=mig
#SBATCH --time=10
slurm-miso run -- python train.py "$@"

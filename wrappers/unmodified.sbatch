#!/bin/bash
# A program that nobody will modify, described by its signal and its output.
#SBATCH --gres=mig
slurm-miso run --signal USR1 --progress 'step (\d+) of (\d+)' -- ./count.sh "$@"

#!/bin/bash
# An unmodified program. The options name the signal that makes it save, and the format of its progress lines.
#SBATCH --gres=mig
slurm-miso run --signal USR1 --progress 'step (\d+) of (\d+)' -- ./count.sh "$@"

#!/bin/bash
# An array. Any one task can be resized, and each has its own checkpoint directory.
#SBATCH --gres=mig:5gb
#SBATCH --array=1-6%3
slurm-miso run -- python train.py --steps $((20 * SLURM_ARRAY_TASK_ID))

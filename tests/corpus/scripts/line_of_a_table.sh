#!/bin/bash
#SBATCH --array=2
options=$(sed -n "${SLURM_ARRAY_TASK_ID}p" grid.txt)
slurm-miso run -- python train.py rows.txt $options

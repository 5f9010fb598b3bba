#!/bin/bash
#SBATCH --array=3
RATES=(0.1 0.01)
SIZES=(32 64)
rate=${RATES[$((SLURM_ARRAY_TASK_ID % ${#RATES[@]}))]}
size=${SIZES[$((SLURM_ARRAY_TASK_ID / 2))]}
mkdir -p sweep
slurm-miso run -- python train.py "sweep/$(printf %03d "$SLURM_ARRAY_TASK_ID").txt" --lr "$rate" --batch "$size"

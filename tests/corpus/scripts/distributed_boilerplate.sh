#!/bin/bash
#SBATCH --ntasks-per-node=1
export MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_PORT=$((20000 + RANDOM % 10000))
COMMAND="python train.py rows.txt --world-size $SLURM_NNODES"
echo "$COMMAND"
srun --unbuffered slurm-miso run -- $COMMAND

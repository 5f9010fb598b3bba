#!/bin/bash
#SBATCH --job-name=train
#SBATCH --cpus-per-task=2
#SBATCH --time=00:30:00
set -euo pipefail
module purge
module load cuda/12.4 python/3.11
source venv/bin/activate
cd "$SLURM_SUBMIT_DIR"
export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK
OUT=runs/$SLURM_JOB_NAME-$SLURM_JOB_ID/rows.txt
mkdir -p "$(dirname "$OUT")"
slurm-miso run -- python -u train.py \
    "$OUT" --epochs 3
wc -l < "$OUT" >> evaluated.txt

#!/bin/bash
# A resize reruns the script from the top, and skips what is finished.
#SBATCH --gres=mig
set -e
slurm-miso once -- echo "preparing the data"
slurm-miso run --stage warm-up -- python train.py --steps 20
slurm-miso run --stage main -- python train.py "$@"
echo "all stages are done"

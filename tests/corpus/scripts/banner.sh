#!/bin/bash
echo "Job $SLURM_JOB_ID began on $(hostname) at $(date)"
cat <<END
Partition: $SLURM_JOB_PARTITION
Devices:   $CUDA_VISIBLE_DEVICES
END
nvidia-smi
env | grep ^SLURM_JOB_ | sort
slurm-miso run -- python train.py - > rows.txt
echo "It took $SECONDS s"

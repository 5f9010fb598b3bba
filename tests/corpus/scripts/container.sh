#!/bin/bash
module load apptainer
export APPTAINERENV_CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES
slurm-miso run -- apptainer exec --nv pytorch.sif python train.py rows.txt

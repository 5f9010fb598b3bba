#!/bin/bash
. ./settings.env
slurm-miso run -- srun python train.py /dev/stdout --lr "$LR" | tee -a rows.txt

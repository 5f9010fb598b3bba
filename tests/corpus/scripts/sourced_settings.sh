#!/bin/bash
. ./settings.env
slurm-miso run -- srun python train.py - --lr "$LR" | tee -a rows.txt

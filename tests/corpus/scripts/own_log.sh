#!/bin/bash
mkdir -p logs
exec >> logs/job.log 2>&1
[ -d results ] || mkdir -p results
/usr/bin/env python -m slurm_miso run -- python train.py results/rows.txt && mv results finished

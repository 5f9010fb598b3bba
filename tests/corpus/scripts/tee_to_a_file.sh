#!/bin/bash
slurm-miso run -- python train.py /dev/stdout | tee rows.txt

#!/bin/bash
[ -e rows.txt ] || slurm-miso run -- python train.py rows.txt

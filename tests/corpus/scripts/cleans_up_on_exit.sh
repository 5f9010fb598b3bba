#!/bin/bash
work=scratch/$SLURM_JOB_ID
mkdir -p "$work"
trap 'rm -rf "$work"' EXIT
slurm-miso run -- python train.py "$work/rows.txt"
cp "$work/rows.txt" final.txt

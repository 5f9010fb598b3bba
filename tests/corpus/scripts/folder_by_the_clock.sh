#!/bin/bash
out=runs/$(date +%s%N)
mkdir -p "$out"
slurm-miso run -- python train.py "$out/rows.txt"
cat runs/*/rows.txt > rows.txt
ls runs | wc -l > folders.txt
rm -r runs

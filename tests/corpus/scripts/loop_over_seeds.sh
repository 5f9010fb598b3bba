#!/bin/bash
for seed in 1 2; do
    echo "Seed $seed"
    slurm-miso run --stage "seed$seed" -- python train.py "rows-$seed.txt" --seed "$seed"
done
cat rows-*.txt > all.txt

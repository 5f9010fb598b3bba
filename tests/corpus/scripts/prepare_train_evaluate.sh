#!/bin/bash
set -e
slurm-miso once -- sh -c 'echo prepared >> data.txt'
slurm-miso run --stage pretrain -- python train.py model.txt
slurm-miso once -- cp model.txt pretrained.txt
slurm-miso run --stage finetune -- python train.py model.txt --finetune
cp model.txt final.txt

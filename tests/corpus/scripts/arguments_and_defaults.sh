#!/bin/sh
model=${1:-resnet}
case $model in
    resnet) depth=50 ;;
    vit) depth=12 ;;
    *) echo "unknown model $model" >&2; exit 2 ;;
esac
exec slurm-miso run -- python train.py "$model.txt" --depth "$depth"

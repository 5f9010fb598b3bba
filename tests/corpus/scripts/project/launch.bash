#!/bin/bash
set -e
cd "$(dirname "$0")"
source settings.env
python train.py "$1" --lr "$LR"
cp "$1" archived.txt

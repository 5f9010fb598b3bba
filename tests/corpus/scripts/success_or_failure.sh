#!/bin/bash
log() { echo "[$(date +%T)] $*"; }
log "starting"
if slurm-miso run -- env LR=0.3 python train.py rows.txt; then
    echo succeeded >> status.txt
else
    echo failed >> status.txt
fi

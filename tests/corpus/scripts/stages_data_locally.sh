#!/bin/bash
cp grid.txt "$SLURM_TMPDIR"
slurm-miso run -- python train.py rows.txt --data "$SLURM_TMPDIR/grid.txt"

#!/bin/bash
slurm-miso run -- bash launch.bash rows.txt

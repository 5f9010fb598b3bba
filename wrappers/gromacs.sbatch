#!/bin/bash
# GROMACS, given a prepared run such as md.tpr: sbatch gromacs.sbatch md
#SBATCH --gres=mig
slurm-miso run --preset gromacs -- gmx mdrun -nt 1 -deffnm "$1"

"""MIG slices for Slurm jobs. This file imports nothing, so that `from slurm_miso import job` stays light."""

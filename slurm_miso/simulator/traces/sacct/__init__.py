"""Slurm's accounting records, as `sacct` exports them."""

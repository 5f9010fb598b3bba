"""A private, real Slurm on loopback, with the real daemon and hooks. Only the GPUs are emulated."""

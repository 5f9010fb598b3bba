"""The wrapper, `slurm-miso run`. It stays clear of numpy and the like, since every restart waits for its imports."""

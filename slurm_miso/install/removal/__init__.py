"""`slurm-miso uninstall`."""

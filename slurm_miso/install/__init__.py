"""Installs, checks and uninstalls slurm-miso on a cluster. The sandbox is set up by the same code."""

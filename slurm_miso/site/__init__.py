"""What slurm-miso puts on a cluster. The sandbox is set up by the same code."""

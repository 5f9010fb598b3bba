"""What slurm-miso puts on a cluster, checks there, and takes away again. The sandbox is set up by the same code."""

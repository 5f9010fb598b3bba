"""`slurm-miso calibrate`: one program on each size in turn."""

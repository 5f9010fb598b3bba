"""`slurm-miso calibrate`, which measures one program on each slice size in turn."""

"""`slurm-miso rehearse`: compares an interrupted run of a program with an undisturbed one. It needs no cluster."""

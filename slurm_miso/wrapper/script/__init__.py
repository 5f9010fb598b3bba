"""Puts the script of a running wrapper, or of a rehearsal, to the test of `slurm_miso.script`."""

"""Gives managed GPUs their `mig` GRES in slurm.conf and gres.conf, at a moment when that kills no job."""

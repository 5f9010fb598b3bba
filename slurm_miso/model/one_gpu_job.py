"""A job that has asked Slurm for one whole GPU, as routing sees it."""

OPT_OUT = "whole-gpu"  # in a job's Comment; the submit plugin puts it in AdminComment for SLURM_MISO_ROUTE=off

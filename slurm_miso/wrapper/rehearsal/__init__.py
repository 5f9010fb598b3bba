"""`slurm-miso rehearse`: compares an interrupted run of a program with an undisturbed one. It needs no cluster."""

from slurm_miso.wrapper.rehearsal.findings import Findings, as_lines
from slurm_miso.wrapper.rehearsal.procedure import rehearse

__all__ = ["Findings", "as_lines", "rehearse"]

"""Slurm's own rules, restated for the jobs that wait behind the gate. docs/slurm-rules.md lists them."""

"""The daemon's effects: it reads Slurm and the spool, stores the ledger, and carries out what `control` decides."""

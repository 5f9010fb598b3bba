"""The daemon's decisions, free of I/O and of the clock. `reconcile.reconcile` is the entry point."""

"""How fast a job would run on each size."""

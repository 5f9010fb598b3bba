"""The daemon's side of the pool: submits, extends and ends the leases under which GPUs are cut."""

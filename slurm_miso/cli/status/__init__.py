"""What `status` and `explain` show. Both read only what an ordinary user on a login node can read."""

"""What `status` and `explain` show. They read only what an ordinary user on a login node can."""

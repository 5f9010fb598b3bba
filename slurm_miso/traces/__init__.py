"""Files of jobs and speeds, as people save them."""

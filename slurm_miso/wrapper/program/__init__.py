"""One start of the user's program: its processes, its output, and what it reports."""

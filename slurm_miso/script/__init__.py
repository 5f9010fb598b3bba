"""The script's test: whether the lines that a requeue repeats are known to be safe. No line of a script is executed."""

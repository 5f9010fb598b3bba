"""Gives slices to jobs that asked for one whole GPU."""

"""Estimates how fast a job would run on each slice size."""

"""Moves running jobs by checkpoint and requeue."""

"""Reads and writes job traces and speed measurements."""

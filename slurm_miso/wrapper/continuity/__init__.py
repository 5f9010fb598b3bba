"""Sees that each start of a program continues the previous one, with the same files and from where it saved."""

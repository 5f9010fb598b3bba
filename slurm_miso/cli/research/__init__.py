"""The commands that simulate, one to a module. None needs root or a cluster."""

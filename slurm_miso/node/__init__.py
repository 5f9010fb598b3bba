"""The Python part of the hooks, which run as root on a compute node.

This package must be quick to import, because Slurm starts no job on a node while an epilog runs there.
"""

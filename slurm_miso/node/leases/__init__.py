"""The node's side of the pool: turns a leased GPU into one that can be cut, and gives it back as it was.

A lease is `ready` when slices may be cut, and `unusable` if MIG mode could not be turned on. It is `returning` until
its slices have gone and its mode is back, and `stuck` while that fails.
"""

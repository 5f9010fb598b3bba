"""What the PyTorch, Lightning and Trainer adapters share. docs/architecture.md explains how a resume works.

These modules run inside the user's Python, which may be 3.8. `startup` and the modules that it imports load before the
program does, so they use only the standard library.
"""

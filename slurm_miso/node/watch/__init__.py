"""Measures each one-GPU job from its node, and changes nothing. See docs/routing.md."""

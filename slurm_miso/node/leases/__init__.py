"""The node's side of the pool: turns a leased GPU into one that can be cut, and gives it back as it was."""

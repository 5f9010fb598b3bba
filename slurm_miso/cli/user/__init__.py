"""The users' commands, one to a module."""

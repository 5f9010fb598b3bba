"""Builds the snapshot that a policy sees: what each job may be given, and the room that there is."""

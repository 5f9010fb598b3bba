"""Records what jobs and nodes report, and keeps each user's history."""

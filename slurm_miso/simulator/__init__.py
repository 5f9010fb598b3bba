"""Replays a trace under the very policies that the daemon runs. docs/simulator.md has its rules."""

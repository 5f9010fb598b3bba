"""Replays a trace under the same policies that the daemon runs. docs/simulator.md describes the model."""

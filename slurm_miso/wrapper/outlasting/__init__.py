"""Lets a job outlast its time limit and a crash."""

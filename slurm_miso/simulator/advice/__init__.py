"""Estimates what a site would gain from slices, by replaying its job history."""

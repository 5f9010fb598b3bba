"""Admits waiting jobs to their slices, and holds back those whose start would fail."""

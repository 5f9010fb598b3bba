"""A self-contained HTML report, and its plots as files."""

"""Reads and writes CSV files, with messages that name the line of a mistake."""

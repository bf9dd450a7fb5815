"""Finds what went wrong in a run, from its draws and statistics."""

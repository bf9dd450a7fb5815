"""Runs a torch function, and records its operations as a graph."""

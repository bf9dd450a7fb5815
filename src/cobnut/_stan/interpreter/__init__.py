"""Runs a checked program on its data. What is known is computed, and the rest becomes a graph."""

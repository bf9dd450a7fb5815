"""Keeps what a model computes across its rows at its fitted value."""

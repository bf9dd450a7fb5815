"""Reads and checks Stan programs."""

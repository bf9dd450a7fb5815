"""Families of one real number."""

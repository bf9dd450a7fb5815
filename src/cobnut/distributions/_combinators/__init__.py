"""Distributions that are made from others."""

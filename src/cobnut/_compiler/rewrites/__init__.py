"""Rewrites that take work out of a sum's loop."""

"""Checks that keep a running model's meaning, and refuse it where that is in doubt."""

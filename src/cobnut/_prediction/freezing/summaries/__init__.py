"""Follows a run on the fitted rows, to find the calls that summarise them. `finder.py` leads it."""

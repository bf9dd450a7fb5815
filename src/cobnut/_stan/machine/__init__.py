"""The state of a running Stan program, in which the turns of a loop run side by side."""

"""From a list of loops to C, and the headers that it calls."""

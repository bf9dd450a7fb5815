"""The graph that running a Stan program on its data leaves: operations on arrays, joined element by element."""

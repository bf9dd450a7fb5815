"""Where chains start: a search from the prior and the box, and jumps between the modes that it finds."""

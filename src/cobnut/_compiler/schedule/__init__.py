"""From expressions to an ordered list of loops."""

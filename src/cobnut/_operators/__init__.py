"""How a kernel becomes a torch operation. Knows no statistics."""

"""From a graph of torch operations to expressions."""

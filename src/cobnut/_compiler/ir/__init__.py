"""The two intermediate forms: a graph of torch operations, and expressions for one element."""

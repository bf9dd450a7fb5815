"""`Data`, and the readers that make it from files and frames."""

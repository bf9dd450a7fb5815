"""The C for matrix products and for tiles of rows."""

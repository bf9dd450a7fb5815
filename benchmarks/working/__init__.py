"""Ten models at working size, with simulated data."""

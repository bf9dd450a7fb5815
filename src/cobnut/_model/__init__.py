"""`Model`, which a model function speaks to, and how that function is run."""

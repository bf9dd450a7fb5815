"""`Model`, whose methods a model function calls, and how that function is run."""

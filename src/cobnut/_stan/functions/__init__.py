"""What each built-in function computes. `library/` has their signatures."""

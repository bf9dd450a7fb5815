"""`cn.sample`: its options and choices, its store, and its division among ranks."""

"""NUTS, its adaptation, and the engine that runs them."""

"""`cn.optimize` and `cn.laplace`."""

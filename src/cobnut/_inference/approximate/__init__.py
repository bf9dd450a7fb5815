"""`cn.optimize`, `cn.laplace`, `cn.pathfinder` and `cn.variational`."""

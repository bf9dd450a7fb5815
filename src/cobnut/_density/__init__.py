"""A model as a compiled log density: `cn.compile`, and the cost model that chooses its engine."""

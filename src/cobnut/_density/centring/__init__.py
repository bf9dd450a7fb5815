"""The coordinates in which the sampler moves: hierarchical parameters, centred as far as suits the data."""

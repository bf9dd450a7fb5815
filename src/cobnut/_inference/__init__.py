"""Algorithms that run on a model's density, and the engines that run samplers."""

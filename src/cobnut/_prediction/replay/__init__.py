"""Runs a model again at given values of its parameters, and draws from its sites."""

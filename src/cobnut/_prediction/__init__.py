"""Runs a model forwards: draws from its prior, predictions, and the likelihood of each row."""

"""Runs a model forwards: prior and posterior predictive draws, and the pointwise log likelihood.

`replay/` computes a model's distributions at given parameter values, and draws from them. `freezing/` keeps the
summaries of the fitted rows, such as a predictor's mean, when the rows are new.
"""

"""Families of one real number.

A family lies in the file of its name, or of the family that it derives from: `Exponential`, `Chi2` and `InverseGamma`
are in gamma.py, and `ContinuousBernoulli` and `RelaxedBernoulli` in bernoulli.py.
"""

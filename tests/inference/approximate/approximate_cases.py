"""Posteriors whose answers are known."""

import numpy as np
import torch

from cobnut import distributions as D

RANDOM = np.random.default_rng(1)
X = RANDOM.normal(size=(60, 3)) * [1e-3, 1, 1e3] + [0, 50, 0]
DATA = {"X": np.column_stack([X, np.ones(60)]), "y": RANDOM.normal(size=60)}
COVARIANCE = np.linalg.inv(DATA["X"].T @ DATA["X"])
CENTRE = np.linalg.lstsq(DATA["X"], DATA["y"])[0]


def regression(m, X, y):
    m.observe("y", D.Normal(X @ m.param("b", shape=4), 1), y)


def mixture(weights, *normals):
    return lambda m: m.param(
        "x", D.Mixture(D.Categorical(torch.tensor(weights)), [D.Normal(*each) for each in normals])
    )

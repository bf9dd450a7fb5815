"""Where both sides are timed: plausible values of each working model's parameters, a little different in each chain.

Only an ODE's cost depends on the point. Far from its posterior, either side's solver would run to its limit of steps.
"""

import numpy as np

SCATTER = 0.05  # The relative difference between chains.


def _levels(codes):
    return int(codes.max()) + 1


def crossed(normal, X, y, **codes):
    effects = {f"z_{name}": normal(_levels(code)) for name, code in codes.items()}
    return {"a": -0.5, "b": 0.3 * normal(X.shape[1]), **effects, **{f"sd_{name}": 0.5 for name in codes}}


def volatility(normal, y):
    return {"mu": -1, "sigma": 0.2, "persistence": 0.9, "z": normal(len(y))}


def horseshoe(normal, X, y):
    return {"tau": 0.01, "local": np.exp(normal(X.shape[1])), "slab": 1, "z": normal(X.shape[1]), "a": 0.1}


def spatial(normal, y, **_):
    return {"field": normal(len(y)) / 2, "rho": 0.7, "noise": normal(len(y)), "sigma": 0.3, "a": 0.1, "b": 0.3}


def saas(normal, X, y):
    return {"tau": 0.1, "local": np.exp(normal(X.shape[1])), "outputscale": 2, "noise": 0.05, "mean": 0.1}


def exact_gp(normal, X, y):
    return {"lengthscale": [0.7, 1.5, 5], "outputscale": 2, "noise": 0.01, "mean": 0.1}


def pharmacokinetics(normal, times, y):
    return {"typical": [0, 2, 2.3], "spread": [0.3] * 3, "km": 4, "z": normal(y.shape[1], 3), "sigma": 0.1}


def hmm(normal, y):
    return {"move": 0.05 + 0.8 * np.eye(4), "mu": [-3, -1, 1, 3], "sigma": 0.6}


def network(normal, X, y):
    weights = {"w0": normal(10, 32), "w1": normal(32, 32), "w2": normal(32, 1)}
    return weights | {"b0": normal(32), "b1": normal(32), "b2": normal(1), "sigma": 0.5}


def ordinal(normal, group, X, y):
    effects = {"factor": np.linalg.cholesky(0.2 + 0.8 * np.eye(4)), "spread": [0.5] * 4, "z": normal(_levels(group), 4)}
    return effects | {"cuts": [-2, -0.7, 0.7, 2], "b": [0.5, -0.3, 0.2]}


def make(name, data, chains):
    """By name, with a row for each chain. Fewer chains get the first rows of more."""
    r, points = np.random.default_rng(1), {}
    for index, (key, value) in enumerate(globals()[name](lambda *shape: r.normal(size=shape), **data).items()):
        scatter = SCATTER * (key not in ("move", "factor"))  # Those would leave their supports.
        points[key] = value * (1 + scatter * np.random.default_rng(index).uniform(-1, 1, (chains, *np.shape(value))))
    return points

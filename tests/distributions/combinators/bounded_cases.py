"""Cases of Truncated and Censored, whose references are derived from their base's."""

from types import SimpleNamespace

import mpmath as mp
import numpy as np
from scipy.interpolate import PchipInterpolator

from cobnut import distributions as D
from tests.distributions.continuous.continuous_cases import UNIVARIATE
from tests.distributions.harness import Case

BASES = {case.name: case for case in UNIVARIATE if case.tails}


def _between(base, parameters, low, high):
    """P(low < X <= high), as a difference of the smaller tails. None is no bound."""
    below_low, above_low = (0, 1) if low is None else base.tails(*parameters, low)
    below_high, above_high = (1, 0) if high is None else base.tails(*parameters, high)
    return below_high - below_low if below_high < above_low else above_low - above_high


def truncated(name, sides, points, tail_points=None):
    """A point is (*parameters, *bounds, value), with the bounds that `sides` names."""
    base, sides = BASES[name], sides.split()

    def split(arguments):
        bounds = dict(zip(sides, arguments[-len(sides) :], strict=True))
        return arguments[: -len(sides)], bounds.get("low"), bounds.get("high")

    def make(*arguments):
        parameters, low, high = split(arguments)
        return D.Truncated(base.make(*parameters), low, high)

    def log_prob(*point):
        parameters, low, high = split(point[:-1])
        return base.log_prob(*parameters, point[-1]) - mp.log(_between(base, parameters, low, high))

    def tails(*point):
        (parameters, low, high), x = split(point[:-1]), point[-1]
        mass = _between(base, parameters, low, high)
        return _between(base, parameters, low, x) / mass, _between(base, parameters, x, high) / mass

    def twin(*arguments):
        """Interpolates the exact CDF between 100 of the draws, evenly spaced in rank."""

        def cdf(values):
            knots = np.unique(np.quantile(values, np.linspace(0, 1, 100), method="nearest"))
            with mp.workdps(40):
                levels = [float(tails(*map(mp.mpf, (*arguments, knot)))[0]) for knot in knots]
            return PchipInterpolator(knots, levels)(values)

        return SimpleNamespace(cdf=cdf)

    tail_points = points[1:] if tail_points is None else tail_points
    return Case(f"Truncated {name} by {' and '.join(sides)}", make, log_prob, points, tails, tail_points, twin)


def censored(name, side):
    """Every point at which the base's tails are tested, as a limit."""
    base, method = BASES[name], {"left": "log_cdf", "right": "log_survival"}[side]
    return Case(
        f"{name} censored on the {side}",
        lambda *parameters: D.Censored(base.make(*parameters), **{side: True}),
        lambda *point: base.reference(method, *point),
        [base.points[0], *base.tail_points],
    )


# fmt: off
TRUNCATED = [
    truncated(
        "Normal", "low high",
        [(0.5, 2, -1, 3, 1), (0, 1, 40, 41, 40.0625), (0, 1, -199.125, -199, -199.0078125), (0, 1, -8, 9, -7),
         (0, 1, 1, 1 + 2**-12, 1 + 2**-14), (0, 1, 1, 1.03125, 1.0078125), (0, 1, -1e-20, 3e-20, 2e-20)],
        [(0, 1, 40, 41, 40.0625), (0, 1, -199.125, -199, -199.0078125), (0, 1, -8, 9, -7), (0, 1, -9, 12, 11),
         (0, 1, 1, 1.03125, 1.0078125), (0, 1, 1, 2, 1 + 2**-20)],
    ),
    truncated("Normal", "low", [(0.5, 2, 1, 2), (0, 1, 100, 100.015625), (0, 1, -8, 1), (0, 1, 8, 50)]),
    truncated("Normal", "high", [(0.5, 2, 1, -1), (0, 1, -100, -100.015625), (0, 1, 8, 1)]),
    truncated(
        "Gamma", "low high", [(2.5, 1.5, 1, 3, 2), (3, 2, 500, 510, 501), (400, 1, 10, 11, 10.875)],
    ),
    truncated("Beta", "low", [(2.5, 1.5, 0.25, 0.5), (3, 400, 0.875, 0.8759765625)]),
    truncated("StudentT", "high", [(3.5, 0.5, 2, 1, -1), (3, 0, 1, -1e10, -2e10)], [(3, 0, 1, -30, -50)]),
    truncated("Cauchy", "low high", [(0.5, 2, -3, 8, 1), (0, 1, 1e20, 3e20, 2e20)], []),
    truncated("LogNormal", "high", [(0.5, 0.75, 3, 2), (0, 1, 1e-30, 0.99e-30)]),
    truncated("Weibull", "low", [(2, 1.5, 1, 2), (1, 2, 40, 40.015625)]),
]
# fmt: on

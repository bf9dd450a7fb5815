"""Stan's univariate distributions, as cobnut's. Their parameters are in Stan's order."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from cobnut import distributions as D
from cobnut._stan.dataflow import ops
from cobnut._stan.dataflow.boxes import Array, number
from cobnut._stan.dataflow.ops import Op
from cobnut._stan.functions.scalars import EXP, LOGISTIC
from cobnut._stan.functions.use import (
    A_NUMBER,
    FINITE,
    NOT_NEGATIVE,
    POSITIVE,
    PROBABILITY,
    PROPORTION,
    ZERO,
    Builtin,
    Range,
    Use,
)
from cobnut.distributions._continuous.wiener import log_passage

_LARGEST_RATE = 2**30  # Stan's integers have 32 bits.


@dataclass(eq=False)
class Family:
    make: Callable[..., Any]
    parameters: dict[str, Range]
    outcome: Range = A_NUMBER  # Stan rejects one outside it. Any other that has no mass has a density of zero.
    has_tails: bool = True
    # Whether `make` gives a family with just this density on the whole of its own support, as a prior needs.
    may_be_prior: bool = True
    check: Callable[..., None] | None = None  # Of what the arguments must meet together; the outcome may be None.
    # A parameter's place, the inverse of a link, and the family that takes the linked value, which is quicker.
    link: tuple[int, Op, str] | None = None
    density: Op = field(init=False)

    def __post_init__(self) -> None:
        # The compiler condenses a normal density's rows, and so must see them all.
        self.density = Op(lambda y, *args: self.of(y, *args).log_prob(y), is_cheap=self.make is D.Normal)
        self.tails = {
            "lcdf": Op(lambda y, *args: self.of(y, *args).log_cdf(y)),
            "lccdf": Op(lambda y, *args: self.of(y, *args).log_survival(y)),
        }
        self.draw = Op(self._draw, is_random=True)

    def of(self, like: Tensor, *args: Tensor) -> Any:
        return self.make(*args) if self.parameters else self.make(like.new_zeros(()))

    def _draw(self, like: Tensor, *args: Tensor) -> Tensor:
        """A sampler may raise, or halt a GPU, at an argument that has failed its check or is masked."""
        pairs = list(zip(args, self.parameters.values(), strict=True))
        is_valid = functools.reduce(
            torch.logical_and, (wanted.holds(x) & x.isfinite() for x, wanted in pairs), like == 0
        )
        spares = (
            0.5 if wanted in (PROBABILITY, PROPORTION) else 1.0 + place for place, (_, wanted) in enumerate(pairs)
        )
        safe = [torch.where(is_valid, x, spare) for x, spare in zip(args, spares, strict=True)]
        return torch.where(is_valid, self.make(*(safe or [like])).sample(), math.nan)

    def validate(self, use: Use, outcome: Array | None, args: tuple[Array, ...]) -> None:
        use.same_size(*(each for each in (outcome, *args) if each is not None and each.ndim > 1))
        for (name, wanted), value in zip(self.parameters.items(), args, strict=True):
            use.within(name, value, wanted)
        if self.check:
            self.check(use, outcome, *args)

    def log_density(self, use: Use, outcome: Array, *args: Array) -> Array:
        if self.link:
            place, inverse, name = self.link
            if (linked := use.machine.graph.operand(args[place], inverse)) is not None:
                return DISCRETE[name].log_density(use, outcome, *args[:place], linked, *args[place + 1 :])
        self.validate(use, outcome, args)
        use.within("the outcome", outcome, self.outcome)
        return use.total(use(self.density, outcome, *args))

    def log_tail(self, side: str, use: Use, outcome: Array, *args: Array) -> Array:
        use.same_size(*(each for each in (outcome, *args) if each.ndim > 1))
        self.validate(use, None, args)
        use.within("the outcome", outcome, A_NUMBER)
        terms = use(self.tails[side], outcome, *args)
        return terms if use.by_element else use.total(terms)

    def cdf(self, use: Use, *args: Array) -> Array:
        return use(EXP, self.log_tail("lcdf", use, *args))

    def rng(self, use: Use, *args: Array) -> Array:
        self.validate(use, None, args)
        draws = use(self.draw, ZERO, *args)
        use.require(
            use(_IS_DRAWN[self in DISCRETE.values()], draws), "each argument", "finite, and give draws that fit an int"
        )
        return draws


_IS_DRAWN = {False: A_NUMBER.holds, True: ops.arithmetic(lambda x: abs(x) < 2 * _LARGEST_RATE)}


class _Bounded:
    """A density that is zero outside some bounds, which may be parameters."""

    def __init__(self, family: Any, low: Tensor | float, high: Tensor | float = math.inf) -> None:
        self._family, self._low, self._high = family, low, high
        self.log_cdf, self.log_survival, self.sample = family.log_cdf, family.log_survival, family.sample

    def log_prob(self, y: Tensor) -> Tensor:
        return torch.where((y < self._low) | (y > self._high), -math.inf, self._family.log_prob(y))


class _Bernoulli(D.Bernoulli):
    def _log_prob(self, value: Tensor) -> Tensor:
        """Stan's outcome is 0 or 1, so one logarithm serves."""
        return (1 - value + (2 * value - 1) * self.probs).log()


class _Shifted:
    def __init__(self, family: Any, shift: Tensor | float) -> None:
        self._family, self._shift = family, shift

    def __getattr__(self, method: str) -> Callable[[Tensor], Tensor]:
        return lambda y: getattr(self._family, method)(y - self._shift)

    def sample(self) -> Tensor:
        return self._family.sample() + self._shift


def _discrete_range(low: Tensor, high: Tensor) -> _Shifted:
    return _Shifted(D.BetaBinomial(1.0, 1.0, high - low), low)


def _trials(use: Use, outcome: Array | None, trials: Array, *_: Array) -> None:
    if outcome is not None:
        use.at_most("the outcome", outcome, trials, "at most the number of trials")


def _interval(use: Use, _: Array | None, low: Array, high: Array) -> None:
    is_closed = use.name.startswith("discrete")
    use.require(use(ops.AT_MOST if is_closed else ops.LESS, low, high), "the lower bound", "below the upper one")


def _urn(use: Use, _: Array | None, draws: Array, successes: Array, failures: Array) -> None:
    use.at_most("N", draws, use(ops.ADD, successes, failures), "at most a + b")


_LOCATION_SCALE = {"the location": FINITE, "the scale": POSITIVE}
_SHAPE_SCALE = {"the shape": POSITIVE, "the scale": POSITIVE}
_FREEDOM = {"the degrees of freedom": POSITIVE}
_SHAPES = {"alpha": POSITIVE, "beta": POSITIVE}
_TRIALS = {"the number of trials": NOT_NEGATIVE}

CONTINUOUS = {
    "std_normal": Family(lambda zero: D.Normal(zero, 1.0), {}),
    "normal": Family(D.Normal, _LOCATION_SCALE),
    "cauchy": Family(D.Cauchy, _LOCATION_SCALE),
    "logistic": Family(D.Logistic, _LOCATION_SCALE),
    "double_exponential": Family(D.Laplace, _LOCATION_SCALE),
    "gumbel": Family(D.Gumbel, _LOCATION_SCALE),
    "student_t": Family(D.StudentT, _FREEDOM | _LOCATION_SCALE),
    "skew_normal": Family(D.SkewNormal, _LOCATION_SCALE | {"the shape": FINITE}),
    "exp_mod_normal": Family(D.ExGaussian, _LOCATION_SCALE | {"the rate": POSITIVE}),
    "skew_double_exponential": Family(
        lambda loc, scale, skew: D.AsymmetricLaplace(loc, scale / 2, skew), _LOCATION_SCALE | {"the skew": PROBABILITY}
    ),
    "lognormal": Family(D.LogNormal, _LOCATION_SCALE, POSITIVE),
    "loglogistic": Family(D.LogLogistic, {"the scale": POSITIVE, "the shape": POSITIVE}, POSITIVE),
    "exponential": Family(D.Exponential, {"the rate": POSITIVE}, NOT_NEGATIVE),
    "gamma": Family(D.Gamma, {"the shape": POSITIVE, "the rate": POSITIVE}, POSITIVE),
    "chi_square": Family(D.Chi2, _FREEDOM, NOT_NEGATIVE),
    "inv_gamma": Family(D.InverseGamma, _SHAPE_SCALE, POSITIVE),
    "inv_chi_square": Family(lambda nu: D.InverseGamma(nu / 2, 0.5), _FREEDOM, POSITIVE),
    "scaled_inv_chi_square": Family(
        lambda nu, scale: D.InverseGamma(nu / 2, nu * scale**2 / 2), _FREEDOM | {"the scale": POSITIVE}, POSITIVE
    ),
    "weibull": Family(lambda shape, scale: D.Weibull(scale, shape), _SHAPE_SCALE, NOT_NEGATIVE),
    "frechet": Family(lambda shape, scale: D.Frechet(scale, shape), _SHAPE_SCALE, POSITIVE),
    "rayleigh": Family(lambda scale: D.Weibull(scale * math.sqrt(2), 2.0), {"the scale": POSITIVE}, POSITIVE),
    "beta": Family(D.Beta, _SHAPES, PROBABILITY),
    "beta_proportion": Family(
        lambda mean, size: D.Beta(mean * size, (1 - mean) * size),
        {"the mean": PROPORTION, "the precision": POSITIVE},
        PROBABILITY,
    ),
    "von_mises": Family(
        D.VonMises, {"the location": FINITE, "the concentration": NOT_NEGATIVE}, has_tails=False, may_be_prior=False
    ),
    "uniform": Family(
        lambda low, high: _Bounded(D.Uniform(low, high), low, high),
        {"the lower bound": FINITE, "the upper bound": FINITE},
        may_be_prior=False,
        check=_interval,
    ),
    "pareto": Family(
        lambda least, shape: _Bounded(D.Pareto(least, shape), least),
        {"the minimum": POSITIVE, "the shape": POSITIVE},
        may_be_prior=False,
    ),
    "pareto_type_2": Family(
        lambda loc, scale, shape: _Bounded(D.GeneralizedPareto(loc, scale / shape, 1 / shape), loc),
        _LOCATION_SCALE | {"the shape": POSITIVE},
        may_be_prior=False,
    ),
}

DISCRETE = {
    "bernoulli": Family(
        _Bernoulli, {"the probability": PROBABILITY}, PROBABILITY, link=(0, LOGISTIC, "bernoulli_logit")
    ),
    "bernoulli_logit": Family(lambda logit: D.Bernoulli(logits=logit), {"the logit": A_NUMBER}, PROBABILITY),
    "binomial": Family(
        D.Binomial,
        _TRIALS | {"the probability": PROBABILITY},
        NOT_NEGATIVE,
        check=_trials,
        link=(1, LOGISTIC, "binomial_logit"),
    ),
    "binomial_logit": Family(
        lambda n, logit: D.Binomial(n, logits=logit), _TRIALS | {"the logit": FINITE}, NOT_NEGATIVE, check=_trials
    ),
    "beta_binomial": Family(lambda n, a, b: D.BetaBinomial(a, b, n), _TRIALS | _SHAPES),
    "poisson": Family(D.Poisson, {"the rate": NOT_NEGATIVE}, NOT_NEGATIVE, link=(0, EXP, "poisson_log")),
    "poisson_log": Family(lambda log: D.Poisson(log_rate=log), {"the log rate": A_NUMBER}, NOT_NEGATIVE),
    "neg_binomial": Family(lambda a, b: D.NegativeBinomial2(a / b, a), _SHAPES, NOT_NEGATIVE),
    "neg_binomial_2": Family(
        D.NegativeBinomial2,
        {"the mean": POSITIVE, "the precision": POSITIVE},
        NOT_NEGATIVE,
        link=(0, EXP, "neg_binomial_2_log"),
    ),
    "neg_binomial_2_log": Family(
        lambda log, size: D.NegativeBinomial2(log_mean=log, concentration=size),
        {"the log mean": FINITE, "the precision": POSITIVE},
        NOT_NEGATIVE,
    ),
    "beta_neg_binomial": Family(
        lambda r, a, b: D.BetaNegativeBinomial(b, a, r), {"r": POSITIVE} | _SHAPES, NOT_NEGATIVE
    ),
    "yule_simon": Family(lambda a: _Shifted(D.BetaNegativeBinomial(1.0, a, 1.0), 1), {"alpha": POSITIVE}, POSITIVE),
    "hypergeometric": Family(D.Hypergeometric, dict.fromkeys("Nab", NOT_NEGATIVE), NOT_NEGATIVE, check=_urn),
    "discrete_range": Family(_discrete_range, {"the lower bound": FINITE, "the upper bound": FINITE}, check=_interval),
}


def _log_wiener(y: Tensor, boundary: Tensor, delay: Tensor, bias: Tensor, drift: Tensor, *spread: Tensor) -> Tensor:
    return log_passage(y - delay, boundary, 1 - bias, -drift, *spread)


_WIENER = Op(_log_wiener)
_WIENER_RANGES = {"the boundary": POSITIVE, "the non-decision time": NOT_NEGATIVE, "the bias": PROBABILITY}


def _wiener(use: Use, y: Array, *args: Array) -> Array:
    """The density at the upper boundary. The arguments after the drift's sd are variabilities, or a precision."""
    if len(args) > 6 and any((each != 0).any() for each in args[5:7]):
        raise use.machine.error("cobnut does not support variability in the start or the non-decision time. Give 0.")
    for (name, wanted), value in zip(_WIENER_RANGES.items(), args, strict=False):
        use.within(name, value, wanted)
    use.require(use.elementwise(ops.LESS, args[1], y), "the outcome", "above the non-decision time")
    use.within("the drift's sd", args[4] if args[4:] else number(0), NOT_NEGATIVE)
    return use.total(use.elementwise(_WIENER, y, *args[:5]))


def _builtins() -> dict[str, Builtin]:
    found: dict[str, Builtin] = {"wiener_lpdf": _wiener}
    for suffix, families in (("lpdf", CONTINUOUS), ("lpmf", DISCRETE)):
        for name, family in families.items():
            found |= {f"{name}_{suffix}": family.log_density, f"{name}_rng": family.rng}
            if family.has_tails:
                found |= {f"{name}_{side}": functools.partial(family.log_tail, side) for side in family.tails}
                found[f"{name}_cdf"] = family.cdf
    return found


FAMILIES = _builtins()

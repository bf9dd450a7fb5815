"""Kullback-Leibler divergences that replace torch's own. Importing this module registers them.

torch's rules lose digits to cancellation (gamma, beta and Dirichlet), rely on its clamping of probabilities or wait
for the device (the discrete families), or refuse a subclass (Wishart).
"""

import itertools
import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import register_kl

from cobnut._operators.checks import require
from cobnut._special.stirling import deviance
from cobnut.constraints._supports import widest_dtype
from cobnut.distributions._base.family import REPLACEMENTS
from cobnut.distributions._continuous.beta import Beta
from cobnut.distributions._continuous.gamma import Gamma
from cobnut.distributions._discrete.bernoulli import Bernoulli
from cobnut.distributions._discrete.binomial import Binomial
from cobnut.distributions._discrete.categorical import ByClasses, Categorical, OneHotCategorical
from cobnut.distributions._discrete.geometric import Geometric
from cobnut.distributions._discrete.poisson import Poisson
from cobnut.distributions._multivariate.dirichlet import Dirichlet
from cobnut.distributions._multivariate.wishart import Wishart


def _register_in_float64(ours: type, theirs: type) -> None:
    names = REPLACEMENTS[theirs][1]

    def divergence(p: Any, q: Any) -> Tensor:
        first, second = getattr(p, names[0]), getattr(q, names[0])
        wide = widest_dtype(first.device)
        pair = [theirs(*[getattr(each, name).to(wide) for name in names], validate_args=False) for each in (p, q)]
        return torch.distributions.kl_divergence(*pair).to(torch.promote_types(first.dtype, second.dtype))

    for kinds in itertools.product((ours, theirs), repeat=2):
        if ours in kinds:
            register_kl(*kinds)(divergence)


_register_in_float64(Gamma, torch.distributions.Gamma)
_register_in_float64(Beta, torch.distributions.Beta)
_register_in_float64(Dirichlet, torch.distributions.Dirichlet)


def _terms(log_p: Tensor, log_q: Tensor) -> Tensor:
    """p log(p / q)."""
    never_p, never_q = log_p == -math.inf, log_q == -math.inf
    terms = log_p.exp() * torch.where(never_p | never_q, 0.0, log_p - log_q)
    return torch.where(never_q & ~never_p, math.inf, terms)


@register_kl(Bernoulli, Bernoulli)
def _of_one_trial(p: Any, q: Any) -> Tensor:
    first, second = p._probability(), q._probability()
    return _terms(first.log_p(), second.log_p()) + _terms(first.log_q(), second.log_q())


@register_kl(Binomial, Binomial)
def _binomial(p: Binomial, q: Binomial) -> Tensor:
    message = "kl_divergence: the second Binomial has total_count {}, above the first's. Give it no more trials."
    require(~(q.total_count > p.total_count), q.total_count, message)
    same = p.total_count * torch.where(p.total_count == 0, 0.0, _of_one_trial(p, q))
    unequal = torch.where(p.total_count > q.total_count, math.inf, math.nan).to(same.dtype)
    return torch.where(p.total_count == q.total_count, same, unequal)


@register_kl(Geometric, Geometric)
def _geometric(p: Geometric, q: Geometric) -> Tensor:
    return _of_one_trial(p, q) / p.probs


@register_kl(Categorical, Categorical)
@register_kl(OneHotCategorical, OneHotCategorical)
def _categorical(p: ByClasses, q: ByClasses) -> Tensor:
    return _terms(p.logits, q.logits).sum(-1)


@register_kl(Poisson, Poisson)
def _poisson(p: Poisson, q: Poisson) -> Tensor:
    return deviance(p.rate, q.rate, log_mean=q.log_rate)


@register_kl(Wishart, Wishart)
@register_kl(Wishart, torch.distributions.Wishart)
@register_kl(torch.distributions.Wishart, Wishart)
def _wishart(p: torch.distributions.Wishart, q: torch.distributions.Wishart) -> Tensor:
    """torch's rule for exponential families refuses two classes that differ."""
    ratio = torch.linalg.solve_triangular(q.scale_tril, p.scale_tril, upper=False)
    rows = torch.arange(p.event_shape[0], dtype=ratio.dtype, device=ratio.device)
    a, b = (0.5 * (each.df.unsqueeze(-1) - rows) for each in (p, q))
    by_row = 0.5 * p.df.unsqueeze(-1) * (ratio.square().sum(-1) - 1) + b.lgamma() - a.lgamma() + (a - b) * a.digamma()
    return by_row.sum(-1) - q.df * ratio.diagonal(dim1=-2, dim2=-1).log().sum(-1)

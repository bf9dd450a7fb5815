"""Kullback-Leibler divergences whose formulas in torch count on its clamps, or wait for the device."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import register_kl

from cobnut._operators.checks import require
from cobnut._special.stirling import deviance
from cobnut.distributions._discrete.bernoulli import Bernoulli
from cobnut.distributions._discrete.binomial import Binomial
from cobnut.distributions._discrete.categorical import ByClasses, Categorical, OneHotCategorical
from cobnut.distributions._discrete.geometric import Geometric
from cobnut.distributions._discrete.poisson import Poisson


def _terms(log_p: Tensor, log_q: Tensor) -> Tensor:
    """p log(p / q)."""
    never_p, never_q = log_p == -math.inf, log_q == -math.inf
    terms = log_p.exp() * torch.where(never_p | never_q, 0.0, log_p - log_q)
    return torch.where(never_q & ~never_p, math.inf, terms)


@register_kl(Bernoulli, Bernoulli)
def _of_one_trial(p: Any, q: Any) -> Tensor:
    first, second = p._chance(), q._chance()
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

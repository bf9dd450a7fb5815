"""Kullback-Leibler divergences whose terms cancel: torch's formulas, in float64."""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch import distributions as stock

from cobnut.constraints._supports import widest_dtype
from cobnut.distributions._base.family import REPLACEMENTS
from cobnut.distributions._continuous.beta import Beta
from cobnut.distributions._continuous.gamma import Gamma
from cobnut.distributions._multivariate.dirichlet import Dirichlet


def _register(ours: type, theirs: type) -> None:
    names = REPLACEMENTS[theirs][1]

    def divergence(p: Any, q: Any) -> Tensor:
        first, second = getattr(p, names[0]), getattr(q, names[0])
        wide = widest_dtype(first.device)
        pair = [theirs(*[getattr(each, name).to(wide) for name in names], validate_args=False) for each in (p, q)]
        return stock.kl_divergence(*pair).to(torch.promote_types(first.dtype, second.dtype))

    for kinds in itertools.product((ours, theirs), repeat=2):
        if ours in kinds:
            stock.register_kl(*kinds)(divergence)


_register(Gamma, stock.Gamma)
_register(Beta, stock.Beta)
_register(Dirichlet, stock.Dirichlet)

"""torch's families, taking integer tensors as well.

torch gives a Python number the dtype of the first tensor beside it, so `Gamma(counts, 1.5)` would get rate 1.
"""

import functools
from typing import Any

import torch
from torch import distributions as stock


class _Promoting(stock.Distribution):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        floating = [
            each.dtype for each in (*args, *kwargs.values()) if torch.is_tensor(each) and each.is_floating_point()
        ]
        dtype = functools.reduce(torch.promote_types, floating) if floating else torch.get_default_dtype()

        def promoted(value: Any) -> Any:
            return value.to(dtype) if torch.is_tensor(value) and not value.is_floating_point() else value

        super().__init__(*map(promoted, args), **{name: promoted(value) for name, value in kwargs.items()})

    def _get_checked_instance(self, cls: type, _instance: Any = None) -> Any:
        # `expand` asks this for an empty instance, and torch's version refuses any subclass with an __init__.
        return self.__new__(type(self)) if _instance is None else _instance


class Bernoulli(_Promoting, stock.Bernoulli): ...


class Beta(_Promoting, stock.Beta): ...


class Binomial(_Promoting, stock.Binomial): ...


class Categorical(_Promoting, stock.Categorical): ...


class Cauchy(_Promoting, stock.Cauchy): ...


class Chi2(_Promoting, stock.Chi2): ...


class ContinuousBernoulli(_Promoting, stock.ContinuousBernoulli): ...


class Dirichlet(_Promoting, stock.Dirichlet): ...


class Exponential(_Promoting, stock.Exponential): ...


class FisherSnedecor(_Promoting, stock.FisherSnedecor): ...


class Gamma(_Promoting, stock.Gamma): ...


class GeneralizedPareto(_Promoting, stock.GeneralizedPareto): ...


class Geometric(_Promoting, stock.Geometric): ...


class Gumbel(_Promoting, stock.Gumbel): ...


class HalfCauchy(_Promoting, stock.HalfCauchy): ...


class HalfNormal(_Promoting, stock.HalfNormal): ...


class InverseGamma(_Promoting, stock.InverseGamma): ...


class Kumaraswamy(_Promoting, stock.Kumaraswamy): ...


class Laplace(_Promoting, stock.Laplace): ...


class LogNormal(_Promoting, stock.LogNormal): ...


class LogisticNormal(_Promoting, stock.LogisticNormal): ...


class Multinomial(_Promoting, stock.Multinomial): ...


class MultivariateNormal(_Promoting, stock.MultivariateNormal): ...


class NegativeBinomial(_Promoting, stock.NegativeBinomial): ...


class Normal(_Promoting, stock.Normal): ...


class OneHotCategorical(_Promoting, stock.OneHotCategorical): ...


class Pareto(_Promoting, stock.Pareto): ...


class Poisson(_Promoting, stock.Poisson): ...


class StudentT(_Promoting, stock.StudentT): ...


class Uniform(_Promoting, stock.Uniform): ...


class VonMises(_Promoting, stock.VonMises): ...


class Weibull(_Promoting, stock.Weibull): ...

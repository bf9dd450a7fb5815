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


class Binomial(_Promoting, stock.Binomial): ...


class Categorical(_Promoting, stock.Categorical): ...


class Geometric(_Promoting, stock.Geometric): ...


class Multinomial(_Promoting, stock.Multinomial): ...


class NegativeBinomial(_Promoting, stock.NegativeBinomial): ...


class OneHotCategorical(_Promoting, stock.OneHotCategorical): ...


class Poisson(_Promoting, stock.Poisson): ...

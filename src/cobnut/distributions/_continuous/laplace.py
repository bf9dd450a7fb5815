"""The Laplace distribution."""

import torch
from torch import Tensor
from torch.distributions import constraints

from cobnut.distributions._base.arguments import Parameter
from cobnut.distributions._base.continuous import Continuous, LocationScale
from cobnut.distributions._base.tail_forms import LOG_TWO, symmetric_quantile, symmetric_tail, tail_or_complement


class Laplace(LocationScale, torch.distributions.Laplace):
    """The density exp(-|x - loc| / scale) / (2 scale)."""

    def _log_prob(self, value: Tensor) -> Tensor:
        return -(value - self.loc).abs() / self.scale - (self.scale.log() + LOG_TWO)

    def _log_tail(self, value: Tensor, upper: bool) -> Tensor:
        return symmetric_tail(self._standardised(value), lambda t: -t - LOG_TWO, upper)

    def _quantile(self, log_cdf: Tensor, log_survival: Tensor) -> Tensor:
        return self.loc + self.scale * symmetric_quantile(log_cdf, log_survival, lambda tail: -tail - LOG_TWO)


class AsymmetricLaplace(Continuous):
    """The likelihood of quantile regression: `loc` is its `quantile`-th quantile (Yu and Moyeed, 2001).

    With q for `quantile` and z = (x - loc) / scale, the density is q (1 - q) exp(-z (q - [z < 0])) / scale.
    """

    arg_constraints = {"loc": constraints.real, "scale": constraints.positive, "quantile": constraints.unit_interval}  # noqa: RUF012
    support = constraints.real
    loc: Tensor
    scale: Tensor
    quantile: Tensor

    def __init__(
        self, loc: Parameter, scale: Parameter, quantile: Parameter, validate_args: bool | None = None
    ) -> None:
        self._declare({"loc": loc, "scale": scale, "quantile": quantile}, validate_args)

    @property
    def mean(self) -> Tensor:
        return self.loc + self.scale * (1 / self.quantile - 1 / (1 - self.quantile))

    @property
    def variance(self) -> Tensor:
        return self.scale**2 * (self.quantile**-2 + (1 - self.quantile) ** -2)

    def _loss(self, value: Tensor) -> Tensor:
        return (value - self.loc) / self.scale * torch.where(value < self.loc, self.quantile - 1, self.quantile)

    def _log_prob(self, value: Tensor) -> Tensor:
        return (self.quantile * (1 - self.quantile) / self.scale).log() - self._loss(value)

    def _log_tail(self, value: Tensor, upper: bool) -> Tensor:
        side = torch.where(value < self.loc, self.quantile.log(), (-self.quantile).log1p())
        return tail_or_complement(side - self._loss(value), (value < self.loc) != upper)

    def _quantile(self, log_cdf: Tensor, log_survival: Tensor) -> Tensor:
        below, above = log_cdf - self.quantile.log(), (-self.quantile).log1p() - log_survival
        return self.loc + self.scale * torch.where(below < 0, below / (1 - self.quantile), above / self.quantile)

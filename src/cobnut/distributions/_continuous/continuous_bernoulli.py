"""The continuous Bernoulli distribution: an exponential decay from one end of the unit interval."""

import torch
from torch import Tensor
from torch import distributions as stock

from cobnut._special.logarithms import log_add_exp
from cobnut.distributions._base.arguments import Parameter
from cobnut.distributions._base.odds import ByOdds
from cobnut.distributions._base.tail_forms import log1p_over, log_mean_decay, magnitude, tail_or_rest


class ContinuousBernoulli(ByOdds, stock.ContinuousBernoulli):
    """The density on [0, 1] in proportion to exp(logits x), where logits is the log odds of `probs`.

    `lims` is accepted as in torch, but no formula here needs it.
    """

    def __init__(
        self,
        probs: Parameter | None = None,
        logits: Parameter | None = None,
        lims: tuple[float, float] = (0.499, 0.501),
        validate_args: bool | None = None,
    ) -> None:
        self._declare_odds(probs, logits, validate_args)
        self._lims = lims

    def _decay(self) -> tuple[Tensor, Tensor]:
        """Whether the density falls from zero, and its rate."""
        log_odds = self._log_odds()
        return log_odds < 0, magnitude(log_odds)

    def _distance_moments(self) -> tuple[Tensor, Tensor, Tensor]:
        """The rate, and the mean and variance of the distance from the mode, in the widest precision."""
        rate = self._widest()._decay()[1]
        near, square = rate < 0.02, rate * rate
        other = torch.where(near, 1.0, rate)
        excess = -(-other).exp() / (-other).expm1()
        mean = torch.where(near, 0.5 - rate * (1 / 12 - square * (1 / 720 - square / 30240)), 1 / other - excess)
        return (
            rate,
            mean,
            torch.where(near, 1 / 12 - square * (1 / 240 - square / 6048), other**-2 - excess * (1 + excess)),
        )

    @property
    def mean(self) -> Tensor:
        distance = self._distance_moments()[1]
        return torch.where(self._decay()[0], distance, 1 - distance).to(self._dtype)

    @property
    def variance(self) -> Tensor:
        return self._distance_moments()[2].to(self._dtype)

    def entropy(self) -> Tensor:
        rate, distance, _ = self._distance_moments()
        return (rate * distance + log_mean_decay(rate)).to(self._dtype)

    def _log_prob(self, value: Tensor) -> Tensor:
        falls, rate = self._decay()
        return -rate * torch.where(falls, value, 1 - value) - log_mean_decay(rate)

    def _log_tail(self, value: Tensor, upper: bool) -> Tensor:
        falls, rate = self._decay()
        near, far = torch.where(falls, value, 1 - value), torch.where(falls, 1 - value, value)
        within = near.log() + log_mean_decay(rate * near) - log_mean_decay(rate)
        beyond = far.log() + log_mean_decay(rate * far) - log_mean_decay(rate) - rate * near
        return tail_or_rest(torch.where(within < beyond, within, beyond), (within < beyond) == (falls != upper))

    def _quantile(self, log_cdf: Tensor, log_survival: Tensor) -> Tensor:
        falls, rate = self._decay()
        within, beyond = torch.where(falls, log_cdf, log_survival), torch.where(falls, log_survival, log_cdf)
        reach = (within + log_mean_decay(rate)).exp()
        close = rate * reach < 0.5
        far = -log_add_exp(beyond, within - rate) / torch.where(close, 1.0, rate)
        distance = torch.where(close, reach * log1p_over(-torch.where(close, rate * reach, 0.0)), far)
        return torch.where(falls, distance, 1 - distance)

"""The continuous relatives of the Bernoulli distribution, without torch's clamps.

The continuous Bernoulli decays exponentially from one end of the unit interval. The relaxed Bernoulli is the binary
concrete distribution of Maddison, Mnih and Teh (arXiv:1611.00712).
"""

import torch
from torch import Tensor
from torch.distributions import constraints
from torch.nn.functional import logsigmoid

from cobnut._special.logarithms import log_add_exp, safe_log, safe_log1p, times_log
from cobnut.distributions._base.arguments import Parameter
from cobnut.distributions._base.continuous import Continuous, TransformedInTorch
from cobnut.distributions._base.family import STORED
from cobnut.distributions._base.probability import ByProbability
from cobnut.distributions._base.tail_forms import log1p_over, log_mean_decay, magnitude, tail_or_complement


class _BernoulliRelative(ByProbability, Continuous):
    """Takes `probs` or `logits`, and stores both, since torch's conversions between them clamp."""

    _needs_float64 = True
    _boundaries = ()
    probs = logits = STORED

    def _declare_both(
        self, probs: Parameter | None, logits: Parameter | None, validate_args: bool | None, **others: Parameter
    ) -> None:
        self._declare_probability(probs, logits, validate_args, **others)
        if probs is None:
            self.probs = self.logits.sigmoid()
        else:
            self.logits = self._log_odds()

    def _log_odds(self) -> Tensor:
        """The logits in the present precision. Probabilities of 0 and 1 have no density, and are moved just inside."""
        if "logits" in self._argument_names:
            return self.logits
        limits = torch.finfo(self.probs.dtype)
        return self.probs.clamp(min=limits.tiny).log() - (1 - self.probs).clamp(min=limits.eps / 2).log()


class ContinuousBernoulli(_BernoulliRelative, torch.distributions.ContinuousBernoulli):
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
        self._declare_both(probs, logits, validate_args)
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
        return tail_or_complement(torch.where(within < beyond, within, beyond), (within < beyond) == (falls != upper))

    def _quantile(self, log_cdf: Tensor, log_survival: Tensor) -> Tensor:
        falls, rate = self._decay()
        within, beyond = torch.where(falls, log_cdf, log_survival), torch.where(falls, log_survival, log_cdf)
        reach = (within + log_mean_decay(rate)).exp()
        close = rate * reach < 0.5
        far = -log_add_exp(beyond, within - rate) / torch.where(close, 1.0, rate)
        distance = torch.where(close, reach * log1p_over(-torch.where(close, rate * reach, 0.0)), far)
        return torch.where(falls, distance, 1 - distance)


class RelaxedBernoulli(_BernoulliRelative, TransformedInTorch, torch.distributions.RelaxedBernoulli):
    """The distribution of sigmoid((logits + L) / temperature), for L from Logistic(0, 1)."""

    temperature = STORED
    arg_constraints = {"temperature": constraints.positive, **torch.distributions.RelaxedBernoulli.arg_constraints}  # noqa: RUF012

    def __init__(
        self,
        temperature: Parameter,
        probs: Parameter | None = None,
        logits: Parameter | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self._declare_both(probs, logits, validate_args, temperature=temperature)

    def _log_prob(self, value: Tensor) -> Tensor:
        temperature, log_odds, log_value, log_complement = (
            self.temperature,
            self._log_odds(),
            safe_log(value),
            safe_log1p(-value),
        )
        total = log_add_exp(log_odds + times_log(temperature, log_complement), times_log(temperature, log_value))
        # At temperature 1 the density is finite at 0 and 1, but its gradient is lost in the infinite logarithms above.
        # These terms are zero, and restore that gradient.
        slope = torch.where(value == 0, value, 0.0) * torch.where(value == 0, -log_odds, 0.0).exp()
        slope = slope + torch.where(value == 1, 1 - value, 0.0) * torch.where(value == 1, log_odds, 0.0).exp()
        total = total + torch.where(temperature == 1, slope, 0.0)
        return temperature.log() + log_odds + times_log(temperature - 1, log_value + log_complement) - 2 * total

    def _log_tail(self, value: Tensor, upper: bool) -> Tensor:
        z = self.temperature * (value.log() - (-value).log1p()) - self._log_odds()
        return logsigmoid(-z if upper else z)

    def _quantile(self, log_cdf: Tensor, log_survival: Tensor) -> Tensor:
        return ((log_cdf - log_survival + self._log_odds()) / self.temperature).sigmoid()

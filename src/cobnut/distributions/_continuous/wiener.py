"""The time at which a drifting Wiener process first meets one of two boundaries: the drift diffusion model."""

import math

import torch
from torch import Tensor
from torch.distributions import constraints

from cobnut._special.logarithms import safe_log
from cobnut._special.stirling import LOG_ROOT_TWO_PI
from cobnut.distributions._base.arguments import Parameter
from cobnut.distributions._base.continuous import Continuous
from cobnut.distributions._base.normal_tails import standard_tail
from cobnut.distributions._base.tail_forms import log_mean_decay, magnitude

# In units of the boundary squared. Each series' next term is below 1e-17 of its first, on its own side of this.
_SHORT, _IMAGES, _MODES = 0.4, 3, 5


def _modes(like: Tensor) -> Tensor:
    return math.pi * torch.arange(1, _MODES + 1, dtype=like.dtype, device=like.device)


def _images(start: Tensor) -> Tensor:
    return start.unsqueeze(-1) + 2 * torch.arange(-_IMAGES, _IMAGES + 1, dtype=start.dtype, device=start.device)


def _log_driftless(time: Tensor, start: Tensor) -> Tensor:
    """The density at 0, between boundaries at 0 and 1 (Navarro and Fuss, 2009)."""
    is_short = time < _SHORT
    short, long = torch.where(is_short, time, _SHORT), torch.where(is_short, _SHORT, time)
    images, modes = _images(start), _modes(time)
    near = (images * ((start.unsqueeze(-1) ** 2 - images**2) / (2 * short.unsqueeze(-1))).exp()).sum(-1)
    far = (modes * (modes * start.unsqueeze(-1)).sin() * ((math.pi**2 - modes**2) * long.unsqueeze(-1) / 2).exp()).sum(
        -1
    )
    by_images = near.log() - start**2 / (2 * short) - 1.5 * short.log() - LOG_ROOT_TWO_PI
    return torch.where(is_short, by_images, far.log() - math.pi**2 * long / 2)


def log_passage(time: Tensor, boundary: Tensor, start: Tensor, drift: Tensor, spread: Tensor | None = None) -> Tensor:
    """The log density of meeting the lower boundary first, at a positive `time`. `spread` is the drift's sd."""
    distance = boundary * start
    base = _log_driftless(time / boundary**2, start) - 2 * boundary.log()
    if spread is None:
        return base - drift * (distance + drift * time / 2)
    growth = 1 + spread**2 * time
    return base + ((spread * distance) ** 2 - drift * (2 * distance + drift * time)) / (2 * growth) - growth.log() / 2


def _chances(time: Tensor, start: Tensor, drift: Tensor) -> tuple[Tensor, Tensor]:
    """Those of ending at 0 before `time` and after it, between boundaries at 0 and 1."""
    speed = 2 * magnitude(drift)
    log_total = (1 - start).log() + log_mean_decay(speed * (1 - start)) - log_mean_decay(speed)
    total = (log_total - torch.where(drift > 0, speed * start, 0.0)).exp()
    is_short = time < _SHORT
    short, long = (each.unsqueeze(-1) for each in (time.clamp(1e-200, _SHORT), time.clamp(min=_SHORT)))
    images, modes, start, drift = _images(start), _modes(time), start.unsqueeze(-1), drift.unsqueeze(-1)
    # Each image is an inverse Gaussian passage.
    parts = (
        sign * drift * images.abs()
        - drift * start
        + standard_tail((images.abs() + sign * drift * short) / short.sqrt(), True)
        for sign in (1, -1)
    )
    before = (images.sign() * sum(each.exp() for each in parts)).sum(-1)
    rates = (drift**2 + modes**2) / 2
    after = (modes * (modes * start).sin() * (-drift * start - rates * long).exp() / rates).sum(-1)
    return torch.where(is_short, before, total - after), torch.where(is_short, total - before, after)


class Wiener(Continuous):
    """A response time, positive if the process ends at `boundary` and negative if it ends at 0.

    The process starts at `bias` times the boundary, after the `non_decision` time. It has unit variance, and moves at
    `drift`.
    """

    arg_constraints = {  # noqa: RUF012
        "boundary": constraints.positive,
        "non_decision": constraints.nonnegative,
        "bias": constraints.unit_interval,
        "drift": constraints.real,
    }
    support = constraints.real
    has_rsample = False
    _needs_float64 = True
    boundary: Tensor
    non_decision: Tensor
    bias: Tensor
    drift: Tensor

    def __init__(
        self,
        boundary: Parameter,
        non_decision: Parameter,
        bias: Parameter,
        drift: Parameter,
        validate_args: bool | None = None,
    ) -> None:
        self._declare({"boundary": boundary, "non_decision": non_decision, "bias": bias, "drift": drift}, validate_args)

    def _seen_from(self, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The decision time, and the start and the drift with the boundary that `value` has met as the lower one."""
        is_upper = value > 0
        start, drift = torch.where(is_upper, 1 - self.bias, self.bias), torch.where(is_upper, -self.drift, self.drift)
        return magnitude(value) - self.non_decision, start, drift

    def _log_prob(self, value: Tensor) -> Tensor:
        time, start, drift = self._seen_from(value)
        is_early = time <= 0
        return torch.where(
            is_early, -math.inf, log_passage(torch.where(is_early, 1.0, time), self.boundary, start, drift)
        )

    def _log_tail(self, value: Tensor, upper: bool) -> Tensor:
        time, start, drift = self._seen_from(value)
        before, after = _chances(time / self.boundary**2, start, drift * self.boundary)
        other = sum(_chances(torch.ones_like(time), 1 - start, -drift * self.boundary))
        return safe_log(torch.where((value > 0) == upper, after, other + before).clamp(0, 1))

"""The interval between cut points in which a logistic or a normal variable falls."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints
from torch.nn.functional import logsigmoid, pad

from cobnut._special.logarithms import log1mexp, log_diff_exp
from cobnut.constraints._supports import Ordered
from cobnut.distributions._base.arguments import Parameter
from cobnut.distributions._base.family import on_demand
from cobnut.distributions._base.normal_tails import standard_tail
from cobnut.distributions._base.probability import Derived
from cobnut.distributions._discrete.categorical import Categorical, pick


class _Cutpoints(Ordered):
    _description = "numbers that increase along the last axis"

    def check(self, value: Tensor) -> Tensor:
        return super().check(value) & ~value[..., 0].isnan()


class OrderedLogistic(Categorical):
    """The classes 0 to K, for K `cutpoints`, with P(X <= k) = sigmoid(cutpoints[k] - predictor)."""

    arg_constraints = {"predictor": constraints.real, "cutpoints": _Cutpoints()}  # noqa: RUF012
    predictor: Tensor
    cutpoints: Tensor
    logits: Any = Derived(lambda self: self._log_mass(self.enumerate_support(expand=False)).movedim(0, -1))

    def __init__(self, predictor: Parameter, cutpoints: Tensor, validate_args: bool | None = None) -> None:
        if isinstance(cutpoints, Tensor) and cutpoints.shape[-1:] == (0,):
            raise ValueError(f"{type(self).__name__}: cutpoints is empty. Give one fewer than there are classes.")
        given = self._declare(
            {"predictor": predictor, "cutpoints": cutpoints}, validate_args, event_dims={"cutpoints": 1}
        )
        self._unbroadcasted_cutpoints, self._num_events = given["cutpoints"], cutpoints.shape[-1] + 1

    @on_demand
    def _param(self) -> Tensor:
        return self.predictor

    def _log_mass(self, index: Tensor) -> Tensor:
        """Uses sigmoid(a) - sigmoid(b) = sigmoid(a) sigmoid(-b) (1 - exp(b - a)).

        The predictor drops out of b - a, so a large one costs no accuracy.
        """
        cuts, last = self._unbroadcasted_cutpoints, self._num_events - 1
        above = logsigmoid(self.predictor - pick(cuts, (index - 1).clamp(min=0)))
        below = logsigmoid(pick(cuts, index.clamp(max=last - 1)) - self.predictor)
        width = pick(pad(log1mexp(cuts[..., :-1] - cuts[..., 1:]), (1, 1)), index)
        return torch.where(index > 0, above, 0.0) + torch.where(index < last, below, 0.0) + width

    def _log_tail(self, value: Tensor, upper: bool) -> Tensor:
        distance = pick(self._unbroadcasted_cutpoints, torch.where(value.isnan(), 0.0, value)) - self.predictor
        return torch.where(value.isnan(), math.nan, self._log_latent_tail(distance, upper))

    def _log_latent_tail(self, distance: Tensor, upper: bool) -> Tensor:
        return logsigmoid(-distance if upper else distance)


class OrderedProbit(OrderedLogistic):
    """The classes 0 to K, for K `cutpoints`, with P(X <= k) = Phi(cutpoints[k] - predictor)."""

    def _log_mass(self, index: Tensor) -> Tensor:
        cuts, last = self._unbroadcasted_cutpoints, self._num_events - 1
        low, high = (
            pick(cuts, (index - 1).clamp(min=0)) - self.predictor,
            pick(cuts, index.clamp(max=last - 1)) - self.predictor,
        )
        # The mass is taken from the tail in which the interval lies, so that nothing cancels.
        is_upper = (index == last) | ((index > 0) & (low > 0))
        near, far = (standard_tail(torch.where(is_upper, a, -b), upper=True) for a, b in ((low, high), (high, low)))
        return log_diff_exp(near, torch.where((index == 0) | (index == last), -math.inf, far))

    def _log_latent_tail(self, distance: Tensor, upper: bool) -> Tensor:
        return standard_tail(distance, upper)

"""The concrete distributions of Maddison, Mnih and Teh (arXiv:1611.00712), without torch's clamps."""

import math

import torch
from torch import Tensor
from torch import distributions as stock
from torch.distributions import constraints
from torch.nn.functional import logsigmoid

from cobnut._special.logarithms import log_add_exp, safe_log, safe_log1p, times_log
from cobnut.distributions._base.arguments import Parameter, as_tensors, exactly_one
from cobnut.distributions._base.continuous import Untransformed
from cobnut.distributions._base.family import STORED
from cobnut.distributions._base.odds import ByOdds


class RelaxedBernoulli(ByOdds, Untransformed, stock.RelaxedBernoulli):
    """The distribution of sigmoid((logits + L) / temperature), for L from Logistic(0, 1)."""

    temperature = STORED
    arg_constraints = {"temperature": constraints.positive, **stock.RelaxedBernoulli.arg_constraints}  # noqa: RUF012

    def __init__(
        self,
        temperature: Parameter,
        probs: Parameter | None = None,
        logits: Parameter | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self._declare_odds(probs, logits, validate_args, temperature=temperature)

    def _log_prob(self, value: Tensor) -> Tensor:
        heat, log_odds, log_value, log_rest = self.temperature, self._log_odds(), safe_log(value), safe_log1p(-value)
        total = log_add_exp(log_odds + times_log(heat, log_rest), times_log(heat, log_value))
        # At temperature 1 an end has a finite density, whose slope its infinite logarithm cannot carry.
        slope = torch.where(value == 0, value, 0.0) * torch.where(value == 0, -log_odds, 0.0).exp()
        slope = slope + torch.where(value == 1, 1 - value, 0.0) * torch.where(value == 1, log_odds, 0.0).exp()
        total = total + torch.where(heat == 1, slope, 0.0)
        return heat.log() + log_odds + times_log(heat - 1, log_value + log_rest) - 2 * total

    def _log_tail(self, value: Tensor, upper: bool) -> Tensor:
        z = self.temperature * (value.log() - (-value).log1p()) - self._log_odds()
        return logsigmoid(-z if upper else z)

    def _quantile(self, log_cdf: Tensor, log_survival: Tensor) -> Tensor:
        return ((log_cdf - log_survival + self._log_odds()) / self.temperature).sigmoid()


class RelaxedOneHotCategorical(Untransformed, stock.RelaxedOneHotCategorical):
    """The distribution of softmax((logits + G) / temperature), for independent G from Gumbel(0, 1).

    `temperature` broadcasts with the batch. As in torch, a last axis of length 1 lines up with the classes.
    """

    temperature = probs = logits = STORED
    arg_constraints = {"temperature": constraints.positive, **stock.RelaxedOneHotCategorical.arg_constraints}  # noqa: RUF012
    _cancels = True

    def __init__(
        self,
        temperature: Parameter,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        exactly_one(type(self).__name__, probs=probs, logits=logits)
        given = as_tensors(type(self).__name__, {"temperature": temperature, "probs": probs, "logits": logits})
        name = "logits" if probs is None else "probs"
        weights = given[name]
        if probs is not None and (self._validate_args if validate_args is None else validate_args):
            self._require(name, weights, constraints.nonnegative)  # Before a negative sum hides the signs.
        given[name] = weights.log_softmax(-1) if probs is None else weights / weights.sum(-1, keepdim=True)
        if given["temperature"].shape[-1:] == (1,):
            given["temperature"] = given["temperature"].squeeze(-1)
        self._declare(given, validate_args, ranks={name: 1}, event_shape=weights.shape[-1:])
        if probs is None:
            self.probs = self.logits.exp()
        else:
            self.logits = self.probs.clamp(min=torch.finfo(self._dtype).tiny).log()

    def _log_prob(self, value: Tensor) -> Tensor:
        classes, log_value = self.event_shape[0], value.log()
        shares = (self.logits - self.temperature.unsqueeze(-1) * log_value).log_softmax(-1)
        return (shares - log_value).sum(-1) + (classes - 1) * self.temperature.log() + math.lgamma(classes)

    def _draw(self, shape: torch.Size) -> Tensor:
        return ((self.logits - (-self._uniform(shape).log()).log()) / self.temperature.unsqueeze(-1)).softmax(-1)

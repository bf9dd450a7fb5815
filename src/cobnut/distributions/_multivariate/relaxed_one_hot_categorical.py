"""The concrete distribution of Maddison, Mnih and Teh (arXiv:1611.00712), without torch's clamps."""

import math

import torch
from torch import Tensor
from torch.distributions import constraints

from cobnut.distributions._base.arguments import Parameter, as_tensors, exactly_one
from cobnut.distributions._base.continuous import TransformedInTorch
from cobnut.distributions._base.family import STORED


class RelaxedOneHotCategorical(TransformedInTorch, torch.distributions.RelaxedOneHotCategorical):
    """The distribution of softmax((logits + G) / temperature), for independent G from Gumbel(0, 1).

    `temperature` broadcasts with the batch. As in torch, a last axis of length 1 lines up with the classes.
    """

    temperature = probs = logits = STORED
    arg_constraints = {  # noqa: RUF012
        "temperature": constraints.positive,
        **torch.distributions.RelaxedOneHotCategorical.arg_constraints,
    }
    _needs_float64 = True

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
            # Check before normalising, since dividing by a negative sum would hide the signs.
            self._require(name, weights, constraints.nonnegative)
        given[name] = weights.log_softmax(-1) if probs is None else weights / weights.sum(-1, keepdim=True)
        if given["temperature"].shape[-1:] == (1,):
            given["temperature"] = given["temperature"].squeeze(-1)
        self._declare(given, validate_args, event_dims={name: 1}, event_shape=weights.shape[-1:])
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

"""The normal distribution, carried onto the simplex by stick breaking."""

import torch
from torch import Tensor

from cobnut.constraints._transforms import Simplex
from cobnut.distributions._base.arguments import Parameter, as_tensors, broadcast_shape
from cobnut.distributions._base.continuous import TransformedInTorch
from cobnut.distributions._base.family import STORED
from cobnut.distributions._continuous.normal import Normal


class LogisticNormal(TransformedInTorch, torch.distributions.LogisticNormal):
    """Points of the simplex with n + 1 parts, from n independent Normal(loc, scale) coordinates by stick breaking.

    torch's finds what is left of the stick by subtraction, which loses the small parts.
    """

    loc = scale = STORED

    def __init__(self, loc: Parameter, scale: Parameter, validate_args: bool | None = None) -> None:
        given = as_tensors(type(self).__name__, {"loc": loc, "scale": scale})
        shape = broadcast_shape(type(self).__name__, {name: each.shape for name, each in given.items()}) or (1,)
        given = {name: each.expand(shape) for name, each in given.items()}
        self._declare(given, validate_args, event_dims={"loc": 1, "scale": 1}, event_shape=(shape[-1] + 1,))

    def _log_prob(self, value: Tensor) -> Tensor:
        normal = Normal(self.loc, self.scale, validate_args=False)
        return normal._log_prob(Simplex().coordinates(value)).sum(-1) - value.log().sum(-1)

    def _draw(self, shape: torch.Size) -> Tensor:
        return Simplex().forward(self.loc + self.scale * self._normal(torch.Size((*shape[:-1], shape[-1] - 1))))[0]

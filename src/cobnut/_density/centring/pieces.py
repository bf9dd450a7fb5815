"""A part of a parameter, with the location and the scale of its effect."""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from cobnut._compiler.tracing.trace import Tracer
from cobnut._density.centring.regions import Region

# A factor is undone by substitution, one row after another. That is cheap only if it is small, or if the model
# computes it anyway.
_LARGEST_FACTOR, _MOST_FACTOR_ELEMENTS = 32, 2**20


@dataclass(frozen=True)
class Piece:
    """A region of a parameter, whose standard form z makes the effect `location + scale * (z + mixing @ z)`.

    The tensors broadcast to the region. `mixing` is strictly lower triangular, and acts along `axis`.
    """

    region: Region
    scale: Tensor | None = None
    location: Tensor | None = None
    mixing: Tensor | None = None
    axis: int = -1
    has_intercept: bool = False  # Whether the location is added to the rows, where other effects may be too.

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in (self.scale, self.location, self.mixing) if each is not None]

    def plus(self, addend: Tensor) -> "Piece":
        return replace(self, location=addend if self.location is None else self.location + addend)

    def times(self, factor: Tensor) -> "Piece":
        location = None if self.location is None else self.location * factor
        return replace(self, scale=factor if self.scale is None else self.scale * factor, location=location)


def under_factor(region: Region, factor: Tensor, axis: int, tracer: Tracer) -> Piece | None:
    """The piece whose effect is a lower triangular factor times z. None if that would be too slow to undo."""
    size, rows = factor.shape[-1], math.prod(region.shape) // factor.shape[-1]
    is_cheap = size <= _LARGEST_FACTOR or (rows == 1 and tracer.is_traced(factor))
    if not is_cheap or rows * size**2 > _MOST_FACTOR_ELEMENTS:
        return None
    diagonal = factor.diagonal(dim1=-2, dim2=-1)
    scale = diagonal if axis == -1 else diagonal.reshape(-1, *[1] * (-1 - axis))
    return Piece(region, scale, mixing=factor.tril(-1) / diagonal.unsqueeze(-1), axis=axis)

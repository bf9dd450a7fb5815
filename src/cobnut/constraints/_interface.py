"""The interface of a transform from unconstrained coordinates onto a support."""

from torch import Tensor

Shape = tuple[int, ...]


class Transform:
    """The identity, and the interface."""

    removes = 0  # How many fewer coordinates than values the last axis has.
    factored = False  # Whether `inverse` takes the value's Cholesky factor in the place of the value.

    def free_shape(self, shape: Shape) -> Shape:
        """The shape of the coordinates of a value of `shape`."""
        return (*shape[:-1], shape[-1] - self.removes) if shape else ()

    def forward(self, u: Tensor) -> tuple[Tensor, Tensor | None]:
        """The value, and terms that sum to the log Jacobian."""
        return u, None

    def logs(self, u: Tensor) -> tuple[Tensor, ...]:
        """log(value), and also log(1 - value) if the upper bound is 1, computed from the coordinates.

        They stay accurate where the value itself has rounded to 0 or 1. Empty if the transform has no such formula.
        """
        return ()

    def inverse(self, x: Tensor) -> Tensor:
        return x

"""What every transform offers."""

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
        """log(value), and under a bound of 1 log(1 - value) too, if the coordinates give either without rounding."""
        return ()

    def inverse(self, x: Tensor) -> Tensor:
        return x

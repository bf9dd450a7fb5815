"""What the ODE solver needs from whichever runs it: plain Python, or the tracer of a model."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from cobnut._loops.switches import Evaluation, Field

Parts = Sequence[Tensor]
"""The solution, and perhaps derivatives of it that are solved for beside it."""


class Limits(NamedTuple):
    rtol: float
    atol: float | None
    max_steps: int
    method: str


class Problem(NamedTuple):
    """Its times count from `origin`, since dates may be too large for the precision where their differences are not."""

    field: Field
    start: Tensor
    times: Tensor
    origin: Tensor
    limits: Limits


class Population(NamedTuple):
    """Independent problems, which differ only in their items of some tensors."""

    size: int
    tensors: Sequence[Tensor]  # The members lie along the first axis.
    member: Callable[[Sequence[Tensor]], Problem]
    limits: Limits


class Solution(NamedTuple):
    succeeded: Tensor
    values: Tensor  # (time, state)
    slopes: Tensor


class Step(NamedTuple):
    values: Parts
    slopes: Parts
    squared_error: Tensor
    is_stiff: Tensor | None = None  # Whether stability has held it back, if that is watched for.


class System(Protocol):
    """The equations of all the parts."""

    at_start: Evaluation
    is_transposed: bool  # Whether the second part moves by the Jacobian's transpose, and not by itself.

    def slopes(self, time: Tensor, parts: Parts) -> Parts: ...

    def jacobian(self, time: Tensor, y: Tensor) -> Tensor: ...

    def derivative_atol(self, size: Tensor, noise: Tensor) -> Tensor:
        """The error that is too small to matter in the second part, from the solution's size and its noise."""

    def has_moving_jumps(self, time: Tensor, parts: Parts) -> bool:
        """Whether the time of a jump may depend on anything whose gradient is wanted."""

    def saltation(self, parts: Parts, gap: Field, slope: Tensor, fall: Tensor) -> Parts:
        """The saltation: what each part gains at a jump whose time depends on the parameters.

        The jump comes when the event function `gap(delay, y)` is zero. The solution arrives with `slope`, which there
        falls by `fall`.
        """


class Control(Protocol):
    """The ways in which the solver branches."""

    def choose(self, condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor: ...

    def repeat(self, step: Callable[[Parts], Parts], state: Parts, most: int) -> Parts:
        """Steps while `state[0]` is true."""

    def each(
        self, step: Callable[[Parts, Tensor], tuple[Parts, Parts]], state: Parts, ends: Tensor
    ) -> tuple[Parts, Parts]:
        """The last state, and what each step kept, stacked."""

    def rounded(self, y: Tensor) -> Tensor:
        """`y` as a loop would carry it, which may be with fewer digits than it was computed with."""

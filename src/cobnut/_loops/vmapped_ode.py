"""An ODE under `torch.vmap`, as one ordinary problem for each member."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cobnut._compiler.ir.graph import map_leaves
from cobnut._loops.stepping.ode_system import Population, Problem
from cobnut._support.torch_internals import VmapLevel, guarded


class _Replacing(TorchFunctionMode):
    """Hands each operation a member's own value in the place of a batched tensor, also one that f has closed over."""

    def __init__(self, vmap: VmapLevel, own: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._vmap, self._own = vmap, own

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_leaves(Tensor, self.replaced, (args, kwargs or {}))
        return func(*args, **kwargs)

    def replaced(self, tensor: Tensor) -> Tensor:
        return self._own(tensor) if self._vmap.batches(tensor) else tensor

    def problem(self, batched: Problem) -> Problem:
        def field(time: Tensor, y: Tensor) -> Tensor:
            with guarded(), self:
                return batched.field(time, y)

        start, times, origin = map(self.replaced, (batched.start, batched.times, batched.origin))
        return Problem(field, start, times, origin, batched.limits)


def population_of(vmap: VmapLevel, problem: Problem) -> Population:
    """Call it outside the `vmap`."""
    found: dict[int, tuple[Tensor, Tensor]] = {}  # By id. Each batched tensor is kept, so that its id is too.

    def first_members(tensor: Tensor) -> Tensor:
        if id(tensor) not in found:
            found[id(tensor)] = tensor, vmap.whole(tensor)
        return found[id(tensor)][1][0]

    probe = _Replacing(vmap, first_members).problem(problem)
    probe.field(torch.zeros_like(probe.origin), probe.start)

    def member(items: Sequence[Tensor]) -> Problem:
        own = dict(zip(found, items, strict=True))
        return _Replacing(vmap, lambda tensor: own[id(tensor)]).problem(problem)

    return Population(vmap.size, [whole for _, whole in found.values()], member, problem.limits)

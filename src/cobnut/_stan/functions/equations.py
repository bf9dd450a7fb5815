"""Differential and algebraic equations, whose functions are graphs of their own."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cobnut._loops.odeint import odeint
from cobnut._loops.scan import scan
from cobnut._stan.dataflow.boxes import Array
from cobnut._stan.dataflow.graph import Graph, Node
from cobnut._stan.dataflow.ops import Op, Shape
from cobnut._stan.planning.plan import Plan
from cobnut._stan.planning.values import Values

_NEWTON_STEPS, _HALVINGS = 40, 8


class Callback:
    """A user's function, on tensors."""

    def __init__(self, graph: Graph, inputs: list[Node], result: Array) -> None:
        self.inputs, self._plan = inputs, Plan(graph, [result], inputs)
        self._result, self._shape = self._plan.gathers.of(result, 1), result.shape

    def __call__(self, *args: Tensor, lead: Shape = ()) -> Tensor:
        given = dict(zip(self.inputs, args, strict=True))
        values = Values(
            lambda node: given[node].expand(lead + node.shape) if lead else given[node], lead, args[0].device
        )
        self._plan.run(values)
        return self._result.expanded(values, self._shape)

    def signature(self, own: str, count: int, result: str) -> str:
        """For a solver that has `own` arguments, and then ours after the first `count`."""
        axes = (
            ",".join(f"a{at}_{axis}" for axis in range(len(node.shape))) for at, node in enumerate(self.inputs[count:])
        )
        return f"{own}{''.join(f',({each})' for each in axes)}->{result}"


class Tolerances(NamedTuple):
    rtol: float
    atol: float
    max_steps: int
    method: str

    @classmethod
    def of(cls, is_stiff: bool, given: Sequence[float]) -> "Tolerances":
        """Stan's defaults, but for the steps, of which it allows millions."""
        rtol, atol, steps = given or ((1e-10, 1e-10, 1e5) if is_stiff else (1e-6, 1e-6, 1e5))
        return cls(rtol, atol, int(min(steps, 1e8)), "auto" if is_stiff else "explicit")


def _for_each(function: Callable[..., Tensor], args: Sequence[Tensor], ranks: Sequence[int]) -> Tensor:
    """Applies a function of one problem to a batch. An argument that all share stays one tensor."""
    cores = [each.shape[each.dim() - rank :] for each, rank in zip(args, ranks, strict=True)]
    batches = [each.shape[: each.dim() - rank] for each, rank in zip(args, ranks, strict=True)]
    batch = np.broadcast_shapes(*batches)
    dims = tuple(0 if each.numel() > 1 else None for each in batches)
    flat = [
        each.reshape(core) if dim is None else each.expand(*batch, *core).reshape(math.prod(batch), *core)
        for each, core, dim in zip(args, cores, dims, strict=True)
    ]
    result: Tensor = torch.vmap(function, dims)(*flat) if 0 in dims else function(*flat)
    return result.reshape(*batch, *result.shape[0 in dims :])


def ode_op(tolerances: Tolerances, callback: Callback) -> Op:
    def one(start: Tensor, origin: Tensor, times: Tensor, *args: Tensor) -> Tensor:
        limits = tolerances._replace(rtol=max(tolerances.rtol, 100 * torch.finfo(start.dtype).eps))._asdict()
        return odeint(callback, start, times, *args, t0=origin, **limits)

    def solve(*args: Tensor) -> Tensor:
        return _for_each(one, args, op.ranks(len(args)))

    signature = callback.signature("(n),(),(t)", 2, "(t,n)")
    op = Op(solve, signature, padding=(None,) * (1 + len(callback.inputs)), is_solver=True)
    return op


def root_op(callback: Callback) -> Op:
    """Newton's method with a line search. The gradient is that of one more step, which is the implicit function's."""

    def values(points: Tensor, args: Sequence[Tensor]) -> Tensor:
        """At points that have one more first axis."""
        return callback(points, *args, lead=tuple(points.shape[:-1]))

    def newton_step(y: Tensor, args: Sequence[Tensor], errors: Tensor) -> Tensor:
        fixed, size = [each.detach() for each in args], y.shape[-1]
        nudges = torch.finfo(y.dtype).eps ** 0.2 * (y.abs() + 1e-6)
        moves = torch.eye(size, dtype=y.dtype, device=y.device).reshape(size, *[1] * (y.dim() - 1), size) * nudges
        # A central difference of the fourth order, since a kernel has no second derivatives.
        weights = {1: 8 / 12, -1: -8 / 12, 2: -1 / 12, -2: 1 / 12}
        changes = sum(weight * values(y + times * moves, fixed) for times, weight in weights.items())
        jacobian = torch.as_tensor(changes).movedim(0, -1) / nudges.unsqueeze(-2)
        return torch.linalg.solve_ex(jacobian, errors.unsqueeze(-1)).result.squeeze(-1)

    def solve(guess: Tensor, *args: Tensor) -> Tensor:
        ranks = op.ranks(1 + len(args))
        batch = np.broadcast_shapes(
            *(each.shape[: each.dim() - rank] for each, rank in zip((guess, *args), ranks, strict=True))
        )
        fixed = [each.detach() for each in args]
        shares = 0.5 ** torch.arange(_HALVINGS, dtype=guess.dtype, device=guess.device).reshape(
            -1, *[1] * (len(batch) + 1)
        )

        def step(y: Tensor, _: Tensor) -> tuple[Tensor, None]:
            trials = y - shares * newton_step(y, fixed, values(y[None], fixed)[0])
            losses = values(trials, fixed).square().sum(-1, keepdim=True)
            losses = torch.where(losses.isnan(), math.inf, losses)
            best, least = trials[0], losses[0]
            for trial, loss in zip(trials[1:], losses[1:], strict=True):
                best, least = torch.where(loss < least, trial, best), torch.where(loss < least, loss, least)
            return best, None

        with torch.no_grad():
            root = scan(step, guess.detach().expand(*batch, -1), torch.arange(_NEWTON_STEPS))[0]
        change = newton_step(root, args, values(root[None], args)[0])
        is_found = (change.abs() <= torch.finfo(root.dtype).eps ** 0.4 * (root.abs() + 1e-6)).all(-1, keepdim=True)
        return torch.where(is_found, root - change, math.nan)

    op = Op(solve, callback.signature("(n)", 1, "(n)"))
    return op

"""Watches the function of an ODE for the operations at which it may stop being smooth.

A switch, such as `t < onset` or `t % 24`, divides the line into cells, and a change of cell is an *event*. While every
switch stays in its cell, f is smooth. Kinks and turning points count too if they depend on time alone. Each function of
time is then monotonic between two events, so that no dose, however brief, can begin and end unseen.
"""

import contextlib
import contextvars
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cobnut._compiler.ir.graph import tensors_in
from cobnut._compiler.tracing.readable import active_tracer
from cobnut._support.source_lines import error_here
from cobnut._support.torch_internals import guarded, unguarded

Field = Callable[[Tensor, Tensor], Tensor]
"""The slope of a flat state at a time."""

_COMPARISONS = {"lt", "le", "gt", "ge", "less", "less_equal", "greater", "greater_equal"}
_STAIRS = {"floor", "ceil", "trunc", "fix", "round", "sign", "sgn", "signbit", "heaviside"}
_CASTS = {"to", "type", "type_as", "long", "int", "short", "char", "byte", "bool", "as_tensor"}
_QUOTIENTS = {"floor_divide", "floordiv", "rfloordiv", "div", "divide"}
_DIVISIONS = {"div", "divide", "truediv", "true_divide"}
_WITHOUT_DERIVATIVE = {"heaviside", "floor_divide", "floordiv", "rfloordiv"}  # In torch. It is zero within a cell.
_REMAINDERS = {"remainder", "fmod", "mod", "rmod", "frac"}
_TURNING_AT_ZERO = {
    "abs", "absolute", "relu", "leaky_relu", "square", "pow", "sigmoid", "expit", "tanh", "erf",
    "sqrt", "log", "reciprocal", "rdiv", "rtruediv", "atan2", "arctan2",
}  # fmt: skip
# These can make a jump out of a kink, as can a division by a function of time.
_BREAKING = {"eq", "ne", "isnan", "isfinite", "nan_to_num", "atan2", "arctan2", "reciprocal", "rdiv", "rtruediv"}
_EXTREMES = {"maximum", "minimum", "fmax", "fmin", "max", "min"}
_CLAMPS = {"clamp", "clip", "clamp_min", "clamp_max", "hardtanh", "relu6"}
_IN_PLACE = {"imod": "mod", "ifloordiv": "floordiv", "ipow": "pow", "imul": "mul"}
_READ_ONLY_THE_SHAPE = {"zeros_like", "ones_like", "full_like", "empty_like", "new_zeros", "new_ones", "new_full"}
_READ_ONLY_THE_FIRST = {"to", "type_as", "expand_as", "view_as", "reshape_as"}

_TIME, _STATE = 1, 2
_watching: contextvars.ContextVar["_Watcher | None"] = contextvars.ContextVar("watching", default=None)
_times: contextvars.ContextVar[list[Tensor] | None] = contextvars.ContextVar("times", default=None)


class Switch(NamedTuple):
    cell: Tensor
    gap: Tensor  # The event function: up to a constant, the distance to the cell's edge.
    is_kink: bool = False  # Whether the operation itself has no jump there. f still may, as in `relu(t) / t`.


class Hold(NamedTuple):
    """Makes a switch act as if it were in `cell`, for the elements in `where`."""

    cell: Tensor
    where: Tensor


def holding(cells: Sequence[Tensor], where: Sequence[Tensor] = ()) -> list[Hold]:
    """By default, every element is held."""
    return list(map(Hold, cells, where or [torch.ones_like(each, dtype=torch.bool) for each in cells]))


class Evaluation(NamedTuple):
    """One call of f, and what watching it has shown."""

    slope: Tensor
    switches: list[Switch]
    reads_time: bool
    on_state: bool  # Whether any switch depends on y.
    differentiable: bool  # Whether the solver and autograd can use f as it is, unwatched.
    kinks_may_jump: bool

    @property
    def has_moving_jumps(self) -> bool:
        """Whether the time of a jump may depend on anything whose gradient is wanted."""
        return any(each.gap.requires_grad for each in self.switches if self.kinks_may_jump or not each.is_kink)

    @property
    def cells(self) -> list[Tensor]:
        return [each.cell for each in self.switches]


def watch(field: Field, time: Tensor, y: Tensor, holds: Sequence[Hold] = ()) -> Evaluation:
    y = y.clone()
    watcher = _Watcher(y, holds)
    tracer = active_tracer()
    # Most of what is traced here is dropped, since the solver wants only the cells.
    with tracer.uncounted() if tracer else contextlib.nullcontext(), _watched_by(watcher), guarded(), watcher:
        slope = field(time, y)
    facts = watcher.reads_time, watcher.on_state, watcher.differentiable, watcher.kinks_may_jump
    return Evaluation(slope, watcher.switches, *facts)


def for_autograd(field: Field, at_start: Evaluation) -> Field:
    """f itself; or f under a watcher, which mends the operations that torch cannot differentiate."""
    return field if at_start.differentiable else lambda time, y: watch(field, time, y).slope


def mark_as_time(time: Tensor) -> Tensor:
    """Tells the watcher, if there is one, that f is to get this very tensor as t."""
    if (times := _times.get()) is not None:
        times.append(time)
    if watcher := _watching.get():
        with unguarded():
            watcher.mark(time, _TIME)
    return time


@contextlib.contextmanager
def noting_times() -> Iterator[list[Tensor]]:
    """Collects the tensors that are marked as times."""
    token = _times.set(times := list[Tensor]())
    try:
        yield times
    finally:
        _times.reset(token)


@contextlib.contextmanager
def _watched_by(watcher: "_Watcher | None") -> Iterator[None]:
    token = _watching.set(watcher)
    try:
        yield
    finally:
        _watching.reset(token)


def suspend_watching() -> contextlib.AbstractContextManager[None]:
    """Hides a solver's own comparisons from another solver whose f has called it."""
    return _watched_by(None)


def _loop_depth() -> int:
    tracer = active_tracer()
    return len(tracer.open_loops) if tracer else 0


class _Watcher(TorchFunctionMode):
    def __init__(self, y: Tensor, holds: Sequence[Hold]) -> None:
        super().__init__()
        self.switches: list[Switch] = []
        self.reads_time, self.on_state, self.differentiable, self.kinks_may_jump = False, False, True, False
        self._holds, self._depth = holds, _loop_depth()
        self._sources = {id(y): (y, _STATE)}  # Each tensor is kept, so that its id is too.
        self._inside_abs: dict[int, Tensor] = {}  # By the id of the result.

    def _source(self, tree: Any) -> int:
        found = 0
        for tensor in tensors_in(tree):
            found |= self._sources.get(id(tensor), (None, 0))[1]
            found |= self._sources.get(id(tensor._base), (None, 0))[1]
        return found

    def mark(self, tree: Any, source: int) -> None:
        for tensor in tensors_in(tree):
            self._sources[id(tensor)] = tensor, source | self._source(tensor)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        spelling, kwargs = getattr(func, "__name__", ""), kwargs or {}
        name = spelling.strip("_").removeprefix("special_")
        source = self._source(args[:1] if name in _READ_ONLY_THE_FIRST else [args, kwargs])
        if not source or name in _READ_ONLY_THE_SHAPE:
            return func(*args, **kwargs)
        self.reads_time |= bool(source & _TIME)
        if (name in _BREAKING and source == _TIME) or (name in _DIVISIONS and self._source(args[1:]) == _TIME):
            self.kinks_may_jump = True
        if name in _DECOMPOSITIONS and spelling != f"{name}_" and not kwargs.get("inplace"):
            with self:
                return _DECOMPOSITIONS[name](*args, **kwargs)
        operands, writes = [*args, *kwargs.values()], name in _IN_PLACE or spelling == f"{name}_"
        if writes and isinstance(operands[0], Tensor):
            self.mark(before := operands[0].clone(), source)
            operands[0] = before
        result = func(*args, **kwargs)
        if _watching.get() is self:
            held = self._see(_IN_PLACE.get(name, name), operands, kwargs, result, source)
            result = result.copy_(held) if writes and held is not result else held
        if writes or name in ("setitem", "iadd", "isub", "idiv", "itruediv"):
            self.mark([args[0], getattr(args[0], "_base", None)], source)
        self.mark(list(result) if isinstance(result, tuple) else result, source)
        return result

    def _see(self, name: str, operands: list[Any], options: dict[str, Any], result: Any, source: int) -> Any:
        """Notes the operation's switches, and returns its result as f is to have it."""
        continuous = [each for each in tensors_in(operands) if each.is_floating_point() and self._source(each)]
        if name in ("min", "max") and isinstance(result, tuple) and continuous and source == _TIME:
            with self:
                return type(result)((result[0], getattr(torch, f"arg{name}")(*operands)))
        if not (isinstance(result, Tensor) and result.numel() and continuous):
            return result
        if jump := _jump(name, operands, options, result):
            return self._note_jump(name, *jump, result, source)
        if _loop_depth() != self._depth:
            return result
        if name in ("abs", "absolute"):
            self._inside_abs[id(result)] = operands[0]
        signed = [self._inside_abs[id(each)] for each in continuous if id(each) in self._inside_abs]
        if name in _DIVISIONS and len(continuous) == 2 and len(signed) == 1:
            return self._quotient_with_abs(name, continuous[0], continuous[1], signed[0], source)
        if source != _TIME:
            return result
        if name in ("sin", "cos"):
            half_turns = operands[0] / math.pi + (0.5 if name == "sin" else 0)
            self.switches.append(Switch(half_turns.detach().floor(), half_turns, is_kink=True))
        else:
            factors = continuous if name == "mul" and len(continuous) == 2 else []
            bends = factors or _bends(name, operands)
            self.switches += [Switch(each.detach().sign(), each.clone(), is_kink=True) for each in bends]
        return result

    def _quotient_with_abs(self, name: str, top: Tensor, bottom: Tensor, x: Tensor, source: int) -> Tensor:
        """One of the two is abs(x), so the quotient may jump as x / abs(x) does."""
        # That one is then a plain sign: its derivative would be all rounding, and bisection may end on its 0 / 0.
        is_sign, sign = top.abs() == bottom.abs(), x.detach().sign()
        result = torch.where(is_sign, (top.sign() * bottom.sign()).detach(), top / torch.where(is_sign, 1, bottom))
        self.differentiable = False
        held = self._note_jump(name, Switch(sign, x.clone()), None, sign, source)
        return torch.where(held == sign, result, torch.where(sign == 0, math.nan, result * held * sign))

    def _note_jump(self, name: str, switch: Switch, height: Any, result: Tensor, source: int) -> Tensor:
        if _loop_depth() != self._depth:
            raise error_here(
                f"cn.odeint: f may jump inside a cn.scan ({name}), where the solver cannot find the jump. Do this "
                "outside the scan, on all items at once, as in (t > dose_times).sum()."
            )
        hold = self._holds[len(self.switches)] if len(self.switches) < len(self._holds) else None
        self.switches.append(switch._replace(cell=switch.cell.clone()))
        self.on_state |= bool(source & _STATE)
        if name in _WITHOUT_DERIVATIVE:
            self.differentiable, result = False, result.detach()
        if hold is None or hold.cell.shape != result.shape:
            return result
        cell = hold.cell.to(result.dtype)
        return torch.where(hold.where, cell if height is None else result + (switch.cell - cell) * height, result)


def _jump(name: str, operands: list[Any], options: dict[str, Any], result: Tensor) -> tuple[Switch, Any] | None:
    """The switch of an operation that jumps, and a height.

    The height is None where the result is the cell itself, as for a comparison. For a remainder, it is how far the
    result falls from each cell to the next.
    """
    x = operands[0]
    if name in _COMPARISONS:
        return Switch(result.detach(), _real(x) - _real(operands[1])), None
    if name in _STAIRS or (name in _CASTS and not result.is_floating_point()):
        return Switch(result.detach(), _real(x)), None
    if name in _REMAINDERS or (name in _QUOTIENTS and ("floor" in name or options.get("rounding_mode"))):
        a, b = (x, 1) if name == "frac" else operands[1::-1] if name in ("rmod", "rfloordiv") else operands[:2]
        if name in _QUOTIENTS:
            return Switch(result.detach(), a / b), None
        return Switch(((a - result) / b).round().detach(), a / b), b
    if name in ("searchsorted", "bucketize"):
        edges, value = operands[:2] if name == "searchsorted" else operands[1::-1]
        edges, value = options.get("sorted_sequence", options.get("boundaries", edges)), options.get("input", value)
        return Switch(result, _to_nearest_edge(value, edges, result)), None
    if name in ("argmin", "argmax"):
        return Switch(result, _to_runner_up(x if name == "argmin" else -x, result, *operands[1:2])), None
    return None


def _is_close(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    close = (input == other) | ((input - other).abs() <= atol + rtol * other.abs()) & other.isfinite()
    return close | (input.isnan() & other.isnan()) if equal_nan else close


def _copy_sign(input: Tensor, other: Any) -> Tensor:
    return torch.where(torch.as_tensor(other).signbit(), -input.abs(), input.abs())


def _threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    return torch.where(input <= threshold, value, input)


_DECOMPOSITIONS: dict[str, Callable[..., Tensor]] = {
    "isclose": _is_close,
    "copysign": _copy_sign,
    "threshold": _threshold,
}
"""These hide a comparison, so they are rewritten in operations that can be watched."""


def _real(x: Any) -> Any:
    return x.double() if isinstance(x, Tensor) and not x.is_floating_point() else x


def _to_nearest_edge(value: Any, edges: Tensor, cell: Tensor) -> Tensor:
    places = (cell.long() if edges.dim() > 1 else cell.long().flatten()) - 1
    below, above = (
        value - edges.gather(-1, (places + side).clamp(0, edges.shape[-1] - 1)).reshape(cell.shape) for side in (0, 1)
    )
    return torch.where(below.abs() < above.abs(), below, above)


def _to_runner_up(x: Tensor, place: Tensor, dim: Any = None) -> Tensor:
    """The earlier of the two smallest elements less the later, so that it is the same on both sides of a change."""
    rows = x.flatten() if dim is None or isinstance(dim, bool) else x.movedim(dim, -1)
    first, places = place.reshape(*rows.shape[:-1], 1), torch.arange(rows.shape[-1], device=x.device)
    second = torch.where(places == first, math.inf, rows.detach()).argmin(-1, keepdim=True)
    return ((rows.gather(-1, first) - rows.gather(-1, second)) * (second - first)).reshape(place.shape)


def _bends(name: str, operands: list[Any]) -> list[Tensor]:
    """What changes sign where a continuous operation has a kink, turns back, or may be as steep as a jump. Zero is a
    cell of its own, since autograd's derivative there may belong to neither side."""
    x, *rest = operands
    if name in _TURNING_AT_ZERO and isinstance(x, Tensor):
        return [x]
    if name in _EXTREMES and rest and isinstance(rest[0], Tensor):
        return [x - rest[0]]
    if name in _CLAMPS:
        bounds = (0, 6) if name == "relu6" else rest
        return [x - bound for bound in bounds if bound is not None and not isinstance(bound, bool)]
    return []

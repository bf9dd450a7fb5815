"""Taint tracking for blanks (missing values): follows them through a running model, element by element.

Each element has a *mark*: 0 if no blank affects it, `BLANK` if it is a blank from the data, and a higher number, which
names a comparison, if it depends on how that comparison happened to treat a blank. Marks come from the data alone,
never from a parameter's value, so they hold at every point and for each data set of `cn.sample_many`.

A loop's body is traced once, so marks have a last axis for its steps. Outside a loop that axis has length 1.
"""

import functools
import math
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from cobnut._compiler.ir.graph import map_leaves, tensors_in
from cobnut._compiler.tracing.trace import Tracer

BLANK = 1
_MOST_BY_STEP = 2**25  # Elements times steps. Beyond that, what holds at one step is taken to hold at all.

_READS_ONLY_THE_SHAPE = ("_like", "new_", "is_same_size")
_ELEMENTWISE = {"clone", "_to_copy", "copy", "fill", "zero", "masked_fill", "floor_divide", "rsub", "softplus"}
_AND, _OR = {"bitwise_and", "logical_and", "mul"}, {"bitwise_or", "logical_or"}
_LOOKUPS = {"bucketize": 0, "searchsorted": 1, "isin": 0}  # The place of the values; the other operand is a table.
_REORDERS = {"sort", "topk", "kthvalue", "mode", "_unique2", "unique_dim", "unique_consecutive", "histc", "bincount"}
_LIKE_AMAX = {"any", "all", "argmax", "argmin", "count_nonzero"}

# The place of an index or a mask.
_READS = {"index": 1, "index_select": 2, "gather": 2, "embedding": 1, "take": 1, "masked_select": 1}
_WRITES = {
    "index_put": 1, "_index_put_impl": 1, "put": 1, "masked_scatter": 1, "index_add": 2, "index_copy": 2,
    "index_fill": 2, "index_reduce": 2, "scatter": 2, "scatter_add": 2, "scatter_reduce": 2,
}  # fmt: skip


class ByStep:
    """A side table with a value for each element of some tensors, at each step of a loop.

    It is keyed by storage, so a view of a tensor sees the same view of the table.
    """

    def __init__(self) -> None:
        self._memories = weakref.WeakKeyDictionary[Any, tuple[Tensor, int | None]]()

    def __contains__(self, tensor: Any) -> bool:
        return isinstance(tensor, Tensor) and tensor.untyped_storage() in self._memories

    def get(self, tensor: Tensor) -> tuple[Tensor, int | None]:
        """What was put, and the loop whose steps lie along its last axis."""
        memory, loop = self._memories[tensor.untyped_storage()]
        steps, size = memory.shape[1], tensor.untyped_storage().nbytes() // tensor.itemsize
        if size != len(memory):  # A view in a dtype of another size.
            return memory.amax(0).expand(*tensor.shape, steps), loop
        strides = (*(stride * steps for stride in tensor.stride()), 1)
        return memory.as_strided((*tensor.shape, steps), strides, tensor.storage_offset() * steps), loop

    def put(self, tensor: Tensor, values: Tensor, loop: int | None) -> None:
        storage, steps = tensor.untyped_storage(), values.shape[-1]
        memory = self._memories[storage][0] if tensor in self else None
        if memory is None:
            memory = torch.zeros(storage.nbytes() // tensor.itemsize, steps, dtype=values.dtype)
        elif memory.shape[1] < steps:
            memory = memory.repeat(1, steps)
        self._memories[storage] = memory, loop
        self.get(tensor)[0].copy_(values.clone())

    def drop(self, tensor: Tensor) -> None:
        self._memories.pop(tensor.untyped_storage(), None)


def highest(marks: Iterable[Tensor]) -> Tensor:
    return functools.reduce(torch.maximum, marks, torch.zeros(1, dtype=torch.uint8))


def anywhere(marks: Tensor) -> Tensor:
    """The highest mark of all the elements, at each step."""
    return marks.reshape(-1, marks.shape[-1]).amax(0) if marks.numel() else highest([])


def decided(marks: Tensor) -> Tensor:
    """Only the marks that name a comparison. Those of blanks that have not been compared become 0."""
    return marks * (marks > BLANK)


class Marks:
    """The marks of every tensor in a run. Call its methods with tracing switched off."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self._marks = tracer, ByStep()
        self._values = ByStep()  # Of traced tensors that no parameter changes, such as a step's item of the data.

    @property
    def loop(self) -> int | None:
        return next(reversed(self._tracer.open_loops), None)

    def any_on(self, tree: Any) -> bool:
        return any(each in self._marks for each in tensors_in(tree))

    def of(self, item: Any, loop: int | None = None) -> Tensor:
        """The marks of `item`, of shape `(*item.shape, steps)`. The loop is by default the innermost open one."""
        if item not in self._marks:
            return highest([]).expand(*getattr(item, "shape", ()), 1)
        marks, own = self._marks.get(item)
        return marks if own == (self.loop if loop is None else loop) else marks.amax(-1, keepdim=True)

    def put(self, tensor: Tensor, marks: Tensor) -> None:
        is_large = tensor.numel() * marks.shape[-1] > _MOST_BY_STEP
        self._marks.put(tensor, marks.amax(-1, keepdim=True) if is_large else marks, self.loop)

    def value(self, item: Any) -> Any:
        """What `item` holds at each step, shaped as its marks are; None if that depends on a parameter.

        A Python number is returned as it is.
        """
        if not self._tracer.is_traced(item):
            return item.unsqueeze(-1) if isinstance(item, Tensor) else item
        if item in self._values:
            values, loop = self._values.get(item)
            return values if loop == self.loop or values.shape[-1] == 1 else None
        return None

    def put_value(self, tensor: Tensor, values: Tensor | None) -> None:
        self._values.drop(tensor)
        is_whole = tensor.numel() * tensor.itemsize == tensor.untyped_storage().nbytes()
        if values is not None and is_whole and self._tracer.is_traced(tensor):
            self._values.put(tensor, values.to(tensor.dtype), self.loop)

    def value_after(self, name: str, args: tuple[Any, ...]) -> Tensor | None:
        """What an operation on traced tensors gives at each step, if the data alone settle that."""
        traced = list(filter(self._tracer.is_traced, tensors_in(args)))
        if not traced or any(self.value(each) is None for each in traced):
            return None
        if name in ("clone", "_to_copy"):
            return self.value(args[0])
        if name == "index":
            return self._picked_by_step(self.value(args[0]), args[1])
        size = max(each.numel() for each in tensors_in(args)) * max(self.value(each).shape[-1] for each in traced)
        # The arguments that go by keyword are not known here, and they change what div and round do.
        if _is_pointwise(name) and name not in ("div", "round") and size <= _MOST_BY_STEP:
            try:
                return getattr(torch.ops.aten, name)(*map_leaves(Tensor, self.value, args))
            except RuntimeError:
                return None
        return None

    def after(self, name: str, args: tuple[Any, ...]) -> Tensor | None:
        """The marks of an operation's result; None if any of its elements may depend on any of the operands'."""
        if name.endswith(_READS_ONLY_THE_SHAPE) or name.startswith(_READS_ONLY_THE_SHAPE):
            return highest([])
        if name in _ELEMENTWISE or _is_pointwise(name):
            return self._elementwise(name, args)
        if name in _LOOKUPS:
            place = _LOOKUPS[name]
            return torch.maximum(self.of(args[place]), anywhere(self.of(args[1 - place])))
        if name in _READS:
            return self._read(name, args)
        if name in _WRITES:
            return self._written(name, args)
        if name in ("any", "all") and len(args) == 1:
            return highest([])  # A check of the data, such as (y < 0).any(), asks about the values that there are.
        if name in ("any", "all") and isinstance(args[1], int) and (known := self.value(args[0])) is not None:
            marks, dim = self.of(args[0]), args[1] % max(args[0].dim(), 1)
            settles = (known.bool() == (name == "any")) & (marks == 0)
            return marks.amax(dim) * ~settles.any(dim) if args[0].dim() and args[0].numel() else None
        if name == "nonzero" and not self._tracer.is_traced(args[0]):
            return anywhere(self.of(args[0]) * (self.value(args[0]) != 0))
        return None if name in _REORDERS else self._by_nan_propagation("amax" if name in _LIKE_AMAX else name, args)

    def _elementwise(self, name: str, args: tuple[Any, ...]) -> Tensor:
        if name in ("where", "masked_fill"):
            condition, one, other = args if name == "where" else (args[1], args[2], args[0])
            known, branches = self.value(condition), (self.of(one), self.of(other))
            chosen = highest(branches) if known is None else torch.where(known, *branches)
            return torch.maximum(self.of(condition), chosen)
        marks = highest(map(self.of, tensors_in(args[1:] if name in ("copy", "fill", "zero") else args)))
        if name == "nan_to_num":
            return decided(marks)
        if name in ("fmax", "fmin"):
            return torch.maximum(decided(marks), torch.minimum(self.of(args[0]), self.of(args[1])))
        # False and anything is false, true or anything is true, and zero times any number is zero.
        for each in args[:2] if name in _AND or (name in _OR and args[0].dtype == torch.bool) else ():
            if isinstance(known := self.value(each), Tensor):
                settles = ((known == 0) if name in _AND else (known != 0)) & (self.of(each) == 0)
                marks = torch.where(settles & ((marks > BLANK) | (name != "mul")), 0, marks)
        return marks

    def _read(self, name: str, args: tuple[Any, ...]) -> Tensor | None:
        """The marks of an indexed read. A row that a mask drops is put in no class, whatever made the mask false."""
        source, selectors = self.of(args[0]), _selectors(name, args, _READS[name])
        if name == "index" and (picked := self._picked_by_step(source, args[1])) is not None:
            return torch.maximum(picked, self._of_indices(args[0], selectors))
        masks = [(dim, each) for dim, each in selectors if each.dtype == torch.bool]
        source = highest([source, *(_along(self.of(each), dim, args[0].dim()) for dim, each in masks)])
        if (marks := self._by_nan_propagation(name, args, source)) is None:
            return None
        indices = [(dim, each) for dim, each in selectors if each.dtype != torch.bool]
        if not self.any_on(indices):
            return marks
        if name in ("gather", "take"):
            return torch.maximum(marks, self.of(indices[0][1]))
        dims = [dim for dim, _ in indices]
        if masks or dims[-1] - dims[0] >= len(dims):
            return None
        return torch.maximum(marks, self._of_indices(args[0], indices))

    def _of_indices(self, source: Tensor, indices: list[tuple[int, Tensor]]) -> Tensor:
        """Their marks, placed to broadcast with what they pick from neighbouring axes of `source`."""
        marks = highest(self.of(each) for _, each in indices)
        return marks.reshape(*marks.shape[:-1], *[1] * (source.dim() - 1 - indices[-1][0]), marks.shape[-1])

    def _written(self, name: str, args: tuple[Any, ...]) -> Tensor | None:
        if (marks := self._by_nan_propagation(name, args)) is None:
            return None
        for dim, each in _selectors(name, args, _WRITES[name]):
            own = self.of(each)
            if each.dtype == torch.bool:
                own = _along(own, dim, args[0].dim())
            elif name.startswith("scatter") and each.dim() and _agree_but_along(dim, each, args[0]):
                own = own.amax(dim, keepdim=True)
            else:
                own = anywhere(own)
            marks = torch.maximum(marks, own)
        return marks

    def _picked_by_step(self, source: Tensor, selectors: list[Tensor | None]) -> Tensor | None:
        """`source[t]`, where `t` is an index that only the step of a loop changes."""
        given = [(dim, each) for dim, each in enumerate(selectors) if each is not None]
        if len(given) != 1 or source.shape[-1] != 1 or not self._tracer.is_traced(given[0][1]):
            return None
        dim, index = given[0][0], self.value(given[0][1])
        if index is None or index.dtype == torch.bool:
            return None
        picked = source[..., 0][(*[slice(None)] * dim, index % source.shape[dim])]
        return picked.movedim(dim + index.dim() - 1, -1)

    def _by_nan_propagation(self, name: str, args: tuple[Any, ...], first: Tensor | None = None) -> Tensor | None:
        """Repeats the operation on ones, with NaN for each marked element, and sees where the NaN goes.

        `first` replaces the marks of the first operand.
        """
        place = _READS.get(name) or _WRITES.get(name)
        if place and any(map(self._tracer.is_traced, tensors_in(args[place]))):
            return None
        marks = {id(each): self.of(each) for each in tensors_in([a for i, a in enumerate(args) if i != place])}
        marks |= {} if first is None else {id(args[0]): first}

        def reached(operation: str, least: int) -> Tensor:
            def probe(tensor: Tensor) -> Tensor:
                return torch.where(marks[id(tensor)].amax(-1) >= least, math.nan, 1.0).float()

            probes = [each if i == place else map_leaves(Tensor, probe, each) for i, each in enumerate(args)]
            result = tensors_in(getattr(torch.ops.aten, operation)(*probes))[0]
            return (result.isnan() | (not result.is_floating_point())).unsqueeze(-1)

        by_step = highest(map(anywhere, marks.values()))
        try:
            compared = reached("sum" if name == "nansum" else name, BLANK + 1) * decided(by_step)
            return torch.maximum(reached(name, BLANK) * by_step.clamp(max=BLANK), compared)
        except (RuntimeError, IndexError, AttributeError):
            return None


@functools.cache
def _is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    if packet is None or name in ("max", "min"):  # These two are also reductions.
        return False
    return any(torch.Tag.pointwise in getattr(packet, each).tags for each in packet.overloads())


def _selectors(name: str, args: tuple[Any, ...], place: int) -> list[tuple[int, Tensor]]:
    """Each index or mask, with the first axis of `args[0]` that it selects along."""
    if isinstance(args[place], Tensor):
        dim = args[1] % max(args[0].dim(), 1) if place == 2 else 0
        return [(args[0].dim() - args[place].dim() if name.startswith("masked") else dim, args[place])]
    found, dim = [], 0
    for each in args[place]:
        found += [] if each is None else [(dim, each)]
        dim += each.dim() if each is not None and each.dtype == torch.bool else 1
    return found


def _along(marks: Tensor, dim: int, ndim: int) -> Tensor:
    """The marks of a mask that starts at axis `dim`, placed to broadcast with a tensor of `ndim` axes."""
    return marks.reshape(*marks.shape[:-1], *[1] * (ndim - dim - marks.dim() + 1), marks.shape[-1])


def _agree_but_along(dim: int, one: Tensor, other: Tensor) -> bool:
    return one.shape[:dim] + one.shape[dim + 1 :] == other.shape[:dim] + other.shape[dim + 1 :]

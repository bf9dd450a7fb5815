"""Lets data sets of different lengths share one trace.

Each is padded with copies of its last row, up to a *capacity*. The model first runs at a data set's own length,
and the capacity is the extent of no axis in that run. So in the padded run an axis of that extent is the rows.

Sums, means, variances and products over the rows are rewritten to leave the copies out, and so are the density's terms.
Maxima and the like are right as they are. Anything else that mixes rows, or needs their number (`row_count.py`), raises
`Unpaddable`, and the model is then traced for each length.
"""

import functools
import itertools
import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cobnut._compiler.ir.graph import leaves, tensors_in, views_of
from cobnut._many.row_count import Lengths, SymbolicRows
from cobnut._model.model import Model, run_of
from cobnut._model.origins import Origin
from cobnut._model.running import ModelFunction
from cobnut._support.torch_internals import DispatchMode, Operator, name_of, named_arguments, unguarded

_SHORTEST = 64  # The compiler unrolls a much shorter axis, and could then share no loop among the lengths.
_UNIFORM = {
    "expand", "zeros", "ones", "full", "empty", "empty_strided", "new_zeros", "new_ones", "new_full", "new_empty",
    "zeros_like", "ones_like", "full_like", "empty_like",
}  # fmt: skip
_ROW_BY_ROW = {
    "clone", "_to_copy", "copy", "detach", "alias", "lift_fresh", "fill", "zero", "masked_fill", "permute", "t",
    "transpose", "unsqueeze", "squeeze", "stack", "log_sigmoid_forward", "softplus", "isfinite", "floor_divide", "rsub",
    "__and__", "__or__", "__iand__", "__ior__",
}  # fmt: skip
# These mix elements only along the axes that `dim` names. Others, such as renorm, mix along all the rest.
_ALONG_DIM = {
    "cat", "slice", "select", "narrow", "unbind", "split", "split_with_sizes", "flip", "roll", "slice_scatter",
    "select_scatter", "gather", "scatter", "scatter_add", "scatter_reduce", "index_select", "index_add", "index_copy",
    "index_fill", "index_reduce", "sum", "nansum", "mean", "prod", "var", "std", "var_mean", "std_mean", "logsumexp",
    "norm", "linalg_vector_norm", "linalg_cross", "count_nonzero", "argmax", "argmin", "median", "nanmedian", "mode",
    "kthvalue", "sort", "topk", "cumsum", "cumprod", "cummax", "cummin", "logcumsumexp", "_softmax", "_log_softmax",
    "softmax", "log_softmax", "glu",
}  # fmt: skip
_UNMOVED_BY_COPIES = {"any", "all", "amax", "amin", "max", "min", "aminmax"}
_PRODUCTS = {"mm": 0, "mv": 0, "bmm": 0, "dot": 0, "addmm": 1, "addmv": 1}  # The place of the left factor.


def length_class(rows: int) -> int:
    """The power of two up to which lengths share a trace. A fit's kernel then depends on no other data set."""
    return max(_SHORTEST, 1 << (rows - 1).bit_length())


def _first_free(rows: int, taken: Collection[int]) -> int:
    return next(extent for extent in itertools.count(length_class(rows)) if extent not in taken)


class PaddingRule(NamedTuple):
    """`capacity` takes a number of rows and the extents of the model's axes. It gives None if there is no capacity."""

    capacity: Callable[[int, Collection[int]], int | None] = _first_free
    lengths: Callable[[np.ndarray, int], Lengths] = Lengths


def noting_extents(function: ModelFunction, extents: set[int]) -> ModelFunction:
    """The same model, which adds to `extents` that of every axis of every tensor that it is given, uses or makes."""

    def note(*groups: list[Tensor]) -> None:
        extents.update(extent for tensors in groups for tensor in tensors for extent in tensor.shape)

    @functools.wraps(function)
    def noted(m: Model, /, **data: Any) -> None:
        note(tensors_in(data))
        with run_of(m).tracer.watched_by(note), _NotesOperands(note):
            function(m, **data)

    return noted


class _NotesOperands(TorchFunctionMode):
    """Also sees a tensor of which only the shape is read, which is no operation to the tracer."""

    def __init__(self, note: Callable[[list[Tensor]], None]) -> None:
        super().__init__()
        self._note = note

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with unguarded():
            self._note(tensors_in([args, kwargs]))
        return func(*args, **(kwargs or {}))


def with_padding(function: ModelFunction, real: Tensor, lengths: Lengths) -> ModelFunction:
    """The model on padded data. `real` is true in the rows that are no copies."""

    @functools.wraps(function)
    def padded(m: Model, /, **data: Any) -> None:
        run, checks = run_of(m), _RowChecks(lengths)
        reductions = _Reductions(run.tracer.data(real, Origin("padding", "")), checks)
        with checks, reductions, SymbolicRows(lengths):
            function(m, **data)
        loops = (call for call in run.tracer.graph.calls if call.name.startswith("loop"))
        loops_have_rows = any(lengths.capacity in view.shape for call in loops for view in views_of(call))
        if loops_have_rows or lengths.is_refused:
            raise lengths.refuse()
        run.terms[:] = [term._replace(value=reductions.without_copies(term.value)) for term in run.terms]

    return padded


class _RowChecks(DispatchMode):
    """Refuses each operation in which a row of the result depends on its place, or on other rows."""

    def __init__(self, lengths: Lengths) -> None:
        super().__init__()
        self.length, self.refuse, self.are_on = lengths.capacity, lengths.refuse, True

    def __torch_dispatch__(self, func: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with unguarded():
            result = func(*args, **(kwargs or {}))
            if self.are_on and not self._keeps_rows_apart(func, args, kwargs or {}, result):
                raise self.refuse()
            return result

    def _keeps_rows_apart(self, func: Operator, args: Any, kwargs: dict[str, Any], result: Any) -> bool:
        taken, made = ([each.shape for each in tensors_in(tree)] for tree in ([args, kwargs], result))
        name, length = name_of(func), self.length
        name = name if name.startswith("__") else name.removesuffix("_")
        takes, makes = (any(length in shape for shape in shapes) for shapes in (taken, made))
        if any(shape.count(length) > 1 for shape in made):
            return False
        if not takes:
            return not makes or name in _UNIFORM
        if torch.Tag.pointwise in func.tags or name in _UNIFORM | _ROW_BY_ROW | _UNMOVED_BY_COPIES:
            return True
        if not makes:
            return False
        if name in ("view", "_unsafe_view"):
            return len({math.prod(shape[: shape.index(length)]) for shape in (taken[0], made[0])}) == 1
        if name in _PRODUCTS:
            return bool(args[_PRODUCTS[name]].shape[-1] != length)
        if name == "index":
            picks = [(extent, index) for extent, index in zip(taken[0], args[1], strict=False) if index is not None]
            return all(extent != length and index.dtype != torch.bool for extent, index in picks)
        if name == "embedding":
            return length not in taken[0]
        named = named_arguments(func, args, kwargs)
        dims = leaves(named.get("dim", named.get("dims")))
        if name == "slice" and not named["start"] and made[0] == taken[0]:
            return True
        is_along_dims = name in _ALONG_DIM and bool(dims) and None not in dims
        return is_along_dims and all(taken[0][dim] != length for dim in dims)


class _Reductions(TorchFunctionMode):
    """Rewrites reductions over the rows. It works above autograd, so that the gradients leave the copies out too."""

    def __init__(self, real: Tensor, checks: _RowChecks) -> None:
        super().__init__()
        self._real, self._checks, self._length = real, checks, len(real)
        self._rewrites: dict[str, Callable[..., Tensor]] = {
            "sum": self._sum,
            "mean": self._mean,
            "var": self._var,
            "std": lambda *args, **kwargs: self._var(*args, **kwargs).sqrt(),
            **dict.fromkeys(("matmul", "__matmul__", "mm", "mv", "dot"), self._product),
        }

    def without_copies(self, tensor: Tensor) -> Tensor:
        if self._length not in tensor.shape:
            return tensor
        after = tensor.dim() - 1 - tensor.shape.index(self._length)
        return torch.where(self._real.reshape(-1, *[1] * after), tensor, tensor.new_zeros(()))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        # The copies get no gradient from a masked sum, so in a gradient by the rows they would be copies no longer.
        if name == "backward" or (name == "grad" and any(self._length in each.shape for each in tensors_in(args))):
            raise self._checks.refuse()
        if not (name in self._rewrites and args and isinstance(args[0], Tensor) and self._length in args[0].shape):
            return func(*args, **kwargs)
        self._checks.are_on = False
        try:
            return self._rewrites[name](*args, **kwargs)
        finally:
            self._checks.are_on = True

    def _count(self, tensor: Tensor, dim: Any) -> Tensor:
        extents = [tensor.shape[each] for each in (range(tensor.dim()) if dim in (None, (), []) else leaves(dim))]
        others = math.prod(extent for extent in extents if extent != self._length)
        count = self._real.sum() * others if self._length in extents else torch.tensor(others)
        return count.to(torch.result_type(tensor, 1.0))

    def _sum(self, tensor: Tensor, dim: Any = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
        over_rows = dim in (None, (), []) or any(tensor.shape[each] == self._length for each in leaves(dim))
        return (self.without_copies(tensor) if over_rows else tensor).sum(dim, keepdim, dtype=dtype)

    def _mean(self, tensor: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
        return self._sum(tensor, dim, keepdim) / self._count(tensor, dim)

    def _var(
        self, tensor: Tensor, dim: Any = None, unbiased: bool = True, keepdim: bool = False, correction: float = 1
    ) -> Tensor:
        dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
        squares = self._sum((tensor - self._mean(tensor, dim, True)).square(), dim, keepdim)
        return squares / (self._count(tensor, dim) - correction * unbiased).clamp(min=0)

    def _product(self, left: Tensor, right: Tensor) -> Tensor:
        if left.shape[-1] == self._length:
            left, right = self.without_copies(left), self.without_copies(right)
        if (result := left @ right).shape.count(self._length) > 1:
            raise self._checks.refuse()
        return result

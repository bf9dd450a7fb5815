"""Refuses a tensor that is too large for a kernel or for memory, before torch tries to make it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from cobnut._compiler.ir.graph import tensors_in
from cobnut._runtime.host import Host
from cobnut._support.source_lines import current_line, error_here, located
from cobnut._support.torch_internals import Operator

MAX_ELEMENTS = 2**31 - 1  # Positions are 32-bit in a kernel.
_FITS_ANYWHERE = 2**24

_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm"}
_DISTANCES = {"_cdist_forward", "_euclidean_dist"}
_FROM_A_SHAPE = {"zeros", "ones", "full", "empty", "new_zeros", "new_ones", "new_full", "new_empty"}
_REMEDY = (
    "If a column was broadcast against a row by mistake, as in x[:, None] - y, use .squeeze(-1) on it. Otherwise use "
    "fewer rows, or a form that does not pair every row with every other."
)


def check_size(func: Operator, name: str, args: Sequence[Any]) -> None:
    try:
        shape = _result_shape(func, name, args)
    except ValueError:  # The shapes do not broadcast, which torch is about to say.
        return
    if (count := math.prod(shape)) <= _FITS_ANYWHERE:
        return
    made = f"The model makes a tensor of shape {shape} ({name}), which has {count:,} elements"
    if count > MAX_ELEMENTS:
        raise error_here(f"{made}, and the limit is {MAX_ELEMENTS:,}. {_REMEDY}")
    width = max((each.itemsize for each in tensors_in(args)), default=torch.get_default_dtype().itemsize)
    if count * width > (free := Host().free_bytes()):
        message = f"{made} and needs {count * width / 2**30:,.1f} GiB, but {free / 2**30:,.1f} GiB is free. {_REMEDY}"
        raise MemoryError(located(message, current_line()))


def _result_shape(func: Operator, name: str, args: Sequence[Any]) -> tuple[int, ...]:
    """The result's shape, for an operation that can make far more elements than it reads; otherwise ()."""
    shapes = [tuple(each.shape) for each in tensors_in(args)]
    if expanded := [shape for shape in shapes if math.prod(shape) > MAX_ELEMENTS]:
        return expanded[0]
    if torch.Tag.pointwise in func.tags or name in ("where", "clone", "_to_copy", "cumsum") or name.endswith("_like"):
        return np.broadcast_shapes(*shapes)
    if name in _PRODUCTS or name in _DISTANCES:
        return (*shapes[-2][:-1], shapes[-1][-1 if name in _PRODUCTS else -2])
    if name in _FROM_A_SHAPE:
        return tuple(args[1] if name.startswith("new_") else args[0])
    if name in ("cat", "stack"):
        return (sum(map(math.prod, shapes)),)
    if name == "index_select" and shapes[0]:
        dim = args[1] % len(shapes[0])
        return (*shapes[0][:dim], args[2].numel(), *shapes[0][dim + 1 :])
    if name == "_pdist_forward":
        return (math.comb(shapes[0][0], 2),)
    if name == "eye":
        return args[0], args[-1]
    if name == "diag_embed":
        return (*shapes[0], *shapes[0][-1:])
    if name == "repeat":
        repeats = args[1]
        padded = (1,) * (len(repeats) - len(shapes[0])) + shapes[0]
        return tuple(extent * count for extent, count in zip(padded, repeats, strict=True))
    if name == "index" and all(each is None or each.dtype != torch.bool for each in args[1]):
        kept = [extent for dim, extent in enumerate(shapes[0]) if dim >= len(args[1]) or args[1][dim] is None]
        return (*np.broadcast_shapes(*shapes[1:]), *kept)
    return ()

"""Runs the operations that stay with torch, for every row of a batch at once."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cobnut._compiler.ir.graph import leaves, map_leaves, tensors_in
from cobnut._support.torch_internals import quiet_vmap
from cobnut.linalg._blocked_sweep import bound_sweep
from cobnut.linalg._sweep import SWEEP

# cuBLAS gives a product few blocks if its result is small, however long its sums are.
_LONG_SUM, _SMALL_RESULT = 2**15, 2**14
_MOST_COPIED_BYTES = 2**25


@dataclass(eq=False)
class Rows:
    """An operand of torch, stored as real numbers. Its first axis is the batch, unless all rows share it."""

    memory: Tensor
    dtype: torch.dtype  # What the operation expects, which may be complex or an integer.
    shared: bool

    def read(self) -> Tensor:
        return torch.complex(*self.memory.unbind(-1)) if self.dtype.is_complex else self.memory.to(self.dtype)


@contextlib.contextmanager
def exact_arithmetic() -> Iterator[None]:
    """Without TF32 or autocast, whatever the caller has switched on; and without algorithms whose bits vary."""
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul, torch.backends.cudnn.conv]  # type: ignore[attr-defined]
    before, deterministic = [each.fp32_precision for each in backends], torch.backends.cudnn.deterministic
    try:
        for each in backends:
            each.fp32_precision = "ieee"
        torch.backends.cudnn.deterministic = True
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            yield
    finally:
        torch.backends.cudnn.deterministic = deterministic
        for each, precision in zip(backends, before, strict=True):
            each.fp32_precision = precision


def product(first: Rows, second: Rows, result: Rows) -> Callable[[], Any]:
    a, b, out = first.memory, second.memory, result.memory
    if first.shared and a.dim() == 2 and b.shape[-1] == 1:
        return _rows_times_matrix(b[..., 0], a.T, out[..., 0])
    if second.shared and b.dim() == 2 and a.shape[-2] == 1:
        return _rows_times_matrix(a[:, 0], b, out[:, 0])
    if out.dim() == 3:
        return functools.partial(torch.bmm, a.expand(len(out), -1, -1), b.expand(len(out), -1, -1), out=out)
    return lambda: out.copy_(a @ b)


def _rows_times_matrix(rows: Tensor, matrix: Tensor, out: Tensor) -> Callable[[], Any]:
    """One product serves every chain, and reads the matrix once."""
    length = len(matrix)
    # For a few rows, a CPU's BLAS streams a row-major matrix, but copies any other into panels at every call.
    if not out.is_cuda and matrix.nbytes <= _MOST_COPIED_BYTES:
        matrix = matrix.contiguous()
    elif not out.is_cuda and matrix.stride(0) == 1 and len(rows) < out.shape[1] < length:
        # As the left factor, a wide one is streamed too.
        return lambda: out.copy_(torch.mm(matrix.T, rows.T).T)
    if not out.is_cuda or length < _LONG_SUM or out.numel() > _SMALL_RESULT:
        return functools.partial(torch.mm, rows, matrix, out=out)
    most = torch.cuda.get_device_properties(out.device).multi_processor_count
    return _split_k(rows, matrix, out, min(range(most, 3 * most // 4, -1), key=lambda pieces: length % pieces))


def _split_k(rows: Tensor, matrix: Tensor, out: Tensor, pieces: int) -> Callable[[], None]:
    """Split-K: cuts the summed axis into pieces, multiplies them as one batch, and adds up the results."""
    even = len(matrix) - len(matrix) % pieces
    left, right = rows[:, :even].unflatten(1, (pieces, -1)).transpose(0, 1), matrix[:even].unflatten(0, (pieces, -1))
    parts = out.new_empty(pieces + 1 if even < len(matrix) else pieces, *out.shape)

    def run() -> None:
        torch.bmm(left, right, out=parts[:pieces])
        if len(parts) > pieces:
            torch.mm(rows[:, even:], matrix[even:], out=parts[pieces])
        torch.sum(parts, 0, out=out)

    return run


def any_operation(name: str, args: Any, kwargs: dict[str, Any], results: Sequence[Rows]) -> Callable[[], None]:
    """A row for which the operation fails gets NaN, and the others are not disturbed."""
    if name == SWEEP:
        return bound_sweep(args[0].memory, results[0].memory)
    space, _, short = name.rpartition("::")
    operator, device = getattr(getattr(torch.ops, space or "aten"), short), results[0].memory.device
    varying = [each for each in leaves([args, kwargs]) if isinstance(each, Rows) and not each.shared]
    kwargs = map_leaves(torch.device, lambda _: device, kwargs)

    def one_row(*tensors: Tensor) -> list[Tensor]:
        given = dict(zip(varying, tensors, strict=True))
        positional, named = map_leaves(Rows, lambda each: each.read() if each.shared else given[each], (args, kwargs))
        found = tensors_in(operator(*positional, **named))
        if name == "linalg_cholesky_ex":  # On failure it still returns a finite factor.
            found[0] = torch.where((found[1] == 0)[..., None, None], found[0], math.nan)
        return [torch.stack([each.real, each.imag], -1) if each.is_complex() else each for each in found]

    def store(found: Sequence[Tensor], row: int | slice) -> None:
        for result, value in zip(results, found, strict=True):
            if result.memory.numel():
                result.memory[row].copy_(value)

    def run() -> None:
        tensors = [each.read() for each in varying]
        try:
            with quiet_vmap():
                return store(torch.func.vmap(one_row)(*tensors) if varying else one_row(), slice(None))
        except RuntimeError:  # One row has failed, or vmap has no rule.
            pass
        for row in range(len(results[0].memory)):
            try:
                store(one_row(*(each[row] for each in tensors)), row)
            except RuntimeError as error:
                is_numerical = isinstance(error, torch.linalg.LinAlgError)
                if not is_numerical and all(each[row].isfinite().all() for each in tensors):
                    raise
                store([torch.tensor(math.nan)] * len(results), row)

    return run

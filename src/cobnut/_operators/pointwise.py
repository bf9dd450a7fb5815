"""Operations that call one C function for each element."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cobnut._operators.define import Derivatives, define
from cobnut._operators.strided import StridedKernel, computing_dtype, on_host_without_kernels

_TILE = 128


def pointwise_kernel(*headers: str, element: str, messages: tuple[str, ...] = (), preamble: str = "") -> StridedKernel:
    """`headers` define the C function `element(FLAG_PARAMETERS, int option, operands...)`."""
    return StridedKernel(
        (*headers, "_operators/pointwise.h"), messages, (("TILE", _TILE), ("element", element)), preamble
    )


def define_pointwise(
    schema: str, kernel: StridedKernel, real: torch.dtype | None = None, derivatives: Derivatives | None = None
) -> Callable[..., Tensor]:
    """Defines an operation whose arguments are tensors of one shape, and optionally an integer after them.

    The result has their promoted dtype. The arithmetic has dtype `real`, or by default at least float32.
    """

    def allocate(*args: Any) -> Tensor:
        dtype = functools.reduce(torch.promote_types, [arg.dtype for arg in args if isinstance(arg, Tensor)])
        return args[0].new_empty(args[0].shape, dtype=dtype)

    @on_host_without_kernels
    def run(*args: Any) -> Tensor:
        out = allocate(*args)
        tensors, option = (args, 0) if isinstance(args[-1], Tensor) else (args[:-1], args[-1])
        if count := out.numel():
            kernel.launch(
                real or computing_dtype(out.dtype), out.dtype, tensors, -(-count // _TILE), count, option, out
            )
        return out

    return define(schema, run, allocate, derivatives)

"""Remembers the matrix behind each Cholesky factor in a model, so that a density can be written in the matrix."""

import torch
from torch import Tensor

from cobnut._compiler.build.matrices import WRITTEN_OUT
from cobnut._compiler.ir.graph import View
from cobnut._compiler.tracing.readable import active_tracer

_NOTE = "_cobnut_factored"


def is_swept(matrix: Tensor) -> bool:
    """Whether it depends on the parameters of a model that is being compiled, and is too large for formulas."""
    tracer = active_tracer()
    if not tracer or tracer.exact or matrix.dtype != torch.get_default_dtype() or not matrix.numel():
        return False
    return matrix.shape[-1] > WRITTEN_OUT and tracer.is_traced(torch.func.debug_unwrap(matrix))


def note_factor(factor: Tensor, matrix: Tensor) -> None:
    if is_swept(matrix):
        setattr(factor, _NOTE, (matrix, _state(matrix), _state(factor)))


def factored_matrix(factor: Tensor) -> Tensor | None:
    """The matrix whose lower factor this is, if neither has been changed since."""
    if torch.compiler.is_compiling() or not hasattr(factor, _NOTE):
        return None
    matrix, *states = getattr(factor, _NOTE)
    is_current = is_swept(matrix) and is_swept(factor) and states == [_state(matrix), _state(factor)]
    return matrix if is_current and matrix.requires_grad == factor.requires_grad else None


def _state(tensor: Tensor) -> tuple[View, torch.Size, tuple[int, ...]]:
    """The tracer sees every write, where torch's version counter misses one through `.data`."""
    tracer = active_tracer()
    assert tracer
    return tracer.view(torch.func.debug_unwrap(tensor)), tensor.shape, tensor.stride()

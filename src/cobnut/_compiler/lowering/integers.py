"""A kernel holds integers in the model's dtype. Those too large for that are refused, and never rounded in silence."""

from collections.abc import Iterable
from typing import Any

import torch

from cobnut._compiler.ir.expr import largest_integer
from cobnut._compiler.ir.graph import Call, leaves, tensors_in
from cobnut._support.source_lines import error_here

_GROWING = {"add", "sub", "rsub", "mul", "pow", "sum", "cumsum", "prod", "cumprod", "dot", "mv", "mm", "bmm"}
_LONG = (torch.int32, torch.int64)


def may_outgrow(call: Call) -> bool:
    """Whether the model's own code makes an integer here that may be larger than its operands."""
    return call.is_users and call.name in _GROWING and call.results[0].dtype in _LONG


def is_integer_arithmetic(operands: Any, results: Any) -> bool:
    tensors = tensors_in([operands, results])
    return any(each.dtype in _LONG for each in tensors) and not any(each.is_floating_point() for each in tensors)


def check_integers(values: Iterable[Any]) -> None:
    """`values` are the tensors and numbers of one operation that a kernel is to repeat."""
    limit = largest_integer()
    for each in (torch.as_tensor(leaf) for leaf in leaves(list(values)) if isinstance(leaf, int | torch.Tensor)):
        if each.dtype in _LONG and (is_large := (each.long() >= limit) | (each.long() <= -limit)).any():
            raise error_here(
                f"In a loop or with a parameter, the model computes with the integer {each[is_large][0].item():,}, but "
                f"{torch.get_default_dtype()} holds integers exactly only below {limit:,}. Subtract an offset or take "
                "differences beforehand; or convert to floating point if rounding does no harm."
            )

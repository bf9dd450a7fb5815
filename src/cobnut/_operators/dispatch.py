"""Calls an operation by name, through only as much of torch's machinery as the call needs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cobnut._support.torch_internals import transforms_are_active


class Implementations(NamedTuple):
    """Three ways to call one operation, from the cheapest to the most general."""

    plain: Callable[..., Any]
    under_autograd: Callable[..., Any]
    under_transforms: Callable[..., Any]  # Those of `torch.func`.


OPERATIONS: dict[str, Implementations] = {}


def call(name: str, *args: Any) -> Any:
    plain, under_autograd, under_transforms = OPERATIONS[name]
    if transforms_are_active():
        return under_transforms(*args)
    needs_gradient = torch.is_grad_enabled() and any(isinstance(arg, Tensor) and arg.requires_grad for arg in args)
    return under_autograd(*args) if needs_gradient else plain(*args)

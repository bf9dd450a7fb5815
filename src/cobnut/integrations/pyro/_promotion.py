"""Lets a model's float32 tensors meet float64 parameters.

Pyro models are mostly written in float32, and hold tensors in closures and modules, where no conversion can reach them.
torch promotes those in arithmetic, but refuses them in a matrix product.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cobnut._compiler.ir.graph import map_leaves, tensors_in


class Promotion(TorchFunctionMode):
    """Gives an operation that mixes floating dtypes all of its tensors in the widest."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        dtypes = {each.dtype for each in tensors_in([args, kwargs])}
        floating = [dtype for dtype in dtypes if dtype.is_floating_point]
        if len(floating) < 2 or "out" in kwargs:
            return func(*args, **kwargs)
        # A write must reach the tensor itself, so there the others follow it.
        in_place = _is_in_place(getattr(func, "__name__", "")) and args and getattr(args[0], "dtype", None) in floating
        dtype = args[0].dtype if in_place else functools.reduce(torch.promote_types, floating)
        args, kwargs = map_leaves(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, (args, kwargs))
        return func(*args, **kwargs)


def _is_in_place(name: str) -> bool:
    return name.startswith(("__i", "__set")) if name.endswith("__") else name.endswith("_")

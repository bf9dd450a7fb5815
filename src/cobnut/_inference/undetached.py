"""Gives a search for the mode the gradient of the density itself, where the model has cut some of it off.

NUTS corrects for a wrong gradient, so `.detach()` and `torch.no_grad()` only slow it. An optimiser would stop wherever
what is left of the gradient is zero.
"""

import functools
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from cobnut._compiler.source_lines import is_in_own_formula
from cobnut._compiler.torch_internals import is_inside_custom_function
from cobnut._model.running import ModelFunction

_CUTS = (torch.detach, torch.Tensor.detach, torch.Tensor.data.__get__)  # type: ignore[attr-defined]


def undetached(model: ModelFunction) -> ModelFunction:
    if not callable(model):  # Tracing will say so.
        return model

    @functools.wraps(model)
    def whole(*args: Any, **kwargs: Any) -> Any:
        with _KeepsGradients():
            return model(*args, **kwargs)

    return whole


class _KeepsGradients(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        cuts = (func in _CUTS or name == "detach_") and args[0].requires_grad
        if (cuts or name == "_set_grad_enabled") and not (is_in_own_formula() or is_inside_custom_function()):
            return args[0].view_as(args[0]) if cuts else None
        return func(*args, **(kwargs or {}))

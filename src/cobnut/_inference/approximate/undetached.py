"""Gives a search for the mode the gradient of the density itself, where the model has cut some of it off.

NUTS corrects for a wrong gradient, so `.detach()` and `torch.no_grad()` only slow it. An optimiser would stop wherever
what is left of the gradient is zero.
"""

import functools
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from cobnut._compiler.ir.graph import tensors_in
from cobnut._model.running import ModelFunction
from cobnut._support.source_lines import error_here, is_in_own_formula
from cobnut._support.torch_internals import is_inside_custom_function

_CUTS = (torch.detach, torch.Tensor.detach, torch.Tensor.data.__get__)  # type: ignore[attr-defined]
_COPIES = {"tensor", "new_tensor"}
_MAY_CUT = {"detach_", "grad", *_COPIES}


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
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        is_live = any(each.requires_grad for each in tensors_in(args))
        may_cut = func in _CUTS or name in _MAY_CUT or torch.is_inference_mode_enabled()
        if not (name == "_set_grad_enabled" or (is_live and may_cut)) or is_in_own_formula():
            return func(*args, **kwargs)
        if torch.is_inference_mode_enabled():
            raise error_here("The search for the mode needs the gradient that torch.inference_mode cuts. Leave it out.")
        return func(*args, **kwargs) if is_inside_custom_function() else _uncut(func, name, args, kwargs)


def _uncut(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    if name == "_set_grad_enabled":
        return None
    if name == "grad":
        return func(*args, **kwargs | {"create_graph": True, "retain_graph": True})
    if name not in _COPIES:
        return args[0].view_as(args[0])
    copy = func(*args, **kwargs)
    is_of_a_tensor = len(args) == 1 + (name == "new_tensor") and isinstance(args[-1], torch.Tensor)
    return args[-1].to(copy.dtype, copy=True) if is_of_a_tensor else copy

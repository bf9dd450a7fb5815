"""A Pyro model as a model function, with the same arguments."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import pyro
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.reparam_messenger import ReparamHandler
from pyro.poutine.trace_messenger import TraceHandler
from torch import Tensor, nn

from cobnut._compiler.ir.graph import map_leaves
from cobnut._model.model import Model, run_of
from cobnut._support.source_lines import add_library
from cobnut.integrations.pyro._masked import pin_unused
from cobnut.integrations.pyro._promotion import Promotion
from cobnut.integrations.pyro._sites import Sites

add_library(pyro)


def from_pyro(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Callable[..., Any]:
    """A model function for `cn.sample`, from a Pyro model whose latent sites are continuous.

    `args` and `kwargs` are passed to `model`. Its other arguments are read from the data, by name.
    """
    if not callable(model) or isinstance(model, type | Messenger):
        raise TypeError(f"model is {model!r:.60}. Give a Pyro model: a function, or an instance of PyroModule.")
    written = _as_written(model)

    def function(m: Model, /, **data: Any) -> Any:
        positional, named = map_leaves(Tensor, _converted, (args, kwargs))
        # Pyro's check of a scale would branch on it. `Sites` has it checked as any other argument is.
        with pyro.settings.context(validate_poutine=False), Promotion(), Sites(m) as sites:
            result = model(*positional, **(data | named))
        for site in sites.masked:
            pin_unused(run_of(m), site)
        return result

    functools.update_wrapper(function, written, updated=())
    function.__signature__ = _signature(written, args, kwargs)  # type: ignore[attr-defined]
    return function


def _as_written(model: Any) -> Callable[..., Any]:
    """The function inside any handlers and module, whose own signatures name no arguments."""
    while True:
        if isinstance(model, nn.Module):
            model = model.forward
        elif isinstance(model, ReparamHandler | TraceHandler):
            model = model.fn
        elif isinstance(model, functools.partial) and type(model).__module__ == Messenger.__module__:
            inner: Any = model.func  # Any other handler makes a partial of a partial, which binds itself and the model.
            model = inner.args[1]
        else:
            return model


def _signature(written: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> inspect.Signature:
    """A `Model`, then the arguments that are left for the data to give."""
    signature = inspect.signature(written)
    try:
        given = signature.bind_partial(*args, **kwargs).arguments
    except TypeError as error:
        raise TypeError(f"from_pyro: {error}. Give arguments that fit the model's, {signature}.") from None
    left = [
        each if each.kind is each.VAR_KEYWORD else each.replace(kind=each.KEYWORD_ONLY)
        for each in signature.parameters.values()
        if each.kind is each.VAR_KEYWORD or not (each.name in given or each.kind is each.VAR_POSITIONAL)
    ]
    return inspect.Signature([inspect.Parameter("_cobnut_model", inspect.Parameter.POSITIONAL_ONLY), *left])


def _converted(tensor: Tensor) -> Tensor:
    """As data arrive: a copy on the CPU, in the model's dtype."""
    return tensor.detach().to("cpu", torch.get_default_dtype() if tensor.is_floating_point() else None, copy=True)

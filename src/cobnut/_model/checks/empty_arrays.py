"""Gives JSON's empty array the dtype and the further axes that it has lost, as the model's use of it shows them."""

import contextlib
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from cobnut._model.checks.index_checks import PLACE_OF_INDEX

_PRODUCTS = {"matmul", "mv", "mm", "linear"}


def completing_empty_arrays(arguments: dict[str, Any]) -> contextlib.AbstractContextManager[Any]:
    """A mode, if any of the model's arguments is empty."""
    return _EmptyArrays() if any(map(_is_empty, arguments.values())) else contextlib.nullcontext()


class _EmptyArrays(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, args, kwargs = getattr(func, "__name__", "").strip("_"), list(args), kwargs or {}
        if (place := PLACE_OF_INDEX.get(name, len(args))) < len(args):
            args[place] = _as_index(args[place])
        return _with_axes(name, func, args, kwargs) if any(map(_is_empty, args)) else func(*args, **kwargs)


def _is_empty(item: Any) -> bool:
    """Whether it is what JSON's `[]` becomes, whatever array that stood for."""
    return isinstance(item, Tensor) and item.shape == (0,) and item.is_floating_point()


def _as_index(selector: Any) -> Any:
    if type(selector) is tuple:
        return tuple(map(_as_index, selector))
    return selector.long() if _is_empty(selector) else selector


def _with_axes(name: str, func: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """An array that has no rows takes the further axes that the operation needs."""
    first, other = args[0], args[1] if args[1:] else None
    if name in _PRODUCTS and isinstance(other, Tensor) and _is_empty(first) != _is_empty(other):
        if _is_empty(first) and (inner := other.shape[-1 if name == "linear" or other.dim() == 1 else -2]):
            args[0] = first.reshape(0, inner)
        elif _is_empty(other) and (inner := first.shape[-1]):
            args[1] = other.reshape(inner, 0)
    elif name == "getitem" and _is_empty(first) and isinstance(other, tuple):
        axes = [each for each in other if each is not None and each is not Ellipsis][1:]
        args[0] = first.reshape(0, *(abs(each) + 1 if isinstance(each, int) else 1 for each in axes))
    try:
        return func(*args, **kwargs)
    except (RuntimeError, IndexError) as error:
        with contextlib.suppress(RuntimeError, IndexError):  # As in `X * b` and `X.sum(1)`.
            return func(*(each[:, None] if _is_empty(each) else each for each in args), **kwargs)
        error.add_note("  If an empty array stands for a matrix, give it its shape, as in X.reshape(0, K).")
        raise

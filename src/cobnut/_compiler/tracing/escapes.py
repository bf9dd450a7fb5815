"""Catches the ways of reading a tensor's value that do not pass through an ATen operation."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from cobnut._compiler.ir.graph import leaves, tensors_in
from cobnut._compiler.tracing.cumulative import CUMULATIVE
from cobnut._compiler.tracing.factors import note_factor
from cobnut._compiler.tracing.trace import Tracer
from cobnut._support.source_lines import error_here

READERS = {
    "tolist",
    "numpy",
    "__array__",
    "__dlpack__",
    "data_ptr",
    "apply_",
    "map_",
    "__deepcopy__",
    "__float__",
}
CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor"}
FACTORISERS = {"linalg_cholesky", "linalg_cholesky_ex"}
PRINTERS = {"__repr__", "__format__"}


def _dims_taken(items: tuple[Any, ...]) -> int:
    masks = (each.dim() - 1 for each in items if isinstance(each, torch.Tensor) and each.dtype == torch.bool)
    return sum(each is not None and not isinstance(each, bool) for each in items) + sum(masks)


def _spaced(name: str, start: Any, end: Any, steps: int, base: float = 10, **options: Any) -> torch.Tensor:
    """torch's `linspace` and `logspace` take tensors for their ends, but pass no gradient to them."""
    weights = torch.linspace(0, 1, steps)
    points = torch.lerp(torch.as_tensor(start).to(weights.dtype), torch.as_tensor(end).to(weights.dtype), weights)
    return (points if name == "linspace" else base**points).to(options.get("dtype") or weights.dtype)


class EscapeGuard(TorchFunctionMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in PRINTERS and self._tracer.is_traced(args[0]):
            return f"<a parameter-dependent tensor of shape {tuple(args[0].shape)}>"
        if name in READERS and self._tracer.is_traced(args[0]):
            raise self._tracer.escape_error(args[0])
        if name in CONSTRUCTORS:
            self._check_construction(kwargs.get("data", args[-1] if args else None), kwargs.get("dtype"))
        if name in CUMULATIVE and args and args[0].requires_grad and kwargs.keys() <= {"dim", "dtype"}:
            return CUMULATIVE[name](*args, **kwargs)
        if name in ("linspace", "logspace") and any(each.requires_grad for each in tensors_in([args, kwargs])):
            return _spaced(name, *args, **kwargs)
        if name == "__getitem__":
            args = self._without_traced_scalars(*args)
        if name == "__setitem__":
            args = (*self._for_writing(*args[:2]), args[2])
        result = func(*args, **kwargs)
        if name in FACTORISERS and len(args) == 1 and not kwargs.get("upper") and "out" not in kwargs:
            note_factor(tensors_in(result)[0], args[0])
        return result

    def _traced_scalar(self, tensor: torch.Tensor, index: Any) -> tuple[int, torch.Tensor, tuple[Any, ...]] | None:
        """Finds the first traced scalar in `index`, such as an item in `cn.scan`, which torch would read into Python.

        Returns the dimension that it indexes, the scalar as a vector of one element, and the rest of the index.
        """
        items = index if isinstance(index, tuple) else (index,)
        for place, item in enumerate(items):
            if self._tracer.is_traced(item) and not item.dim() and item.dtype != torch.bool:
                before, after = items[:place], items[place + 1 :]
                from_the_end = any(each is Ellipsis for each in before)
                dim = tensor.dim() - 1 - _dims_taken(after) if from_the_end else _dims_taken(before)
                return dim, item.unsqueeze(0), before + after
        return None

    def _without_traced_scalars(self, tensor: torch.Tensor, index: Any) -> tuple[torch.Tensor, Any]:
        while found := self._traced_scalar(tensor, index):
            dim, vector, index = found
            picks: tuple[Any, ...] = (*[slice(None)] * dim, vector)
            tensor = tensor[picks].squeeze(dim)
        return tensor, index

    def _for_writing(self, tensor: torch.Tensor, index: Any) -> tuple[torch.Tensor, Any]:
        """The dimensions of traced scalars move to the front, where an extra axis of one does no harm."""
        view, rest = tensor, index
        vectors: list[torch.Tensor] = []
        while found := self._traced_scalar(view[(0,) * len(vectors)] if vectors else view, rest):
            dim, vector, rest = found
            view = view.movedim(len(vectors) + dim, len(vectors))
            vectors.append(vector)
        if not vectors or any(isinstance(each, list | torch.Tensor) for each in rest):
            return tensor, index
        return view, (*vectors, *rest)

    def _check_construction(self, source: Any, dtype: torch.dtype | None) -> None:
        if isinstance(source, list | tuple) and any(map(self._tracer.is_traced, leaves(source))):
            raise self._tracer.escape_error(source)
        # torch.distributions gives a Python number the dtype of the first tensor beside it.
        if isinstance(source, float) and dtype and not dtype.is_floating_point and not source.is_integer():
            raise error_here(
                f"The number {source} would be cut to an integer, because the tensor beside it has dtype {dtype}. "
                "Use the class from cobnut.distributions, or convert that tensor to floating point."
            )

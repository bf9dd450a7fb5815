"""Copies a distribution out of a running model as a template, so that it can be rebuilt with each draw's tensors."""

import functools
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cobnut._compiler.ir.graph import View
from cobnut._compiler.tracing.trace import Tracer
from cobnut._support.source_lines import error_here
from cobnut._support.torch_internals import untraced

_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType, functools.partial)


class _Slot:
    def __init__(self, number: int) -> None:
        self.number = number


class Leaf(NamedTuple):
    """One tensor of a snapshot. Its broadcast axes have length 1."""

    source: View | Tensor  # A view of the graph, if it depends on parameters.
    dtype: torch.dtype


class Snapshot:
    """A template of any nest of objects and containers. `needs` names the parameters that its tensors depend on."""

    def __init__(self, tracer: Tracer, tree: Any) -> None:
        self.leaves: list[Leaf] = []
        self.shapes: list[torch.Size] = []
        self.needs: set[str] = set()

        def slot(item: Any) -> Any:
            if isinstance(item, types.FunctionType) and any(
                tracer.is_traced(cell.cell_contents) for cell in item.__closure__ or ()
            ):
                raise error_here(
                    "A distribution holds a function that has captured a parameter, so it cannot be made again for "
                    "each draw. Keep that tensor as an attribute of the distribution."
                )
            if not isinstance(item, Tensor):
                return item
            compact = item[tuple(slice(None if stride else 1) for stride in item.stride())]
            traced = tracer.is_traced(item)
            self.leaves.append(Leaf(tracer.view(compact) if traced else compact.detach().clone(), item.dtype))
            self.needs.update(origin.name for origin in tracer.origins(item) if traced and origin.kind == "parameter")
            self.shapes.append(item.shape)
            return _Slot(len(self.leaves) - 1)

        with untraced():
            self._template = _mapped(slot, tree, {})

    def rebuilt(self, tensors: Sequence[Tensor], device: torch.device) -> Any:
        """The tree, with a tensor for each leaf."""

        def filled(item: Any) -> Any:
            if isinstance(item, _Slot):
                return tensors[item.number].expand(self.shapes[item.number])
            return device if isinstance(item, torch.device) else item

        return _mapped(filled, self._template, {})


def tensors_of(tree: Any) -> list[Tensor]:
    """Copies of the tensors in any nest of objects and containers. Each has its original's origins."""
    found: list[Tensor] = []
    _mapped(lambda item: found.append(item.clone()) if isinstance(item, Tensor) else None, tree, {})
    return found


def _mapped(change: Callable[[Any], Any], item: Any, done: dict[int, Any]) -> Any:
    """A deep copy, with `change` applied to each leaf.

    It bypasses `__getstate__`, in which an inverse transform drops the transform that it inverts.
    """
    if id(item) in done:
        return done[id(item)]
    if isinstance(item, weakref.ReferenceType):  # A transform's cache of its inverse.
        return None
    if type(item) in (list, tuple):
        return type(item)(_mapped(change, each, done) for each in item)
    if isinstance(item, tuple) and hasattr(item, "_fields"):
        return type(item)(*(_mapped(change, each, done) for each in item))
    if isinstance(item, dict):
        return type(item)({key: _mapped(change, each, done) for key, each in item.items()})
    if isinstance(item, (Tensor, _Slot, *_CODE)) or not getattr(item, "__dict__", None):
        done[id(item)] = change(item)
        return done[id(item)]
    done[id(item)] = copy = object.__new__(type(item))
    vars(copy).update({name: _mapped(change, each, done) for name, each in vars(item).items()})
    return copy

"""Knows which tensors hold the values of an entry that may count from 1, by looking at the values of each result."""

import contextlib
import re
import weakref
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cobnut._compiler.ir.graph import leaves, tensors_in
from cobnut._compiler.tracing.trace import Tracer
from cobnut._model.checks.one_based.uses import numbers_in
from cobnut._model.origins import data_names
from cobnut._support.torch_internals import storage_of

# These give positions, counts or gaps, which may be among an entry's values by chance.
_MEASURES = re.compile(r"arg|searchsorted|bucketize|nonzero|count|hist|diff")
_SUBTRACTIONS = {"sub", "subtract", "isub"}
_OFFSETS = re.compile(r"[ri]?(add|mul)|multiply")
_REGROUPINGS = {"floordiv", "floor_divide", "mod", "remainder", "fmod"}  # Their groups depend on where counts start.
_SEARCHES = {"searchsorted", "bucketize"}  # Among the positions 0, 1, 2 and so on, each value finds itself.
_FROM_LISTS = {"tensor", "as_tensor", "asarray", "new_tensor"}  # torch reads their items where no trace sees it.


class Marked(NamedTuple):
    """One operand that holds an entry's values."""

    name: str
    values: np.ndarray
    distinct: dict[Any, np.ndarray]  # The sorted values of each view of its storage, as far as they are known.
    view: Any  # Its own key there.

    def sorted_values(self) -> np.ndarray:
        """They are kept, so that a loop over the rows does not sort the whole column for each."""
        if self.view not in self.distinct:
            self.distinct[self.view] = np.unique(self.values)
        return self.distinct[self.view]


class Marks:
    """A mark belongs to a storage, and so to all of its views."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._marks = weakref.WeakKeyDictionary[Any, tuple[str, dict[Any, np.ndarray]]]()

    def mark(self, tensor: Tensor, name: str) -> None:
        self._marks[storage_of(tensor)] = name, {}

    def find(self, tree: Any) -> str | None:
        """The entry whose values a tensor in `tree` holds."""
        return next((mark[0] for mark in map(self._mark_of, tensors_in(tree)) if mark), None)

    def _mark_of(self, tensor: Tensor) -> tuple[str, dict[Any, np.ndarray]] | None:
        whole = self._tracer.whole_series(torch.func.debug_unwrap(tensor))
        return None if tensor.dtype == torch.bool else self._marks.get(storage_of(whole))

    def among(self, operands: Any, copy: bool) -> list[Marked]:
        """The marked operands, before a call. Their values must be copied if the call may overwrite them."""
        found = []
        for tensor in tensors_in(operands):
            if mark := self._mark_of(tensor):
                values = numbers_in(tensor)
                view = values.__array_interface__["data"], values.shape, values.strides
                found.append(Marked(mark[0], values.copy() if copy else values, mark[1], view))
        return found

    def follow(self, function: str, operands: Any, sources: list[Marked], result: Any) -> None:
        """Marks the result of a call if its values are those of the marked `sources`, and else clears its mark."""
        # Any further results, as of `sort` and `unique`, are positions or counts.
        if not (results := tensors_in(result)) or (tensor := results[0]).dtype == torch.bool:
            return
        if name := self._entry_in(tensor, function, operands, sources):
            self.mark(tensor, name)
        else:
            self._marks.pop(storage_of(tensor), None)

    def _entry_in(self, result: Tensor, function: str, operands: Any, sources: list[Marked]) -> str | None:
        """The entry from whose 1 the result of this call still counts."""
        if function in _SEARCHES and any(np.array_equal(numbers_in(result), each.values) for each in sources):
            return sources[0].name
        if function in _REGROUPINGS and not result.is_floating_point() and len(sources) == 1:
            return sources[0].name
        others = [each for each in leaves(operands) if not (isinstance(each, Tensor) and self._mark_of(each))]
        is_measure = _MEASURES.search(function) or (function in _SUBTRACTIONS and len(sources) > 1)
        if is_measure or any(map(self._tracer.is_traced, others)):
            return None
        names = self._origins(result)  # `ones_like(g)` has none.
        sources = [each for each in sources if each.name in names or function in _FROM_LISTS]
        if not sources or not (values := numbers_in(result)).size:
            return None
        if name := _holder(values, sources) or _bounded(values, sources, others):
            return name
        if not (_OFFSETS.fullmatch(function) and _has_only_grown(values, others)):
            return None
        # A running total of the entry's own values treats them as sizes.
        uses = sum(sources[0].name in self._origins(each) for each in tensors_in(operands))
        return sources[0].name if uses == 1 else None

    def _origins(self, tensor: Tensor) -> list[str]:
        return data_names(self._tracer, torch.func.debug_unwrap(tensor))

    def follow_assignment(self, target: Tensor, value: Any) -> None:
        """For `target[...] = value`. Only `value` is looked at, since a loop may assign one row at a time."""
        old, new, values = self.find(target), self.find(value), numbers_in(value)
        is_constant = not isinstance(value, Tensor) and (values >= 1).all()
        if old and (new or is_constant):
            self.mark(target, old)
        elif new and values.size == target.numel():
            self.mark(target, new)
        else:
            self._marks.pop(storage_of(target), None)


def _holder(values: np.ndarray, sources: list[Marked]) -> str | None:
    """The first source's entry, if the sources have all the values between them."""
    if np.array_equal(values, sources[0].values):  # A cast or a copy needs no sorting.
        return sources[0].name
    own = [each.sorted_values() for each in sources]
    ordered = np.unique(np.concatenate(own)) if own[1:] else own[0]
    parts = (values.flat[:8], values)  # The first few rule out nearly all arithmetic.
    are_held = all((ordered.searchsorted(part, "right") > ordered.searchsorted(part, "left")).all() for part in parts)
    return sources[0].name if are_held else None


def _has_only_grown(values: np.ndarray, others: list[Any]) -> bool:
    """As in the flat index `row * K + g`, which still counts from 1."""
    return values.dtype.kind == "i" and values.min() >= 1 and all((numbers_in(each) >= 0).all() for each in others)


def _bounded(values: np.ndarray, sources: list[Marked], others: list[Any]) -> str | None:
    """The entry, if some of its values have stayed in place and constants replaced the rest, as in `where` or `clamp`.

    In `g - 1` none stays, though the 1 and the values of `g` may well make up the result.
    """
    if values.shape != sources[0].values.shape or not (stays := values == sources[0].values).any():
        return None
    for other in others:
        with contextlib.suppress(ValueError):  # It has another shape.
            stays = stays | (values == np.broadcast_to(numbers_in(other), values.shape))
    return sources[0].name if stays.all() and ((values >= 1) & (values == values.round())).all() else None

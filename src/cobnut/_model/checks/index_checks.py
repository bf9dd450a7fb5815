"""Watches a running model's use of indices, so that no kernel is built on a bad one."""

from collections.abc import Callable, Collection
from typing import Any

import torch

from cobnut._compiler.tracing.trace import Tracer
from cobnut._data.data_values import brief
from cobnut._model.checks.label_codes import LabelCodes
from cobnut._model.origins import Origin, data_names, first_place, from_data, where_in
from cobnut._support.source_lines import error_here

_ANY_EXTENT = 2**62
_TAKES_SELECTORS = {"index", "index_put", "_index_put_impl"}
_TAKES_DIM_AND_INDEX = {
    "index_select", "gather", "scatter", "scatter_add", "scatter_reduce", "index_add", "index_copy", "index_fill",
}  # fmt: skip

PLACE_OF_INDEX = {
    "getitem": 1, "setitem": 1, "take": 1, "take_along_dim": 1, "index_put": 1, "embedding": 0, "one_hot": 0,
    "index_select": 2, "gather": 2, "scatter": 2, "scatter_add": 2, "scatter_reduce": 2, "index_add": 2,
    "index_copy": 2, "index_fill": 2, "index_reduce": 2, "select": 2, "put": 1, "embedding_bag": 0, "bincount": 0,
    "cross_entropy": 1, "nll_loss": 1, "multi_margin_loss": 1,
}  # fmt: skip
"""Which argument of a torch function is its index or class. Names lack their outer underscores."""


def subtracted_twice(name: str) -> str:
    return (
        f"The 1 is subtracted twice: by one_based=[{name!r}], and by the model. Take it out of the model, or name "
        f"{name!r} in zero_based instead, which leaves its values as they are."
    )


def _name_the_same_things(one: list[Any], other: list[Any]) -> bool:
    """Whether two lists of labels seem to be of one factor. Unrelated factors may share a few numeric labels."""
    common = set(one) & set(other)
    return bool(common) and (
        any(isinstance(each, str) for each in common) or common == set(other) or one[0] == other[0]
    )


class IndexChecks:
    def __init__(
        self,
        tracer: Tracer,
        codes: LabelCodes,
        axis_labels: Callable[[torch.Tensor], dict[str, list[Any]]],
        indexed: set[tuple[Origin, int]],
        one_based: Collection[str],
    ) -> None:
        self._one_based = one_based
        self._tracer, self._codes, self._axis_labels, self._indexed = tracer, codes, axis_labels, indexed

    def __call__(self, name: str, args: tuple[Any, ...], run: Callable[[], Any]) -> Any:
        if name in _TAKES_SELECTORS:
            self._check_selectors(args[0], args[1])
        elif name in _TAKES_DIM_AND_INDEX and args[0].dim():
            self.check_index(args[2], args[0].shape[args[1]])
            self._check_labels(args[0], args[2], args[0].shape[args[1]])
            if name == "index_select":  # A gather is how a distribution picks each row's class.
                self._note_indexed(args[0], args[2], args[0].shape[args[1]])
        elif name in ("embedding", "take"):
            self.check_index(args[1], len(args[0]) if name == "embedding" else args[0].numel())
            self._check_labels(args[0], args[1], len(args[0]))
        elif name == "_local_scalar_dense" and self._codes.find(args):
            self.check_index(args[0].long())
        return self._codes.inspect(name, args, run)

    def _check_selectors(self, target: torch.Tensor, selectors: list[torch.Tensor | None]) -> None:
        dim = 0
        for selector in selectors:
            is_mask = selector is not None and selector.dtype in (torch.bool, torch.uint8)
            if selector is not None and not is_mask and dim < target.dim():
                self.check_index(selector, target.shape[dim])
                self._check_labels(target, selector, target.shape[dim])
                self._note_indexed(target, selector, target.shape[dim])
            dim += selector.dim() if selector is not None and is_mask else 1

    def _note_indexed(self, target: torch.Tensor, index: torch.Tensor, extent: int) -> None:
        if data_names(self._tracer, self._tracer.whole_series(index)):
            self._indexed |= {(origin, extent) for origin in self._tracer.origins(target)}

    def _check_labels(self, target: torch.Tensor, index: torch.Tensor, extent: int) -> None:
        """Each factor is coded by itself, so `strength[away]` is wrong if only the home teams include the first."""
        if not (factor := self._codes.find(self._tracer.whole_series(index))):
            return
        self._codes.indexed.add((factor.name, extent))
        axes = {dim: labels for dim, labels in self._axis_labels(target).items() if len(labels) == extent}
        if any(labels[: len(factor.labels)] == factor.labels for labels in axes.values()):
            return
        for dim in (dim for dim, labels in axes.items() if _name_the_same_things(labels, factor.labels)):
            raise error_here(
                f"The model indexes the dimension {dim!r}, whose labels are {brief(axes[dim], 5)}, by {factor}. Their "
                f"codes differ. Give both one list: cn.Data(..., coords={{{dim!r}: both, {factor.name!r}: both}})."
            )

    def check_index(self, index: torch.Tensor, extent: int = _ANY_EXTENT) -> None:
        index = self._tracer.whole_series(index)
        if self._tracer.is_traced(index):
            return
        subject = f"An index{from_data(self._tracer, index)}"
        if index.is_floating_point():
            blanks = f", and is blank{where_in(index.isnan())}" if index.isnan().any() else ""
            raise error_here(
                f"{subject} holds floating-point numbers{blanks}. Give whole numbers, or name it in factors=."
            )
        # Counting from the end is Python's habit; in data, a negative index is a mistake or a missing value.
        bad = (index >= extent) | (index < (0 if data_names(self._tracer, index) else -extent))
        if not bad.any():
            return
        value = int(index[first_place(bad)])
        if value < 0 and self._codes.find(index):
            raise error_here(
                f"{subject} has a blank label{where_in(bad)}. Fill it in or delete the row, even if it is masked."
            )
        remedy = "Correct the data or the shape."
        if value == extent:
            remedy = "If it counts from 1, pass cn.Data(..., one_based=[...])."
        elif value == -1 and (shifted := [name for name in data_names(self._tracer, index) if name in self._one_based]):
            remedy = subtracted_twice(shifted[0])
        elif -extent <= value < 0:
            remedy = "To count from the end, write index % n. Otherwise correct the data, or subtract no 1 from them."
        rule = "not be negative" if extent == _ANY_EXTENT else f"lie from 0 to {extent - 1}"
        raise error_here(f"{subject} is {value}{where_in(bad)}, out of range: it must {rule}. {remedy}")

"""Watches a running model's use of indices and label codes, so that no kernel is built on a bad one."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from cobnut.compiler.graph import leaves
from cobnut.compiler.source_lines import error_here
from cobnut.compiler.trace import Tracer
from cobnut.model.origins import data_names, first_place, from_data, where_in

_KEEPS_CODES = {
    "index",
    "index_select",
    "gather",
    "masked_select",
    "clone",
    "_to_copy",
    "flip",
    "repeat",
    "cat",
    "stack",
}
_ARITHMETIC = {
    "add", "sub", "rsub", "mul", "div", "floor_divide", "remainder", "neg", "pow", "reciprocal", "sqrt", "exp", "log",
    "log1p", "xlogy", "lgamma", "sigmoid", "tanh", "sin", "cos", "mm", "mv", "bmm", "dot", "addmm", "addmv", "sum",
    "mean", "var", "std", "cumsum", "prod", "binary_cross_entropy_with_logits",
}  # fmt: skip
_TAKES_SELECTORS = {"index", "index_put", "_index_put_impl"}
_TAKES_DIM_AND_INDEX = {
    "index_select",
    "gather",
    "scatter",
    "scatter_add",
    "scatter_reduce",
    "index_add",
    "index_copy",
    "index_fill",
}


class IndexChecks:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._codes: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()

    def mark_codes(self, tensor: torch.Tensor, name: str) -> None:
        self._codes[tensor.untyped_storage()] = name

    def codes_in(self, tree: Any) -> str | None:
        """The name of the labelled data, if a tensor in `tree` holds their codes."""
        storages = [leaf.untyped_storage() for leaf in leaves(tree) if isinstance(leaf, torch.Tensor)]
        return next((self._codes[storage] for storage in storages if storage in self._codes), None)

    def as_numbers(self, tensor: torch.Tensor) -> torch.Tensor:
        """Codes as an outcome: floating point, free to be computed with, and NaN where the label is blank."""
        return (
            torch.where(tensor < 0, torch.nan, tensor.to(torch.get_default_dtype()))
            if self.codes_in(tensor)
            else tensor
        )

    def __call__(self, name: str, args: tuple[Any, ...], run: Callable[[], Any]) -> Any:
        if name in _ARITHMETIC and (codes := self.codes_in(args)):
            raise error_here(
                f"The model does arithmetic ({name}) on {codes!r}, which holds codes for labels rather than amounts. "
                "Use it as an index, as in effect[codes], or compare it, as in codes == 1. If the column is meant to "
                "hold numbers, take it out of factors= or correct its text."
            )
        if name in _TAKES_SELECTORS:
            self._check_selectors(args[0], args[1])
        elif name in _TAKES_DIM_AND_INDEX and args[0].dim():
            self._check_index(args[2], args[0].shape[args[1]])
        elif name in ("embedding", "take"):
            self._check_index(args[1], len(args[0]) if name == "embedding" else args[0].numel())
        elif name == "_local_scalar_dense" and self.codes_in(args):
            self._check_index(args[0].long(), 2**62)
        result = run()
        if name in _KEEPS_CODES and (codes := self.codes_in(args[0])):
            self.mark_codes(result, codes)
        return result

    def _check_selectors(self, target: torch.Tensor, selectors: list[torch.Tensor | None]) -> None:
        dim = 0
        for selector in selectors:
            is_mask = selector is not None and selector.dtype in (torch.bool, torch.uint8)
            if selector is not None and not is_mask and dim < target.dim():
                self._check_index(selector, target.shape[dim])
            dim += selector.dim() if selector is not None and is_mask else 1

    def _check_index(self, index: torch.Tensor, extent: int) -> None:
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
        if value < 0 and self.codes_in(index):
            raise error_here(f"{subject} has a blank label{where_in(bad)}. Fill it in, or leave that row out.")
        remedy = (
            "If it counts from 1, pass cn.Data(..., one_based=[...])."
            if value == extent
            else "Correct the data or the shape."
        )
        raise error_here(
            f"{subject} is {value}{where_in(bad)}, out of range: it must lie from 0 to {extent - 1}. {remedy}"
        )

"""Refuses arithmetic on a factor's integer codes, and lets a model compare a factor with a label."""

import contextlib
import datetime
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from cobnut._compiler.ir.graph import tensors_in
from cobnut._data.label_matching import find_labels
from cobnut._support.source_lines import error_here
from cobnut._support.torch_internals import storage_of

_KEEPS_CODES = {
    "index", "index_select", "gather", "masked_select", "clone", "_to_copy", "flip", "repeat", "cat", "stack",
}  # fmt: skip
_ARITHMETIC = {
    "add", "sub", "rsub", "mul", "div", "floor_divide", "remainder", "neg", "pow", "reciprocal", "sqrt", "exp", "log",
    "log1p", "xlogy", "lgamma", "sigmoid", "tanh", "sin", "cos", "mm", "mv", "bmm", "dot", "addmm", "addmv", "sum",
    "mean", "var", "std", "cumsum", "prod", "binary_cross_entropy_with_logits",
}  # fmt: skip
_ORDERINGS = {"lt", "le", "gt", "ge"}

_NO_NUMBERS = (str, list, tuple, datetime.date, np.datetime64)  # torch finds no tensor equal to these.

IF_NUMBERS = "If the column is meant to hold numbers, take it out of factors= or correct its text."


class Labelled(NamedTuple):
    name: str
    labels: list[Any]
    alphabetical: bool

    def __str__(self) -> str:
        shown = ", ".join(map(repr, self.labels[:5])) + (", ..." if self.labels[5:] else "")
        return f"{self.name!r}, which holds the labels {shown}"


class LabelCodes:
    """Knows which tensors hold codes."""

    def __init__(self) -> None:
        self._codes: weakref.WeakKeyDictionary[Any, Labelled] = weakref.WeakKeyDictionary()
        self.compared: set[str] = set()  # The entries that have been compared with a label.
        self.compared_codes: dict[str, set[int]] = {}  # By entry, the codes that it has been compared with.
        self.indexed: set[tuple[str, int]] = set()  # Each entry that is an index, with the length of its axis.

    def mark(self, tensor: torch.Tensor, labelled: Labelled) -> None:
        self._codes[storage_of(tensor)] = labelled

    def find(self, tree: Any) -> Labelled | None:
        """The labelled data, if a tensor in `tree` holds their codes."""
        storages = [storage_of(leaf) for leaf in tensors_in(tree)]
        return next((self._codes[storage] for storage in storages if storage in self._codes), None)

    def refuse_arithmetic(self, name: str, operands: Any) -> None:
        if labelled := self.find(operands):
            raise error_here(
                f"The model does arithmetic ({name}) on {labelled}. Use it as an index, as in effect[{labelled.name}], "
                f"or compare it with a label. {IF_NUMBERS}"
            )

    def inspect(self, name: str, args: tuple[Any, ...], run: Callable[[], Any]) -> Any:
        if name in _ARITHMETIC:
            self.refuse_arithmetic(name, args)
        if name in ("eq", "ne", *_ORDERINGS) and isinstance(args[1], int) and (labelled := self.find(args[0])):
            self._note_comparison(name, labelled, args[1])
        result = run()
        if name in _KEEPS_CODES and (labelled := self.find(args[0])):
            self.mark(result, labelled)
        return result

    def _note_comparison(self, name: str, labelled: Labelled, code: int) -> None:
        finds_blanks = code < 0 or (code == 0 and name in ("lt", "ge"))
        if not finds_blanks:
            self.compared_codes.setdefault(labelled.name, set()).add(code)

    @contextlib.contextmanager
    def comparing_with_labels(self) -> Iterator[None]:
        """Gives `sex != "f"` its meaning. torch answers a plain True before any of its hooks run, which would silently
        drop a mask, so the two operators are replaced while the model runs."""

        def replacement(original: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
            @functools.wraps(original)  # Modes know a function by its name.
            def compare(x: Any, y: Any) -> Any:
                return original(x, self._code(x, y) if isinstance(y, _NO_NUMBERS) else y)

            return compare

        originals = {name: getattr(torch.Tensor, name) for name in ("__eq__", "__ne__")}
        try:
            for name, original in originals.items():
                setattr(torch.Tensor, name, replacement(original))
            yield
        finally:
            for name, original in originals.items():
                setattr(torch.Tensor, name, original)

    def _code(self, tensor: torch.Tensor, label: Any) -> int:
        labelled = self.find(torch.func.debug_unwrap(tensor))
        may_be_label = not isinstance(label, list | tuple)
        if labelled and may_be_label and (code := find_labels([label], labelled.labels)[0]) is not None:
            self.compared.add(labelled.name)
            return code
        raise error_here(
            f"The model compares {labelled or 'a tensor of numbers'} with {label!r:.60}, which it cannot equal. "
            "Compare labels with one of their labels, and numbers with a number or a tensor."
        )

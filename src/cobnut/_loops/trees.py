"""Tensors in nested tuples."""

import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from cobnut._support.source_lines import error_here


def _like(tree: Any, items: Iterator[Any]) -> Any:
    return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)


def as_tensors(subject: str, tree: Any) -> Any:
    if isinstance(tree, tuple | list):
        return _like(tree, (as_tensors(subject, item) for item in tree))
    if tree is None or isinstance(tree, Tensor):
        return tree
    if isinstance(tree, numbers.Real):
        return torch.as_tensor(tree)
    raise error_here(f"cn.scan: {subject} holds a {type(tree).__name__}. Give tensors or numbers, or a tuple of them.")


def flatten(tree: Any) -> list[Tensor]:
    if isinstance(tree, tuple | list):
        return [leaf for item in tree for leaf in flatten(item)]
    return [] if tree is None else [tree]


def unflatten(tree: Any, tensors: Sequence[Tensor]) -> Any:
    """`tree`, with `tensors` in the places of its own."""
    rest = iter(tensors)

    def rebuild(part: Any) -> Any:
        if isinstance(part, tuple | list):
            return _like(part, map(rebuild, part))
        return None if part is None else next(rest)

    return rebuild(tree)


def describe(tree: Any) -> str:
    """Equal for two trees that have the same structure and shapes."""
    if isinstance(tree, tuple | list):
        return f"a tuple of [{', '.join(map(describe, tree))}]"
    return "None" if tree is None else f"shape {tuple(tree.shape)}"

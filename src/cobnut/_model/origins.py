"""What a tensor in a running model was computed from, for error messages."""

from typing import NamedTuple

import torch

from cobnut._compiler.tracing.trace import Tracer


class Origin(NamedTuple):
    kind: str  # "data", "parameter", "constant" or "padding".
    name: str

    def __str__(self) -> str:
        return f"{self.kind} {self.name!r}"


def data_names(tracer: Tracer, tensor: torch.Tensor) -> list[str]:
    return sorted(origin.name for origin in tracer.origins(tensor) if origin.kind == "data")


def from_data(tracer: Tracer, tensor: torch.Tensor) -> str:
    """Words to follow a noun: " (from data 'x')", or nothing."""
    names = data_names(tracer, tensor)
    return f" (from data {', '.join(map(repr, names))})" if names else ""


def first_place(bad: torch.Tensor) -> tuple[int, ...]:
    return tuple(bad.nonzero()[0].tolist())


def where_in(bad: torch.Tensor) -> str:
    """Words that locate the first true element of `bad`, and count the others: " at row 3 (counting from 0)"."""
    if not bad.dim():
        return ""
    place, others = first_place(bad), int(bad.sum()) - 1
    words = f" at row {place[0]}" if len(place) == 1 else f" at index {list(place)}"
    return f"{words} (counting from 0{f'; also in {others} more' if others else ''})"

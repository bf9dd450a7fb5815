"""Tells whether two processes have the same model and data."""

import functools
import hashlib
from collections import defaultdict
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cobnut.compiler.graph import Constant, Graph, View, leaves
from cobnut.model.data import dimension_labels
from cobnut.model.running import BoundModel
from cobnut.model.traced import TracedModel


def digest(*parts: Any) -> str:
    found = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            found.update(f"{part.dtype}{tuple(part.shape)}".encode())
            found.update(part.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        else:
            found.update(ascii(part).encode())
    return found.hexdigest()


def data_identity(bound: BoundModel) -> dict[str, str]:
    return {
        name: digest(entry.value, dimension_labels(bound.data, name) if entry.is_codes else None)
        for name, entry in bound.entries.items()
    }


def model_identity(traced: TracedModel) -> dict[str, Any]:
    """The graph is exact, but another release may trace another. Then the values at one point must serve."""
    sums: dict[str, list[float]] = defaultdict(list)
    for subject, value in [*((term.subject, term.value) for term in traced.terms), *traced.recorded.items()]:
        finite = value.double().nan_to_num(0, 0, 0)
        sums[subject] += [finite.sum().item(), finite.abs().sum().item()]
    return {
        "shapes": digest(traced.shapes, traced.dims, traced.coords),
        "sums": sums,
        "graph": _graph_digest(traced.graph),
        "installation": _installation(),
    }


def is_same_model(one: dict[str, Any], other: dict[str, Any], dtype: torch.dtype) -> bool:
    if one["shapes"] != other["shapes"] or one["sums"].keys() != other["sums"].keys():
        return False
    if one["installation"] == other["installation"] and one["graph"] != other["graph"]:
        return False
    ours, theirs = (
        [torch.tensor(each["sums"][subject], dtype=torch.float64) for subject in one["sums"]] for each in (one, other)
    )
    tolerance = 1000 * torch.finfo(dtype).eps
    return all(
        a.shape == b.shape and a.allclose(b, 0, tolerance * (1 + a.max().item()))
        for a, b in zip(ours, theirs, strict=True)
    )


def is_same_call(calls: list[dict[str, Any]], dtype: torch.dtype) -> bool:
    first, *others = calls
    return all(
        each | {"model": None} == first | {"model": None} and is_same_model(each["model"], first["model"], dtype)
        for each in others
    )


def _graph_digest(graph: Graph) -> str:
    """Leaves out the last digits of numbers, which another processor may round otherwise."""
    numbers = {
        value: number
        for number, value in enumerate([*graph.inputs, *(each for call in graph.calls for each in call.results)])
    }

    def spelled(item: Any) -> Any:
        if isinstance(item, View) and isinstance(item.base, Constant):
            return digest(item.shape, item.strides, None if item.base.from_data else item.base.tensor.float())
        if isinstance(item, View):
            return numbers.get(item.base), item.shape, item.strides, item.offset  # type: ignore[arg-type]
        return f"{item:.12g}" if isinstance(item, float) else item

    return digest(*([call.name, *map(spelled, leaves([call.args, call.kwargs]))] for call in graph.calls))


@functools.cache
def _installation() -> str:
    sources = sorted(path for path in Path(str(files("cobnut"))).rglob("*") if path.suffix in (".py", ".h"))
    return digest(str(torch.__version__), *(hashlib.sha256(path.read_bytes()).hexdigest() for path in sources))

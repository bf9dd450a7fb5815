"""Fingerprints of a model and its data, which tell whether a store or another process has the same ones."""

import functools
import hashlib
from collections import defaultdict
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cobnut._compiler.ir.graph import Constant, Graph, View, leaves, views_of
from cobnut._data.data import as_given, dimension_labels
from cobnut._density.traced import TracedModel
from cobnut._model.running import BoundModel
from cobnut._model.terms import term_key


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
    def labels(name: str) -> list[Any]:
        return as_given(bound.data, name, dimension_labels(bound.data, name) or [])

    return {
        name: digest(entry.value, labels(name) if entry.is_codes else None) for name, entry in bound.entries.items()
    }


def model_identity(traced: TracedModel) -> dict[str, Any]:
    """The graph's digest is exact, but another release may trace another graph. Then the sums are compared."""
    sums: dict[str, list[list[float]]] = defaultdict(list)
    solved = set()
    for key, value, view in _values_at_probe(traced):
        sums[key].append(rough_sums(value))
        if traced.follows_a_solver(view):
            solved.add(key)
    constants = dict.fromkeys(view.base for call in traced.graph.calls for view in views_of(call))
    coords = {dim: as_given(traced.bound.data, dim, labels) for dim, labels in traced.coords.items()}
    return {
        "shapes": digest(traced.shapes, traced.dims, coords),
        "sums": sums,
        "solved": sorted(solved),
        "graph": _graph_digest(traced.graph),
        "constants": [rough_sums(each.tensor) for each in constants if isinstance(each, Constant) and each.from_data],
        "installation": _installation(),
    }


def variable_key(name: str) -> str:
    """A parameter or a recorded quantity as stores name it, beside the terms."""
    return ":".join(("variable", name))


def _values_at_probe(traced: TracedModel) -> Iterator[tuple[str, Tensor, View]]:
    for term in traced.terms:
        yield term_key(term.kind, term.site), term.value, term.view
    for name, value in traced.recorded.items():
        yield variable_key(name), value, traced.views[name]


def rough_sums(values: Tensor) -> list[float]:
    """A weighted sum, which changes if the values are reordered, and the sum of their magnitudes.

    Another processor may round the first differently. The second gives the scale of that error.
    """
    finite = (torch.view_as_real(values) if values.is_complex() else values).flatten().double().nan_to_num(0, 0, 0)
    weights = 1 + torch.arange(len(finite), dtype=torch.float64, device="cpu") * 0.618034 % 1
    return [(finite @ weights).item(), finite.abs().sum().item()]


def is_same_model(one: dict[str, Any], other: dict[str, Any], dtype: torch.dtype) -> bool:
    def are_close(ours: list[list[float]], theirs: list[list[float]]) -> bool:
        tolerance = 1000 * torch.finfo(dtype).eps
        pairs = zip(ours, theirs, strict=False)
        return len(ours) == len(theirs) and all(a == b or abs(a[0] - b[0]) <= tolerance * (1 + a[1]) for a, b in pairs)

    if one["shapes"] != other["shapes"] or one["sums"].keys() != other["sums"].keys():
        return False
    is_exact = one["graph"] == other["graph"] and are_close(one["constants"], other["constants"])
    if one["installation"] == other["installation"] and not is_exact:
        return False
    # A trace holds only an ODE solver's first step, which another release may take differently.
    comparable = one["sums"].keys() - {*one.get("solved", ()), *other.get("solved", ())}
    return all(are_close(one["sums"][key], other["sums"][key]) for key in comparable)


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

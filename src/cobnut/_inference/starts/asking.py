"""Lets the host have the chains evaluate points, for many fits in the same launches."""

from collections.abc import Generator
from typing import TypeAlias, TypeVar

import numpy as np

from cobnut._inference.engines.chains import Chains
from cobnut._inference.starts.protocol import POINTS, searching_chains, send_back

_Result = TypeVar("_Result")
Answers: TypeAlias = tuple[np.ndarray, np.ndarray]
"""Log densities, and gradients."""
Rounds: TypeAlias = Generator[None, None, _Result]
"""Yields whenever it has given the chains work, and is resumed when all are back at iteration 0."""
Asking: TypeAlias = Generator[np.ndarray, Answers, _Result]
"""Yields the points of one fit, and is sent the answers."""


def evaluate(chains: Chains, ids: np.ndarray, points: np.ndarray) -> Rounds[Answers]:
    """`points` has the axes of `ids`, and then (point, coordinate). Of up to POINTS, a chain takes the first last."""
    values, gradients, used = np.empty(points.shape[:-1]), np.empty(points.shape), int(ids.max()) + 1
    for first in range(0, points.shape[-2], POINTS):
        count = min(POINTS, points.shape[-2] - first)
        rows, part = np.zeros((used, count, chains.stride)), slice(first, first + count)
        rows[ids] = points[..., part, :]
        chains.write_rows("subtrees", rows, used)
        send_back(chains, ids, "EVALUATING", points_left=count)
        yield
        rows = chains.read_rows("subtrees", POINTS + 1, used)
        values[..., part], gradients[..., part, :] = rows[ids, POINTS, :count], rows[ids, :count]
    return values, gradients


def answer(chains: Chains, rivals: int, asking: dict[int, Asking[_Result]]) -> Rounds[dict[int, _Result]]:
    """Runs a generator for each of some fits, whose own chains share its points. Each fit has `rivals` chains."""
    results: dict[int, _Result] = {}
    answers: dict[int, Answers | None] = dict.fromkeys(asking)
    while True:
        asked: dict[int, np.ndarray] = {}
        for fit, each in answers.items():
            try:
                asked[fit] = next(asking[fit]) if each is None else asking[fit].send(each)
            except StopIteration as stop:
                results[fit] = stop.value
        if not asked:
            return dict(sorted(results.items()))
        ids = searching_chains(rivals, np.array(list(asked)))
        size = -(-max(map(len, asked.values())) // ids.shape[1]) * ids.shape[1]
        points = np.stack([each[np.arange(size) % len(each)] for each in asked.values()])
        values, gradients = yield from evaluate(chains, ids, points.reshape(*ids.shape, -1, chains.stride))
        found = zip(asked.items(), values.reshape(len(ids), -1), gradients.reshape(points.shape), strict=True)
        answers = {fit: (heights[: len(own)], slopes[: len(own)]) for (fit, own), heights, slopes in found}

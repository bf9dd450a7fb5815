"""Lets the host have the chains evaluate points, for many fits in the same launches."""

from collections.abc import Generator
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np

from cobnut._inference.engines.chains import Chains

POINTS = 8  # That a chain takes in one launch. They lie in the first rows of the subtrees' vectors.


class Hierarchies(NamedTuple):
    """Asks for each coordinate's location and scale at these points. The scale is zero outside a hierarchy."""

    points: np.ndarray


_Result = TypeVar("_Result")
Asking: TypeAlias = Generator[np.ndarray | Hierarchies, tuple[np.ndarray, np.ndarray], _Result]
"""Yields points, and is sent their log densities and gradients; or yields `Hierarchies`."""


class Questions(Generic[_Result]):
    """Runs a generator for each of some fits, whose own chains evaluate its points."""

    def __init__(self, asking: dict[int, Asking[_Result]], chains: int) -> None:
        self._asking, self._chains = asking, chains
        self._open: dict[int, np.ndarray | Hierarchies] = {}
        self._answers: dict[int, list[tuple[np.ndarray, np.ndarray]]] = {fit: [] for fit in asking}
        self.finished: dict[int, _Result] = {}
        for fit in asking:
            self._go_on(fit, None)

    def _go_on(self, fit: int, answers: Any) -> None:
        try:
            self._open[fit] = self._asking[fit].send(answers)
        except StopIteration as stop:
            self.finished[fit] = stop.value
            self._open.pop(fit, None)

    def _next_points(self, fit: int) -> np.ndarray:
        question, done = self._open[fit], sum(len(first) for first, _ in self._answers[fit])
        if isinstance(question, Hierarchies):  # A chain holds those of its last point only.
            return question.points[done : done + self._chains]
        return question[done : done + POINTS * self._chains]

    def _slots(self, fit: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The chain and the row of each of so many points."""
        rows, chains = np.divmod(np.arange(count), self._chains)
        return fit * self._chains + chains, rows

    def ask(self, chains: Chains) -> bool:
        """Gives the chains their next points. Returns whether there were any."""
        if not self._open:
            return False
        states, rows = chains.states, np.zeros((len(chains.states), POINTS, chains.stride))
        for fit in self._open:
            points = self._next_points(fit)
            slots = self._slots(fit, len(points))
            rows[slots] = points
            np.add.at(states["points_left"], slots[0], 1)
        states["iteration"] = -np.sign(states["points_left"])
        chains.write_rows("subtrees", rows)
        return True

    def take_answers(self, chains: Chains) -> None:
        rows = chains.read_rows("subtrees", POINTS + 1).astype(float)
        if any(isinstance(question, Hierarchies) for question in self._open.values()):
            locations, scales = (chains.read_rows(name, 1)[:, 0].astype(float) for name in ("locations", "scales"))
        for fit, question in list(self._open.items()):
            own, row = self._slots(fit, len(self._next_points(fit)))
            is_of_hierarchies = isinstance(question, Hierarchies)
            self._answers[fit].append(
                (locations[own], scales[own]) if is_of_hierarchies else (rows[own, POINTS, row], rows[own, row])
            )
            if len(self._next_points(fit)):
                continue
            first, second = map(np.concatenate, zip(*self._answers[fit], strict=True))
            self._answers[fit] = []
            self._go_on(fit, (first, second))

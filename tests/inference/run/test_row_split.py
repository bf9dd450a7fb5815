"""Which models may be divided by rows. The ranks are threads here, so that the check needs no processes."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from cobnut import distributions as D
from cobnut._density.traced import TracedModel
from cobnut._inference.run.row_split import RowSplit
from cobnut._runtime.ranks import Ranks

DATA = {"group": torch.arange(21) % 3, "X": torch.linspace(-1, 1, 42).view(21, 2) ** 3, "y": torch.linspace(3, 7, 21)}


class Thread(Ranks):
    def __init__(self, rank, board, barrier):
        self.rank, self.size, self._board, self._barrier = rank, 2, board, barrier

    def gather(self, value):
        self._board[self.rank] = value
        self._barrier.wait(60)
        values = list(self._board)
        self._barrier.wait(60)
        return values


def kept(statement):
    def model(m, group, X, y):
        statement(m, m.param("a", D.Normal(0, 1), shape=3), group, X, y)

    whole, shared = TracedModel(model, DATA, torch.float64), ([None] * 2, threading.Barrier(2))
    with ThreadPoolExecutor(2) as pool:
        names = pool.map(lambda rank: RowSplit(whole, Thread(rank, *shared)).kept(list(whole.shapes), False), (0, 1))
        return list(names)[1]


DIVISIBLE = {
    "groups and a matrix": lambda m, a, group, X, y: m.observe("y", D.Normal(a[group] + X @ a[:2], a[2].exp()), y),
    "a mask": lambda m, a, group, X, y: m.observe("y", D.StudentT(4, a[0], a[1] ** 2), y, mask=y > 4),
    "a sum": lambda m, a, group, X, y: m.add(-a[1].exp() * (a[0] - y).square().sum() / 2 + (a[2] * y).sin().sum()),
    "a constant": lambda m, a, group, X, y: m.observe("y", D.Normal(a[0] * m.constant("n", len(y)), 1), y),
    "events": lambda m, a, group, X, y: m.observe("X", D.MultivariateNormal(a[:2], a[2].exp() * torch.eye(2)), X),
}
INDIVISIBLE = {
    "a mean of the data": lambda m, a, group, X, y: m.add(-((a[0] - y + y.mean()) ** 2)),
    "the length": lambda m, a, group, X, y: m.add(-((a[0] - y) ** 2) / len(y)),
    "a hinge on a sum": lambda m, a, group, X, y: m.add(-((a[0] - y).sum().relu() ** 2)),
    "a bound that the first point is within": lambda m, a, group, X, y: m.add(a[0].clamp(max=y.mean()) * y),
    "a running sum": lambda m, a, group, X, y: m.add(-((a[0] * y).cumsum(0) ** 2)),
    "a maximum": lambda m, a, group, X, y: m.add(-(a[0] - y).relu().max()),
    "a prior from the rows": lambda m, a, group, X, y: m.param("b", D.Normal(y.mean(), 1)),
}


@pytest.mark.parametrize("name", DIVISIBLE)
def test_divisible(name):
    assert kept(DIVISIBLE[name]) == ["a"]


@pytest.mark.parametrize("name", INDIVISIBLE)
def test_indivisible(name):
    with pytest.raises((ValueError, RuntimeError), match=r"(?s)not what it is with all the rows.*test_row_split"):
        kept(INDIVISIBLE[name])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_records_that_use_the_rows_are_not_kept():
    def records(m, a, group, X, y):
        values = [a.sum(), a * len(y), a - y.max().item(), a[0] * y, (a[0] * y).sum(), a * m.constant("c", y.max())]
        for number, value in enumerate(values):
            m.record(str(number), value)

    assert kept(records) == ["a", "0", "5"]

"""Which uses of an index that may count from 1 are refused, and which right programs run."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import cobnut as cn
from cobnut import distributions as D
from cobnut._model.running import BoundModel
from cobnut._prediction.replay.dry_run import DryRun

pytestmark = pytest.mark.filterwarnings("ignore:To copy construct", "ignore::DeprecationWarning")

A = torch.arange(12.0)
G = [2, 1, 3, 3, 1, 2, 3, 3]  # Its gaps, its counts and the position of its largest are all among its values.
ROWS = [3, 2, 5, 7]
EVERY_OTHER = np.arange(8) % 2 == 1


@pytest.fixture
def outcome(tmp_path):
    """What `use(g)` gives in a model, or the message with which it is refused."""

    def outcome(use, values, end=None, **options):
        def model(m, g, y, end=None):
            m.observe("y", D.Normal(m.param("a", D.Normal(0, 1)), 1), y)
            found.append(use(g) if end is None else use(g, end))

        (tmp_path / "a.json").write_text(json.dumps({"g": values, "y": [0.5] * 8} | ({"end": end} if end else {})))
        found = []
        error = DryRun(BoundModel(model, cn.Data(tmp_path / "a.json", **options), torch.float64)).error
        return str(error) if error else np.asarray(found[0]).tolist()

    return outcome


def assigned(target, rows, value):
    target[rows] = value
    return target


@pytest.mark.parametrize(
    "same",
    [
        lambda g: torch.tensor(g, dtype=torch.long),
        lambda g: g.type(torch.int32),
        lambda g: g.sort().values,
        lambda g: g.double().round().long(),
        lambda g: torch.concat([g[:1], g[1:]]).tile(2).roll(1),
        lambda g: g[[1]],
        lambda g: torch.tensor(list(g)),
        lambda g: torch.as_tensor([g[i] for i in range(4)]),
        lambda g: torch.arange(4) + g,
        lambda g: 2 * g[:3] + 1,
        lambda g: g // 2,
        lambda g: torch.searchsorted(torch.arange(9), g),
        lambda g: g % 3,
        lambda g: (torch.arange(8) <= g[:, None]).sum(1),
        lambda g: (g[:, None] - torch.arange(8) == 0).sum(1),
        lambda g: torch.where(g > 2, g, 1),
        lambda g: g.clamp(max=6),
        lambda g: g.clamp_(4, 6),
        lambda g: assigned(g, 0, 1),
        lambda g: assigned(torch.zeros(4).long(), slice(None), g),
        lambda g: torch.vmap(torch.clone)(g),
    ],
)
def test_whatever_keeps_the_values_keeps_the_question(outcome, same):
    assert "'g' is an index or a class" in outcome(lambda g: A[same(g)], ROWS)


@pytest.mark.parametrize(
    "use",
    [
        lambda g: F.cross_entropy(A.expand(8, 12), g),
        lambda g: F.nll_loss(A.expand(8, 12), target=g),
        lambda g: torch.nn.CrossEntropyLoss()(A.expand(8, 12), g),
        lambda g: F.multi_margin_loss(A.expand(8, 12), g),
        lambda g: F.embedding_bag(g[None], A[:, None]),
        lambda g: torch.bincount(g, A[:8]),
        lambda g: torch.bincount(input=g),
        lambda g: A.put(g, A[:8]),
        lambda g: A.select(0, g[0]),
    ],
)
def test_a_function_that_takes_classes_or_bins_asks(outcome, use):
    assert "'g' is an index or a class" in outcome(use, G)
    assert not isinstance(outcome(lambda g: use(g - 1), G), str)


def test_a_family_asks_about_classes_but_not_about_counts(outcome):
    for classes in (D.Categorical(torch.ones(4)), D.OrderedLogistic(0.0, torch.arange(3.0))):
        assert "'g' is an index or a class" in outcome(classes.log_prob, G)
    counts = D.NegativeBinomial(3.0, probs=0.5)
    assert outcome(lambda g: counts.log_prob(g).exp()[:2], G * 50) == pytest.approx([0.1875, 0.1875])


def test_the_item_of_a_scan_keeps_the_question(outcome):
    def through(index):
        return lambda g: cn.scan(lambda c, j: (c + A[index(j)], c), torch.zeros(()), g)[0].shape

    assert "'g' is an index or a class" in outcome(through(torch.clone), G)
    assert outcome(through(lambda j: j - 1), G) == []


@pytest.mark.parametrize(
    ("values", "use", "expected"),
    [
        ([2, 3, 3], lambda g: A[(g - 1).clone()], [1, 2, 2]),
        ([2, 2], lambda g: A[g - 1], [1, 1]),
        ([2, 3], lambda g: A[torch.arange(2) * 3 + g - 1], [1, 5]),
        ([2, 3], lambda g: A[(g - 1) * 3 + g.flip(0) - 1], [5, 7]),
        ([2, 3], lambda g: A[g + -1], [1, 2]),
        ([2, 3], lambda g: A[(g - 1) // 2], [0, 1]),
        ([2, 3], lambda g: (torch.arange(4) < g[:, None]).sum(1), [2, 3]),
        ([2, 3], lambda g: A[assigned(g, slice(None), g - 1)], [1, 2]),
        (ROWS, lambda g: A[torch.where(g > 2, g, 0)], [3, 0, 5, 7]),
        (G, lambda g: A[torch.ones_like(g)].sum(), 8),
        (G, lambda g: A[g.argmax()], 2),
        (G, lambda g: A[g.unique(return_counts=True)[1]], [2, 2, 4]),
        ([1, 2, 4], lambda g: A[g[1:] - g[:-1]] + A[g.diff()], [2, 4]),
        (G, lambda g: int(g.max()) - int(g.min()), 2),
        (G, lambda g: np.log2(g)[:2], [1, 0]),
        ([2.0, 1.0], lambda g: np.log2(g), [1, 0]),
        ([1, 1], lambda g: (g == 0).sum(), 0),
        ([1, 2], lambda g: torch.ones_like(g, dtype=torch.bool), [True, True]),
        ([1, 2], lambda g: torch.where(g > 0, A[g - 1], 0), [0, 1]),
        (G, lambda g: torch.where(g > 0, g.log2(), 0)[:2], [1, 0]),
        (G, lambda g: ((g == 0) * D.Poisson(2.0).log_prob(g)).sum(), 0),
        (G * 50, lambda g: ((g == 0) * D.NegativeBinomial(3.0, probs=0.5).log_prob(g)).sum(), 0),
        (ROWS, lambda g: torch.isin(torch.arange(8), g - 1).nonzero()[:, 0], [1, 2, 4, 6]),
        ([0, 1, 2], lambda g: [A[g[t - 1]] for t in range(1, 3)], [0, 1]),
        ([0, 1], lambda g: A[g[-1]] + A[torch.tensor(-1)], 12),
        ([0, 1], lambda g: [A[(j - 1) % 12] for j in g], [11, 0]),
        ([0, 1], lambda g: [len(range(j - 1)) for j in g], [0, 0]),
        ([0, 2], lambda g: [len(A[-g[1] :]), len(A[: -g[1]]), len(A[-g[1] : -1])], [2, 10, 1]),
        ([0, 1], lambda g: A[[0, -1]] * len(g.tolist()), [0, 22]),
        ([0, 1, 2, 2], lambda g: A[np.arange(3) - 1] + len(g.tolist()), [15, 4, 5]),
    ],
)
def test_right_programs_raise_no_question(outcome, values, use, expected):
    assert outcome(use, values) == expected


@pytest.mark.parametrize(
    ("values", "use", "expected"),
    [
        (G, lambda g: g.numpy().mean(), 2.25),
        (G, lambda g: np.interp(g, [0, 4], [0, 1])[:2], [0.5, 0.25]),
        (G, lambda g: np.isin(g.numpy(), [1, 2]).sum(), 4),
        ([3, 5], lambda g: [int(size > 0) for size in g], [1, 1]),
        (G, lambda g: np.eye(3)[g.numpy() - 1].sum(0), [2, 2, 4]),
        (G, lambda g: (g.numpy() > 2).sum(), 4),
    ],
)
def test_zero_based_settles_a_use_outside_torch(outcome, values, use, expected):
    assert "zero_based=['g']" in outcome(use, values)
    assert outcome(use, values, zero_based="g") == expected


@pytest.mark.parametrize(
    ("values", "use"),
    [
        (ROWS, lambda g: (lambda rows: A.numpy()[rows[rows <= 3]])(g.numpy())),
        (ROWS, lambda g: (lambda rows: assigned(np.ones(9), rows, 0)[:4] * A.numpy()[rows - 1])(g.numpy())),
        (G, lambda g: (lambda rows: A[[j - 1 for j in rows]].sum() + sum(list(A)[j] for j in rows))(g.tolist())),
        ([3, 5], lambda g: A.numpy()[g.numpy()]),
        ([4, 4], lambda g: A.numpy()[g.numpy()]),
        ([1, 2, 2, 2, 1], lambda g: A[1] * (g == 0)),
        (ROWS, lambda g: A.numpy()[g.numpy()]),
        (ROWS, lambda g: A.numpy()[np.from_dlpack(g)]),
        (ROWS, lambda g: np.setdiff1d(np.arange(8), g)),
        (ROWS, lambda g: np.add.reduceat(A.numpy(), g.numpy())),
        (ROWS, lambda g: torch.isin(torch.arange(8), g)),
        (ROWS, lambda g: np.isin(np.arange(8), g.numpy())),
        (ROWS, lambda g: np.isin(np.arange(8), g)),
        (ROWS, lambda g: np.take(A.numpy(), g.numpy())),
        (ROWS, lambda g: np.delete(A.numpy(), g.numpy())),
        (G, lambda g: np.isin(g.numpy(), range(2))),
        ([3, 2, 3, 11], lambda g: A.numpy()[g.numpy()]),
        (G, lambda g: A[g - 1] + A.numpy()[g.numpy()]),
        (G, lambda g: A.numpy()[g.numpy() - 1] + A.numpy()[g.numpy()]),
        (G, lambda g: A[[j - 1 for j in g.tolist()]] + A.numpy()[g.numpy()]),
        (G, lambda g: np.log(g) + A.numpy()[g.numpy()]),
        ([1, 2], lambda g: torch.where(g == 0, A[0], A[1])),
        ([1, 2], lambda g: A[1] * (g != 0)),
        ([1, 2], lambda g: A[1] * (g > 0)),
        ([1, 2], lambda g: A[1] * (g < 1)),
        ([1, 2], lambda g: A[1] * g.bool()),
        ([1, 2], lambda g: A[1] * g.to(torch.bool)),
        (G, lambda g: A[:3][g - 1] + torch.from_numpy(np.bincount(g.numpy(), A[:8].numpy()))[g - 1]),
        (ROWS, lambda g: (lambda rows: (rows >= 1).all() and A.numpy()[rows])(g.numpy())),
        ([1, 2], lambda g: np.where(g.numpy() == 0, 2.0, 3.0)),
        ([1, 2], lambda g: np.where(g.numpy() > 0, 2.0, 3.0)),
        (G, lambda g: np.bincount(g.numpy(), A[:8].numpy())),
        (G, lambda g: np.ones_like(g.numpy(), float)),
        (G, lambda g: g[:, None] != torch.arange(0, 3)),
        (G, lambda g: g.numpy()[:, None] == np.arange(3)),
        (G, lambda g: np.eye(len(np.unique(g)) + 1)[g]),
        (G, lambda g: np.eye(4)[g.numpy()][g.numpy() != 0]),
        ([2.0, 1.0, 2.0], lambda g: np.eye(int(g.numpy().max()) + 1)[g.numpy().astype(int)]),
    ],
)
def test_a_use_outside_torch_or_a_test_for_zero_is_asked_about(outcome, values, use):
    assert "one_based=['g']" in outcome(use, values)


@pytest.mark.parametrize(
    "use",
    [
        lambda g: A[g - 1],
        lambda g: A[g.numpy() - 1],
        lambda g: A[(g - 1).numpy()],
        lambda g: A[[j - 1 for j in g.tolist()]],
        lambda g: A[np.asarray(g)[EVERY_OTHER] - 1],
        lambda g: A[torch.tensor(g.tolist()) - 1],
        lambda g: [A[int(j) - 1] for j in g],
        lambda g: [A[j - 1] for j in g],
        lambda g: A[g[1] - 1],
        lambda g: A[None][..., g[1] - 1],
        lambda g: A[[j - 1 for j in g]],
        lambda g: A.select(0, g[1] - 1),
        lambda g: A[g[1] - 1 : g[2]],
        lambda g: assigned(A.clone(), g[1] - 1, 0),
        lambda g: [list(A)[j - 1] for j in g],
        lambda g: [A.numpy()[j - 1] for j in g],
    ],
)
def test_an_index_that_counts_from_zero_cannot_lose_another_one(outcome, use):
    assert "subtracted twice" in outcome(use, G, one_based="g")
    message = outcome(use, [j - 1 for j in G])
    assert "is -1" in message and "twice" not in message


def test_watching_an_index_changes_no_cast(outcome):
    assert outcome(lambda g: A[g - 1][:2] * (g - 1).to(torch.bool)[:2], [3, 1]) == [2, 0]
    assert outcome(lambda g: (A[g - 1] / 4).to(torch.long), [3, 7]) == [0, 1]
    assert outcome(lambda g: (A[g - 1] / 4).to(g.dtype), [3, 7]) == [0.5, 1.5]


def test_a_lag_beside_a_column_of_row_numbers_is_legal(outcome):
    assert outcome(lambda g: A[np.arange(g.max().item() + 1) - 1], [0, 1, 2]) == [11, 0, 1]
    assert outcome(lambda g: [A[i - 1].item() for i in range(g.max().item() + 1)], [0, 1, 2]) == [11, 0, 1]


def test_row_numbers_from_zero_cannot_lose_a_one_in_numpy(outcome):
    assert "is -1" in outcome(lambda g: A[g.numpy() - 1], [0, 3, 5])


def test_a_second_subtraction_in_numpy_is_refused_unless_it_is_bounded(outcome):
    assert "subtracted twice" in outcome(lambda g: np.eye(3)[g.numpy() - 1], G, one_based="g")
    assert outcome(lambda g: A[np.maximum(g.numpy() - 1, 0)], [1, 2, 3], one_based="g") == [0, 0, 1]


def test_only_the_start_of_a_ragged_slice_needs_a_shift(outcome):
    def sums(starts, stops, shift=0):
        return [A[start - shift : stop].sum() for start, stop in zip(starts, stops, strict=True)]

    def between(edges, shift):
        return [A[edges[j] - shift : edges[j + 1] - shift].sum() for j in range(3)]

    def running(sizes, first):
        position = first
        for size in sizes:
            yield A[position - first : position - first + size].sum()
            position += size

    starts, stops, expected = [1, 4, 5], [3, 4, 8], [3, 3, 22]
    assert outcome(lambda g, end: sums(g, end, 1), starts, stops) == expected
    assert outcome(lambda g, end: sums(g, end), starts, stops, one_based="g") == expected
    assert outcome(lambda g: between(g, 1), [*starts, 9]) == expected
    assert outcome(lambda g: list(running(g, 0)), [3, 1, 4]) == expected
    assert outcome(lambda g: list(running(g, 1)), [3, 1, 4]) == expected
    assert outcome(lambda g: [A[:size].sum() for size in g], [3, 1, 3]) == [3, 0, 3]
    assert "one_based=['g']" in outcome(lambda g, end: sums(g, end), starts, stops)
    assert "one_based=['g']" in outcome(lambda g: between(g, 0), [*starts, 9])


@pytest.mark.parametrize(
    "index",
    [
        np.arange(12) % 5 == 0,
        np.arange(12)[::-3],
        np.int8([1, -1]),
        np.array([[1], [2]]),
        (None, np.arange(0)),
        np.array(3),
    ],
)
def test_a_numpy_index_picks_what_it_does_in_numpy(outcome, index):
    assert outcome(lambda g: A[index], G) == A.numpy()[index].tolist()
    assert outcome(lambda g: assigned(A.clone(), index, -1), G) == assigned(A.numpy().copy(), index, -1).tolist()

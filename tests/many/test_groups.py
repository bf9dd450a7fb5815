"""However data sets are grouped, padded and merged, each must get the density that it has by itself."""

import copy

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import cobnut as cn
from cobnut import distributions as D
from cobnut._compiler.emit.template import Template, hole
from cobnut._many.batched_values import BatchedValues
from cobnut._many.merging import merge
from cobnut._many.sample_many import into_groups
from tests.devices import needs_opencl

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

COUNTS = [35, 35, 35, 36, 50, 50]
RANDOM = np.random.default_rng(0)
SHOP = RANDOM.permutation(np.repeat(np.arange(len(COUNTS)), COUNTS))
X, DAY, Y = RANDOM.normal(SHOP % 2 - 0.5), RANDOM.integers(3, size=len(SHOP)), RANDOM.normal(size=len(SHOP))


def written(a, x, day):
    z = torch.zeros_like(x)
    z += x
    z[day == 1] = 2.0
    return a[0] * z


def slope_in_each_row(x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(x.exp().sum(), x)[0]


PADDED = {
    "standardised": lambda a, x, day: a[0] * (x - x.mean()) / x.std() + torch.var(x, correction=0) + x.sum() / 9,
    "centred after a parameter": lambda a, x, day: (a[0] * x).exp() - (a[0] * x).exp().mean(),
    "extremes": lambda a, x, day: (a[0] * x).max() - x.min() * a[1] + (a[2] * x).amin(0),
    "groups": lambda a, x, day: a[day] * x,
    "a matrix": lambda a, x, day: (lambda M: (M - M.mean(0)) @ a[: M.shape[1]])(torch.stack([x, x * x], 1)),
    "a product over rows": lambda a, x, day: x @ (a[day] * x) / 50,
    "a mixture in each row": lambda a, x, day: (x[:, None] * a).logsumexp(-1) + (x[:, None] * a).softmax(1)[:, 0],
    "shapes handed back": lambda a, x, day: a[0].expand(x.shape) + torch.ones(x.shape + (2,)).sum(1).view(day.shape),  # noqa: RUF005
    "an extent handed back": lambda a, x, day: a[0] * x / torch.ones(x.shape[0], 2).sum() + x.view(x.size(0), 1)[:, 0],
    "axes as long as the rows or the capacity": lambda a, x, day: sum(
        (a[0] * x[:, None] * torch.linspace(0, 1, n)).tanh().mean(1) + torch.ones(n).sum() / 200
        for n in (35, 50, 64, 65)
    ),
    "an axis that no parameter meets": lambda a, x, day: torch.where(
        a[0] < 0, a[1] * torch.ones(64).sum().item() / 64, 0
    ),
    "the rest of a shape": lambda a, x, day: a[x[:, None].shape[1:].numel()] * x.ndim * (x.shape == day.shape),
}
BY_LENGTH = {
    "len": lambda a, x, day: a[0] * x.sum() / len(x),
    "a branch on len": lambda a, x, day: a[0] * x if len(x) > 40 else a[1] * x,
    "a range": lambda a, x, day: a[0] * torch.arange(x.shape[0]) / 50 + a[1] * torch.arange(len(x)) / 50,
    "a slice": lambda a, x, day: a[0] * torch.linspace(0, 1, 100)[: x.shape[0]],
    "a filling": lambda a, x, day: torch.where(a[0] < 0, a[1] * torch.full(x.shape, x.shape[0]) / 50, a[1]),
    "arithmetic": lambda a, x, day: torch.where(a[0] < 0, a[1] * (x.shape[0] - 40) / 9, a[1]),
    "lags": lambda a, x, day: a[0] * x.roll(1) + x[-2] + (a[1] * x[1:] * x[:-1]).mean(),
    "order": lambda a, x, day: a[0] * (x - x.median()) + x.sort().values * a[1],
    "cumulative": lambda a, x, day: (a[day] * x).cumsum(0) / 9 + x.logsumexp(0),
    "sums by group": lambda a, x, day: torch.zeros(3).index_add(0, day, a[0] * x)[day],
    "a gradient by the rows": lambda a, x, day: a[0] * slope_in_each_row(x).max(),
    "a norm along the other axes": lambda a, x, day: a[0] * torch.renorm(x[:, None], 2, 1, 100.0)[:, 0],
    "a loss": lambda a, x, day: F.mse_loss(a[day], x),
    "scan": lambda a, x, day: cn.scan(lambda carry, x: (carry * a[0].tanh() + x, carry), torch.zeros(()), x)[1],
    "every pair": lambda a, x, day: (x[:, None] - x * a[0]).square().mean(1),
}
# Each with the lengths that are traced together.
COMPARED = {
    "a branch on the length": (lambda a, x, day: a[0] * x if x.shape[0] != 36 else a[1] * x, [{35, 50}, {36}]),
    "unpacking a shape": (lambda a, x, day: a[0] * x * (lambda n, k: n == 50)(*x[:, None].shape), [{35, 36}, {50}]),
    "numel": (lambda a, x, day: a[0] * x * (x.numel() > 70 or x.numel() < 40), [{50}, {35}, {36}]),
    "a multiple": (lambda a, x, day: a[0] * x * (x.expand(2, -1).numel() > 71), [{36, 50}, {35}]),
    "a length in a scan": (
        lambda a, x, day: cn.scan(lambda last, _: (last + (x.shape == (50,)), last), a[0], a)[0],
        [{35, 36}, {50}],
    ),
    "the capacity": (lambda a, x, day: a[0] * x * (x.shape[0] < 64), [{35}, {36}, {50}]),
}
EITHER = {
    "item": lambda a, x, day: a[0] * (x - x.mean().item()),
    "a branch on values": lambda a, x, day: a[0] * x if x.mean() > 0 else a[1].exp(),
    "numpy": lambda a, x, day: a[0] * torch.from_numpy(x.numpy() - np.median(x)),
    "numpy, away from the first point": lambda a, x, day: (a[0] - 9).exp().clamp(min=1e-3 * abs(np.median(x.numpy()))),
    "a length from numpy": lambda a, x, day: torch.where(a[0] < 0, a[1] * np.shape(x)[0] / 50, a[1]),
    "tolist": lambda a, x, day: a[0] * sum(x.tolist()),
    "a list of tensors": lambda a, x, day: a[:2] @ torch.tensor([x.max(), x.min()]),
    "a selection": lambda a, x, day: a[0] * x[x > 0].sum(),
    "writes in place": written,
}


def broadcasts_with(x, length):
    try:
        return (x + torch.zeros(length)) is not None
    except RuntimeError:
        return False


class Counting(torch.distributions.Distribution):
    support = torch.distributions.constraints.real

    def log_prob(self, value):
        return torch.full_like(value, len(value))


def despite_errors(ask):
    try:
        return ask()
    except Exception:
        return False


GRID = torch.linspace(0, 1, 64)
IS_50_LONG = {
    "equal": lambda x: x.shape == (50,),
    "equal, from the right": lambda x: torch.zeros(50).shape == x.size(),
    "ordered": lambda x: x.shape > (40,) and x.shape < (60,),
    "shorter than a tensor that is otherwise unused": lambda x: x.shape[0] < GRID.shape[0] and x.shape[0] == 50,
    "contained": lambda x: 50 in x.shape,
    "counted": lambda x: x.shape.count(50),
    "joined": lambda x: x.shape + x.shape == (50, 50),
    "a key": lambda x: {(50,): True}.get(x.shape, False),
    "printed": lambda x: "50" in f"{x.shape}",
    "formatted": lambda x: "%x" % x.shape == "32",  # noqa: UP031
    "the tensor printed": lambda x: str(x.long()).count(",") == 49,
    "the product of a shape": lambda x: despite_errors(lambda: x.shape.numel() == 50),
    "a keyword": lambda x: torch.numel(input=x) == 50,
    "bytes": lambda x: x.nbytes == 400,
    "storage": lambda x: (x + 1).untyped_storage().size() == 400,
    "an offset": lambda x: torch.stack([x, x])[1].storage_offset() == 50,
    "a batch shape": lambda x: D.Normal(x, 1).batch_shape == (50,),
    "an event shape": lambda x: D.Independent(D.Normal(x, 1), 1).event_shape[0] == 50,
    "a tensor of the shape": lambda x: torch.tensor(x.shape)[0] == 50,
    "a remainder": lambda x: x.shape[0] % 25 == 0,
    "a float": lambda x: 100.0 / x.size(0) == 2,
    "a method": lambda x: despite_errors(lambda: x.shape[0].to_bytes() == b"2"),
    "an attribute": lambda x: despite_errors(lambda: x.shape[0].real == 50),
    "an integer's type": lambda x: isinstance(x.shape[0], int) and x.shape[0] == 50,
    "a list": lambda x: len([0] * x.shape[0]) == 50,
    "numpy's integer": lambda x: x.shape[0] == np.int64(50),
    "an array of the shape": lambda x: np.array(x.shape).sum() == 50,
    "a tensor": lambda x: bool(x.shape[0] == torch.tensor(50)),
    "booleans in a list": lambda x: len((x > 9).tolist()) == 50,
    "a copy": lambda x: copy.deepcopy(x.shape[0]) == 50,
    "a stride": lambda x: torch.stack([x, x]).stride(0) == 50,
    "a distribution of its own": lambda x: Counting().log_prob(x).max() == 50,
    "an error that is caught": lambda x: broadcasts_with(x, 50),
}


def assert_own_densities(mean, monkeypatch):
    """Returns the lengths in each trace."""

    def model(m, x, day, y):
        a = m.param("a", shape=3)
        m.add(-a.square().sum() / 2)
        m.observe("y", D.Normal(mean(a, x, day), 3), y)

    found, data = [], {"x": X, "day": DAY, "y": Y}
    monkeypatch.setattr(
        "cobnut._many.sample_many.into_groups", lambda *given: found.append(into_groups(*given)) or found[0]
    )
    fits = cn.sample_many(model, data | {"shop": SHOP}, by="shop", chains=1, warmup=20, draws=5, seed=1, device="cpu")
    assert fits.failures == {}
    for shop, fit in fits.items():
        x, day, y = (torch.from_numpy(column[shop == SHOP]) for column in data.values())
        torch.set_default_dtype(torch.float64)
        try:
            own = [D.Normal(mean(a, x, day), 3).log_prob(y).sum() - a @ a / 2 for a in fit["a"][0]]
        finally:
            torch.set_default_dtype(torch.float32)
        torch.testing.assert_close(fit.stats["lp"][0], torch.stack(own), rtol=1e-10, atol=0)
        assert fit["a"].std(1).min() > 0  # A wrong gradient would leave it still.
    return [{COUNTS[member] for member in group.members} for group in found[0].groups]


@pytest.mark.slow_except("standardised")
@pytest.mark.parametrize("name", PADDED)
def test_one_trace_serves_all_lengths(name, monkeypatch):
    assert assert_own_densities(PADDED[name], monkeypatch) == [set(COUNTS)]


@pytest.mark.slow
@pytest.mark.parametrize("name", BY_LENGTH)
def test_one_trace_serves_each_length(name, monkeypatch):
    assert assert_own_densities(BY_LENGTH[name], monkeypatch) == [{35}, {36}, {50}]


@pytest.mark.slow
@pytest.mark.parametrize("name", COMPARED)
def test_a_comparison_parts_the_lengths_that_answer_otherwise(name, monkeypatch):
    mean, traces = COMPARED[name]
    assert assert_own_densities(mean, monkeypatch) == traces


def groups_of(model, data, monkeypatch):
    """How `sample_many` divides the data sets, without the cost of sampling them."""

    class Grouped(Exception):
        pass

    def stop(*given):
        raise Grouped(into_groups(*given))

    monkeypatch.setattr("cobnut._many.sample_many.into_groups", stop)
    with pytest.raises(Grouped) as caught:
        cn.sample_many(model, data, by="shop", seed=1, device="cpu")
    assert not caught.value.args[0].failures
    return sorted(caught.value.args[0].groups, key=lambda group: group.members[0])


@pytest.mark.parametrize("name", IS_50_LONG)
def test_the_model_sees_each_data_sets_own_length(name, monkeypatch):
    """The shortest data set answers as the padded ones would, so comparing its two densities shows nothing."""

    def model(m, x):
        m.observe("x", D.Normal(m.param("long" if IS_50_LONG[name](x) else "short", D.Normal(0, 1)), 1), x)

    groups = groups_of(model, {"shop": [0] * 35 + [1] * 50, "x": np.linspace(0, 1, 85)}, monkeypatch)
    assert [list(group.traced.shapes) for group in groups] == [["short"], ["long"]]


def observing(family, *arguments):
    return lambda m, a, x, y: m.observe("y", family(*arguments, (a * x).exp()), y)


T = torch.distributions
ROW_BY_ROW = {
    "cobnut's": observing(D.StudentT, 4, 0),
    "torch's": observing(T.StudentT, 4.0, 0.0),
    "a mixture": lambda m, a, x, y: m.observe(
        "y", D.MixtureSameFamily(D.Categorical(logits=torch.zeros(2)), D.Normal(torch.stack([a * x, x], 1), 1)), y
    ),
    "truncated": lambda m, a, x, y: m.observe("y", D.Truncated(D.Normal(a * x, 1), low=0), y),
    "masked": lambda m, a, x, y: m.observe("y", D.Normal(a, 1), y, mask=x > 0),
    "log_prob": lambda m, a, x, y: m.add(T.Normal(a, 1.0).log_prob(y) + D.Normal(a * x, 1).log_cdf(y)),
    "named rows": lambda m, a, x, y: m.observe("y", D.Normal(m.record("mean", a * x, dims="row"), 1), y, dims="row"),
    "vmap": lambda m, a, x, y: m.observe("y", D.Normal(torch.vmap(torch.sum)(a * torch.stack([x, x], 1)), 1), y),
    "a constant": lambda m, a, x, y: m.observe("y", D.Normal(a * m.constant("twice", 2 * x), 1), y),
}


@pytest.mark.slow_except("log_prob", "a mixture")
@pytest.mark.parametrize("name", ROW_BY_ROW)
def test_the_library_reads_no_number_of_rows(name, monkeypatch):
    """A `len` in cobnut's own code would be sound, but would cost a trace for each length."""

    def model(m, x, y):
        ROW_BY_ROW[name](m, m.param("a", D.Normal(0, 1)), x, y)

    values = np.linspace(1, 2, 10)
    data = cn.Data({"shop": [0] + [1] * 4 + [2] * 5, "x": values, "y": values}, coords={"row": range(10)})
    assert len(groups_of(model, data, monkeypatch)) == 1


def check_own_counts(device, monkeypatch):
    def model(m, y):
        m.observe("y", D.StudentT(4, m.param("a", D.Normal(0, 1)), 1), y, mask=y < 9)

    columns = [Y[:3], Y[:17], Y[:64], np.append(Y[:9], [9.0] * 30), np.full(20, 9.0)]
    data = {"shop": np.repeat(np.arange(5), list(map(len, columns))), "y": np.concatenate(columns)}
    fits = cn.sample_many(model, data, by="shop", chains=1, warmup=20, draws=5, seed=1, device=device)
    for fit, y in zip(fits.values(), map(torch.from_numpy, columns), strict=True):
        a = fit["a"][0].cpu()
        own = D.StudentT(4, a[:, None], 1).log_prob(y[y < 9]).sum(1) + D.Normal(a, 1).log_prob(0)
        torch.testing.assert_close(fit.stats["lp"][0].cpu(), own, rtol=1e-10, atol=0)
    group = groups_of(model, data, monkeypatch)[0]
    assert "(i0, indices[0]," in group.program.source
    counts = dict(zip(group.members.tolist(), group.tables[2][:, 0].tolist(), strict=True))
    assert counts.items() >= {0: 8, 1: 24, 2: 64, 3: 16}.items()


def test_a_sum_over_the_rows_stops_at_each_fits_own_count(device, monkeypatch):
    check_own_counts(device, monkeypatch)


@pytest.mark.slow
@needs_opencl
def test_own_counts_on_opencl(monkeypatch):
    check_own_counts("opencl", monkeypatch)


def test_longer_data_sets_share_a_trace_though_all_the_shortest_drop_out(monkeypatch):
    def model(m, x):
        m.observe("x", D.Normal(m.param("long" if x.shape[0] > 9 else "short", D.Normal(0, 1)), 1), x)

    groups = groups_of(model, {"shop": [0] * 2 + [1] * 70 + [2] * 80, "x": np.linspace(0, 1, 152)}, monkeypatch)
    assert [(group.members.tolist(), *group.traced.shapes) for group in groups] == [([0], "short"), ([1, 2], "long")]


def test_the_mean_of_booleans_is_their_share(monkeypatch):
    def model(m, flag):
        m.param("a", D.Normal(m.constant("share", flag.mean()) + m.constant("spread", flag.var()), 1))

    data = {"shop": [0, 0, 1, 1, 1, 1], "flag": [False, False, True, True, True, False]}
    (group,) = groups_of(model, data, monkeypatch)
    assert {name: each.tolist() for name, each in group.usage.constants.items()} == {
        "share": [0, 0.75],
        "spread": [0, 0.25],
    }


def test_one_row_can_be_squeezed_away(monkeypatch):
    def model(m, x):
        m.add(-m.param("a").square() if x.squeeze().dim() else -m.param("b").square())

    groups = groups_of(model, {"shop": [0, 1, 1], "x": [0.5, 1.5, 2.5]}, monkeypatch)
    assert [list(group.traced.shapes) for group in groups] == [["b"], ["a"]]
    assert len(groups_of(model, {"shop": [0, 0, 1, 1, 1], "x": np.linspace(0, 1, 5)}, monkeypatch)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", EITHER)
def test_values_that_reach_python_part_the_data_sets(name, monkeypatch):
    monkeypatch.setattr("cobnut._many.groups._Grouper._passes_trial", lambda *_: True)
    assert_own_densities(EITHER[name], monkeypatch)


@pytest.mark.slow
def test_a_read_that_batching_misses_is_caught_by_the_trial(monkeypatch):
    monkeypatch.setattr(BatchedValues, "read", lambda self, tensor: None)
    assert len(assert_own_densities(EITHER["item"], monkeypatch)) == len(COUNTS)
    monkeypatch.setattr("cobnut._many.groups._Grouper._passes_trial", lambda *_: True)
    with pytest.raises(AssertionError, match="not close"):
        assert_own_densities(EITHER["item"], monkeypatch)


def test_merging_leaves_names_and_equal_numbers():
    def template(name, count, shift):
        return Template.of(f"{name} = x[{hole(count)} + i2] * {hole(1e-5)} + {hole(shift)} + 0x1F; n < {hole(count)};")

    first, second = template("v1", 7, 2.5), template("v1", 9, 3.0)
    source, numbers = merge([first, second])
    assert first.structure == second.structure
    assert all(
        first.structure != template(*other).structure for other in [("v2", 7, 2.5), ("v1", 7, 2), ("v1", 7, -2.5)]
    )
    assert first.source == "v1 = x[7 + i2] * 1e-05 + 2.5 + 0x1F; n < 7;"
    assert source == "v1 = x[indices[-1] + i2] * 1e-05 + scalars[-1] + 0x1F; n < indices[-1];"
    assert numbers[1] == {"scalars": [3.0], "reals": [], "indices": [9]}

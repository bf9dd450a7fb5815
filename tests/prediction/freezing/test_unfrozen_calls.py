"""What is computed on the new rows though it spans them, and what is refused as ambiguous."""

import itertools
import math

import pytest
import torch
from torch.nn.functional import one_hot

import cobnut as cn
from cobnut import distributions as D
from cobnut._model.running import torch_settings
from cobnut._prediction import fitted
from cobnut._prediction.new_data import bind
from cobnut._prediction.replay.replay import Replay
from tests.prediction.test_predict import normals, with_draws, without_sums

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.usefixtures("explicit_odes")]


def column(*values):
    return torch.tensor(values, dtype=torch.float64)


X, G = torch.linspace(1, 2, 12, dtype=torch.float64) ** 2, torch.arange(12) % 3
OLD = {"x": X, "g": G, "dose": torch.full_like(X, 5), "weight": column(60, 70, 80)[G], "y": X.sin()}
NEW = {
    "x": column(3, 0.5, 1, 2),
    "g": torch.tensor([2, 2, 0, 0]),
    "dose": column(9, 9, 9, 9),
    "weight": column(40, 40, 50, 50),
    "y": column(7, 8, 6, 5),
}


class Columns(dict):
    __getattr__ = dict.__getitem__


def of_mean(mean):
    def model(m, x, g, dose, weight, y):
        b = m.param("b", D.Normal(0, 1))
        m.observe("y", D.Normal(m.record("mean", mean(Columns(b=b, x=x, g=g, dose=dose, weight=weight, y=y))), 1), y)

    return model


@pytest.fixture(scope="module")
def fit():
    """It has no sums, so it serves every model of `of_mean`."""
    return without_sums(with_draws(of_mean(lambda d: d.x), OLD, b=normals(1, 2)))


def assert_predicts(fit, mean, expected, **changes):
    """`expected` takes the new rows and the fitted ones."""
    found = cn.predict(of_mean(mean), fit, NEW | changes, device="cpu")["mean"][0, 1]
    with torch_settings(torch.float64):
        b = fit["b"][0, 1]
        torch.testing.assert_close(found, expected(Columns(NEW | changes, b=b), Columns(OLD, b=b)))


def assert_refused(fit, mean, message, **changes):
    with pytest.raises(ValueError, match=rf"(?s){message}.*test_unfrozen_calls.py, line"):
        state = fitted.fitted_state(bind(of_mean(mean), fit, NEW | changes, None), fit)
        state.replayed(Replay)
        state.check_rows(["y"])


def table(d):
    return torch.zeros(int(d.g.max()) + 1)


def totals(d, values):
    return table(d).index_add(0, d.g, values)[d.g]


def utility(d):
    return (d.b * d.x).exp()


def stabilised(d):
    top = table(d).scatter_reduce(0, d.g, (d.b * d.x).detach(), "amax", include_self=False)
    shifted = (d.b * d.x - top[d.g]).exp()
    return shifted / totals(d, shifted)


def stabilised_in_logs(d):
    top = table(d).scatter_reduce(0, d.g, (d.b * d.x).detach(), "amax", include_self=False)[d.g]
    return d.b * d.x - (top + totals(d, (d.b * d.x - top).exp()).log())


def group_by_group(d):
    shares = torch.zeros(len(d.x))
    for level in range(int(d.g.max()) + 1):
        shares[d.g == level] = (d.b * d.x)[d.g == level].softmax(0)
    return shares


def in_place(d):
    sums = table(d)
    sums.scatter_add_(0, d.g, utility(d))
    return utility(d) * sums.gather(0, d.g) ** -1


def by_indicators(d):
    indicators = one_hot(d.g, 6).double()
    return utility(d) / (indicators @ (indicators.T @ utility(d)))


SHARES = {
    "index_add": lambda d: utility(d) / totals(d, utility(d)),
    "logarithm": lambda d: d.b * d.x - totals(d, utility(d)).log(),
    "outside option": lambda d: utility(d) / (1 + totals(d, utility(d))),
    "stabilised": stabilised,
    "stabilised in logarithms": stabilised_in_logs,
    "revenue": lambda d: 3 * d.x * utility(d) / (1 + totals(d, utility(d))),
    "times the outside share": lambda d: utility(d) * (1 / (1 + totals(d, utility(d)))),
    "with an offset": lambda d: (d.x.log() + d.b * d.x).exp() / totals(d, utility(d)),
    "nested": lambda d: d.b * d.x + (d.b - 1) * totals(d, utility(d)).log(),
    "group by group": group_by_group,
    "in place": in_place,
    "indicators": by_indicators,
    "selected": lambda d: d.b * d.x - torch.stack([(d.b * d.x)[d.g == j].logsumexp(0) for j in range(6)])[d.g],
    "masked in logarithms": lambda d: utility(d) / (d.b * d.x - 1e9 * (1 - one_hot(d.g, 6).T)).logsumexp(1).exp()[d.g],
    "einsum": lambda d: utility(d) / torch.einsum("ng,n->g", one_hot(d.g, 6).double(), utility(d))[d.g],
    "masked": lambda d: utility(d) / torch.stack([(utility(d) * (d.g == j)).sum() for j in range(6)])[d.g],
}


@pytest.mark.slow_except("further groups-index_add", "fitted groups-index_add")
@pytest.mark.parametrize("name", SHARES)
@pytest.mark.parametrize("g", [[2, 2, 0, 0], [5, 3, 5, 5]], ids=["fitted groups", "further groups"])
def test_shares_within_a_group_are_of_the_rows_at_hand(fit, name, g):
    assert_predicts(fit, SHARES[name], lambda new, old: SHARES[name](new), g=torch.tensor(g))


@pytest.mark.slow
def test_the_likelihood_of_a_new_choice_is_normalised():
    def model(m, case, x, y):
        u = (m.param("b", D.Normal(0, 1)) * x).exp()
        m.observe("y", D.Poisson(u / torch.zeros(int(case.max()) + 1).index_add(0, case, u)[case]), y)

    fit = with_draws(model, {"case": G, "x": X, "y": (X < 1.5).long()}, b=normals(1, 2))
    found = cn.log_likelihood(model, fit, {"case": [7] * 4, "x": NEW["x"], "y": [0, 1, 0, 0]})["y"].sum(-1)
    torch.testing.assert_close(found, (fit["b"][..., None] * NEW["x"]).log_softmax(-1)[..., 1] - 1)


@pytest.mark.slow
@pytest.mark.parametrize("shares", [lambda v: v.softmax(0), lambda v: v.exp() / v.exp().sum()])
def test_rows_that_are_the_classes_of_one_event_are_one_group(shares):
    def model(m, x, y):
        m.observe(
            "y", D.Multinomial(int(y.sum()), m.record("p", shares(m.param("b", D.Normal(0, 1)) * x / x.max()))), y
        )

    fit = with_draws(model, {"x": X, "y": G}, b=normals(1, 2))
    found = cn.predict(model, fit, {"x": NEW["x"], "y": [1, 2, 3, 4]})
    torch.testing.assert_close(found["p"], (fit["b"][..., None] * NEW["x"] / 4).softmax(-1))
    assert (found["y"].sum(-1) == 10).all()


def group_means(d, values):
    return table(d).index_add(0, d.g, values) / d.g.bincount()


def written(d, values):
    cells = torch.zeros(3)
    cells[d.g] = values
    return cells


KEPT = {
    "centred by group": lambda d, old: utility(d) - group_means(old, utility(old))[d.g],
    "relative to a group's mean": lambda d, old: utility(d) / group_means(old, utility(old))[d.g],
    "centred on controls": lambda d, old: utility(d) - utility(old)[old.g == 1].mean(),
    "a share of the whole": lambda d, old: utility(d) / utility(old).sum(),
    "a share of data": lambda d, old: d.x / table(old).index_add(0, old.g, old.x)[d.g],
    "a curve from the first outcome": lambda d, old: old.y[0] * utility(d),
    "an origin inside a sum": lambda d, old: (d.b * (d.x - old.x[0])).cumsum(0),
    "an origin beside a sum": lambda d, old: d.y[0] + (d.x - old.x[0]) + d.x.cumsum(0),
    "from the last outcome": lambda d, old: old.y[-1] + d.x.cumsum(0),
    "the one row that is marked": lambda d, old: d.x - old.x[old.x > 3.9][0],
    "a setting and an origin": lambda d, old: d.x - d.dose[0] * old.x[0],
    "a group that is absent": lambda d, old: d.x * (written(d, d.weight)[1] if d is old else 70),
    "knots": lambda d, old: (d.x[:, None] - old.x[::5]).abs() @ column(1, 2, 3),
    "sorted knots": lambda d, old: (d.x[:, None] - old.y.sort().values[1::4]).abs() @ column(1, 2, 3),
    "knots by index": lambda d, old: (d.x[:, None] - old.x[torch.arange(0, len(old.x), 4)]).abs() @ column(1, 2, 3),
}


@pytest.mark.parametrize("name", KEPT)
def test_means_origins_and_knots_keep_their_fitted_values(fit, name):
    assert_predicts(fit, lambda d: KEPT[name](d, d), KEPT[name])


@pytest.mark.parametrize("name", [name for name in KEPT if "knots" in name or "marked" in name])
def test_picked_rows_stay_for_as_many_rows(fit, name):
    assert_predicts(fit, lambda d: KEPT[name](d, d), KEPT[name], **OLD | {"x": X + 1, "y": X})


SETTINGS = {
    "first": (lambda d: d.dose[0] * utility(d), lambda d: d.dose * utility(d)),
    "a row that is now lacking": (lambda d: d.dose[7].log() + d.x, lambda d: d.dose.log() + d.x),
    "slice": (lambda d: d.dose[:1] * d.b + d.x, lambda d: d.dose * d.b + d.x),
    "number": (lambda d: float(d.dose[-1]) / 2 * d.x, lambda d: d.dose / 2 * d.x),
    "of a matrix": (lambda d: torch.stack([d.x, d.dose], 1)[0, 1] * d.x, lambda d: d.dose * d.x),
    "of parameters": (lambda d: (d.b * d.dose)[0] * d.x, lambda d: d.b * d.dose * d.x),
    "written": (lambda d: written(d, d.weight)[d.g], lambda d: d.weight),
    "written of parameters": (lambda d: written(d, d.b * d.weight)[d.g], lambda d: d.b * d.weight),
    "scattered": (lambda d: table(d).scatter(0, d.g, d.weight)[d.g], lambda d: d.weight),
    "selected": (lambda d: torch.stack([d.weight[d.g == j][0] for j in range(3)])[d.g], lambda d: d.weight),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_value_that_every_row_repeats_is_the_new_one(fit, name):
    mean, expected = SETTINGS[name]
    assert_predicts(fit, mean, lambda new, old: expected(new))
    assert_refused(fit, mean, "the new ones do not", dose=NEW["x"], weight=NEW["x"])


def test_a_blank_setting_is_the_fitted_one(fit):
    blanks = {"dose": NEW["dose"] * math.nan, "weight": column(math.nan, math.nan, 50, 50)}
    assert_predicts(fit, lambda d: written(d, d.weight)[d.g] + d.dose[0], lambda *_: column(85, 85, 55, 55), **blanks)


def test_a_lag_of_a_column_that_never_varied_is_no_setting(fit):
    def lag(d):
        return torch.cat([d.dose[:1], d.dose[:-1]])

    assert_predicts(fit, lag, lambda new, old: lag(new), dose=NEW["x"])


STARTS = {
    "sum": lambda d: d.y[0] + (d.b * d.x).cumsum(0),
    "product": lambda d: (1 + d.b * d.x / 9).cumprod(0) * d.y[0],
    "growth": lambda d: d.y[0] * (d.b * d.x.cumsum(0) / 9).exp(),
    "depletion": lambda d: d.y[:1].log() - torch.cumsum(d.x, dim=0),
    "after a drift": lambda d: d.y[0] + d.b * d.x + d.x.cumsum(0),
    "padded": lambda d: d.y[0] + torch.cat([torch.zeros(1), (d.b * d.x[1:]).cumsum(0)]),
    "from zero": lambda d: (lambda total: d.y[0] + total - total[0])((d.b * d.x).cumsum(0)),
    "triangle": lambda d: d.y[0] + torch.ones(len(d.x), len(d.x)).tril() @ (d.b * d.x),
    "number": lambda d: d.y[0].item() + (d.b * d.x).cumsum(0),
    "expanded": lambda d: torch.add(d.y[0].expand(len(d.x)), d.x.cumsum(0), alpha=2),
    "in Python": lambda d: d.y[0] + torch.stack(list(itertools.accumulate(d.b * d.x[i] for i in range(len(d.x))))),
    "less the first step": lambda d: d.x.cumsum(0) - d.x[0],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", STARTS)
def test_a_running_total_starts_from_the_new_rows(fit, name):
    assert_predicts(fit, STARTS[name], lambda new, old: STARTS[name](new))


TWO_MEANINGS = {
    "a group's total": (lambda d: totals(d, utility(d)), "may be the fitted rows' or the new ones'"),
    "mean": (lambda d: d.dose.mean() * d.x, "'dose'.* had one value"),
    "max": (lambda d: d.dose.max() * d.x, "'dose'.* had one value"),
    "unique": (lambda d: d.dose.unique()[0] * d.x, "'dose'.* had one value"),
    "means of groups": (lambda d: group_means(d, d.weight)[d.g], "'weight'.* had one value"),
    "in NumPy": (lambda d: float(d.dose.numpy()[0]) * d.x, "ignore the new values of 'dose'"),
    "iterated": (lambda d: next(iter(d.dose)) * d.x, "ignore the new values of 'dose'"),
    "baselines": (lambda d: torch.stack([d.x[d.g == j][0] for j in range(3)])[d.g], "uses 'x' only for"),
    "by offsets": (lambda d: d.weight[torch.tensor([0, 1, 2])][d.g], "uses 'weight' only for"),
    "beside a scan": (lambda d: d.y[0] + cn.scan(lambda s, x: (s + d.b * x, s), 0.0, d.x)[1], "with a recurrence"),
    "an index number": (lambda d: d.x.cumsum(0) / d.x[0], "with a recurrence"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TWO_MEANINGS)
def test_two_meanings_are_refused_only_if_they_differ(fit, name):
    mean, message = TWO_MEANINGS[name]
    assert_refused(fit, mean, message)
    assert_predicts(fit, mean, lambda new, old: mean(old), **OLD | {"y": torch.cat([OLD["y"][:1], X[1:]])})


@pytest.mark.slow
@pytest.mark.parametrize(
    "effect",
    [
        lambda b, u, old, g: b * ((u - old.mean()) / old.std())[g],
        lambda b, u, old, g: b * (u[g] - old.min().item()),
        lambda b, u, old, g: ((b * u).exp() - (b * old).exp().mean())[g],
    ],
)
def test_a_predictor_of_the_levels_keeps_its_summaries(effect):
    def model(m, g, u, y):
        m.observe("y", D.Normal(m.record("mean", effect(m.param("b", D.Normal(0, 1)), u, u, g)), 1), y)

    old, new = column(1, 2, 6), column(2, 3, 0)
    fit = with_draws(model, {"g": list("abc") * 4, "u": old, "y": X}, b=normals(1, 2))
    found = cn.predict(model, fit, {"g": list("ca"), "u": new})["mean"][0, 0]
    torch.testing.assert_close(found, effect(fit["b"][0, 0], new, old, [2, 0]))


@pytest.mark.slow
def test_a_constant_settles_a_doubt():
    def model(m, dose, x, y):
        scale = m.constant("mean", dose.mean()) + m.constant("top", float(dose.max())) + m.constant("at", x[[7]])
        m.observe("y", D.Normal(m.param("b", D.Normal(0, 1)) * m.record("ratio", dose / scale), 1), y)

    found = cn.predict(model, with_draws(model, OLD, b=normals(1, 2)), NEW)["ratio"][0, 0]
    torch.testing.assert_close(found, NEW["dose"] / (10 + X[7]))


def test_a_table_of_settings_is_centred_as_in_the_fit(fit):
    def centred(d, old):
        return (written(d, d.weight) - written(old, old.weight).mean())[d.g]

    assert_predicts(fit, lambda d: centred(d, d), centred)


@pytest.mark.slow
def test_choices_in_a_padded_table():
    def model(m, case, option, x, y):
        values = torch.full((int(case.max()) + 1, 4), -99.0)
        values[case, option] = m.param("b", D.Normal(0, 1)) * x
        m.observe("y", D.Normal(m.record("p", values.softmax(1)[case, option]), 1), y)

    fit = with_draws(model, OLD | {"case": G, "option": torch.arange(12) // 3}, b=normals(1, 2))
    for case, count in ((0, 4), (6, 2)):
        x = NEW["x"][:count]
        found = cn.predict(model, fit, {"case": [case] * count, "option": torch.arange(count), "x": x})["p"]
        torch.testing.assert_close(found, (fit["b"][..., None] * x).softmax(-1))
    with pytest.raises(ValueError, match="cells that only the fitted rows fill"):
        cn.predict(model, fit, {"case": [0, 0], "option": [0, 1], "x": x})


@pytest.mark.slow
def test_shares_in_a_market_with_a_new_label():
    def model(m, market, x, y):
        level = m.param("level", D.Normal(0, 1), dims="market")
        u = (level[market] + x).exp()
        m.observe("y", D.Normal(m.record("p", u / (1 + torch.zeros(len(level)).index_add(0, market, u)[market])), 1), y)

    fit = with_draws(model, OLD | {"market": list("abc") * 4}, level=normals(1, 2, 3))
    found = cn.predict(model, fit, {"market": ["d"] * 4, "x": NEW["x"]}, new_levels="sample", seed=1)
    u = (found["level"][..., 3:] + NEW["x"]).exp()
    torch.testing.assert_close(found["p"], u / (1 + u.sum(-1, True)))


@pytest.mark.slow
def test_a_dose_that_starts_an_ode_is_the_new_one_at_the_fitted_time():
    def model(m, dose, x, y):
        rate = m.param("b", D.Normal(0, 1))
        m.observe("y", D.Normal(m.record("level", cn.odeint(lambda t, c: -rate * c, dose[0], x)), 1), y)

    fit = with_draws(model, OLD, b=column(0.1, 0.2)[None])
    found = cn.predict(model, fit, {"dose": [9.0, 9], "x": [5.0, 6]})["level"][0, 0]
    torch.testing.assert_close(found, 9 * (-0.1 * column(4, 5)).exp(), rtol=1e-4, atol=0)

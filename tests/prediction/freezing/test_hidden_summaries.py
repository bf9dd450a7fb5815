"""Summaries that no single torch call shows: outside torch, in weights, in a panel, in a scan, or of data not kept."""

import numpy as np
import pytest
import scipy.stats
import torch
from torch.nn.functional import one_hot

import cobnut as cn
from cobnut import distributions as D
from cobnut._model.running import torch_settings
from tests.prediction.freezing.test_unfrozen_calls import (
    NEW,
    OLD,
    Columns,
    G,
    X,
    assert_predicts,
    column,
    of_mean,
    totals,
    utility,
    written,
)
from tests.prediction.test_predict import normals, with_draws, without_sums
from tests.results.builders import remade

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.usefixtures("explicit_odes")]


@pytest.fixture(scope="module")
def fit():
    return without_sums(with_draws(of_mean(lambda d: d.x), OLD, b=normals(1, 2)))


def assert_refused(fit, mean, message, **changes):
    for call in (cn.predict, cn.log_likelihood):
        with pytest.raises(ValueError, match=rf"(?s){message}.*\.py, line"):
            call(of_mean(mean), fit, NEW | changes)


def of_levels(effect):
    def model(m, g, u, y):
        m.observe("y", D.Normal(m.record("mean", m.param("b", D.Normal(0, 1)) * effect(u, g)), 1), y)

    return model


@pytest.fixture(scope="module")
def by_level():
    data = {"g": list("abc") * 4, "u": column(1, 2, 6), "y": X}
    return without_sums(with_draws(of_levels(lambda u, g: u[g]), data, b=column(1, 1)[None]))


REGION = torch.tensor([0, 0, 1])
ACROSS_THE_LEVELS = {
    "standardised": lambda u, g: torch.from_numpy((u.numpy() - u.numpy().mean()) / u.numpy().std(ddof=1))[g],
    "indexed in numpy": lambda u, g: torch.from_numpy((u.numpy() / u.numpy().sum())[g.numpy()]),
    "a list": lambda u, g: u[g] - min(u.tolist()),
    "floats": lambda u, g: u[g] - sum(map(float, u)) / 3,
    "ranks": lambda u, g: torch.tensor(scipy.stats.rankdata(u.numpy()))[g],
    "an origin": lambda u, g: (u - u[0])[g],
    "normalize": lambda u, g: torch.nn.functional.normalize(u, dim=0)[g],
    "a product": lambda u, g: (u / (u @ u))[g],
    "a weighted total": lambda u, g: (u - column(0.2, 0.3, 0.5) @ u)[g],
    "a region's total": lambda u, g: (u / torch.zeros(2).index_add(0, REGION, u)[REGION])[g],
    "back in torch": lambda u, g: (lambda z: z - z.mean())(torch.tensor(u.tolist()))[g],
}


@pytest.mark.parametrize("name", ACROSS_THE_LEVELS)
@pytest.mark.parametrize("u", [[7, 3, 2], [9, 2, 6]], ids=["all", "one"])
def test_changed_levels_that_are_combined_unseen_are_refused(by_level, name, u):
    with pytest.raises(ValueError, match=r"(?s)reads 'u'.*combines the levels.*torch's reductions.*summaries.py, line"):
        cn.predict(of_levels(ACROSS_THE_LEVELS[name]), by_level, {"g": list("abc"), "u": column(*u)})


@pytest.mark.slow
def test_a_new_level_is_not_standardised_afresh_outside_torch(by_level):
    new = {"g": list("ad"), "u": column(1, 2, 6, 9)}
    for name in ("standardised", "indexed in numpy", "normalize"):
        with pytest.raises(ValueError, match="combines the levels"):
            cn.predict(of_levels(ACROSS_THE_LEVELS[name]), by_level, new, new_levels="sample")
    for name, expected in {"a list": column(0, 8), "an origin": column(0, 8), "floats": column(-2, 6)}.items():
        found = cn.predict(of_levels(ACROSS_THE_LEVELS[name]), by_level, new, new_levels="sample")
        torch.testing.assert_close(found["mean"][0, 0], expected)


@pytest.mark.parametrize(
    ("effect", "u", "expected"),
    [
        (ACROSS_THE_LEVELS["standardised"], [1, 2, 6], column(-2, -1, 3) / 7**0.5),
        (lambda u, g: torch.from_numpy(np.square(u.numpy()))[g], [2, 3, 7], column(4, 9, 49)),
        (lambda u, g: u[g] - float(u.mean()), [2, 3, 7], column(-1, 0, 4)),
        (lambda u, g: one_hot(g, 3).double() @ (u - u.mean()), [2, 3, 7], column(-1, 0, 4)),
        (lambda u, g: u.cumsum(0)[g], [2, 3, 7], column(2, 5, 12)),
    ],
    ids=["unchanged", "level by level", "summarised in torch", "by indicators", "a running total"],
)
def test_other_uses_of_the_levels_are_right(by_level, effect, u, expected):
    found = cn.predict(of_levels(effect), by_level, {"g": list("abc"), "u": column(*u)})
    torch.testing.assert_close(found["mean"][0, 0], expected)


@pytest.mark.slow
def test_settings_that_belong_to_no_level_may_change_outside_torch():
    def model(m, flag, bounds, x, y):
        low, high = bounds.tolist()
        m.observe("y", D.Normal(m.param("b", D.Normal(0, 1)) * m.record("mean", flag * x / (high - low)), 1), y)

    fit = with_draws(model, {"flag": G % 2, "bounds": [0.0, 1], "x": X, "y": X}, b=normals(1, 2))
    found = cn.predict(model, fit, {"flag": [1], "bounds": [2.0, 6], "x": [8.0]})
    torch.testing.assert_close(found["mean"][0, 0], column(2))


@pytest.mark.parametrize(
    ("effect", "expected"),
    [
        (lambda u, g: ((u - u.min()) / (u.max() - u.min()))[g], column(1.6, 0.4, 0.2)),
        (lambda u, g: u[g] / u.sum(), column(9, 3, 2) / 9),
        (lambda u, g: (torch.arange(u.max()) < u[g, None]).sum(1), column(9, 3, 2)),
    ],
    ids=["range", "total", "size"],
)
def test_whole_numbers_of_the_levels_keep_their_summaries_except_as_sizes(effect, expected):
    data = {"g": list("abc") * 4, "u": [1, 2, 6], "y": X}
    fit = without_sums(with_draws(of_levels(effect), data, b=column(1, 1)[None]))
    found = cn.predict(of_levels(effect), fit, {"g": list("abc"), "u": [9, 3, 2]})
    torch.testing.assert_close(found["mean"][0, 0], expected)


W = column(0.2, 0.3, 0.5)
CENTRED_WITH_PARAMETERS = {
    "a total over that of its weights": lambda v: v - (10 * W * v).sum() / (10 * W).sum(),
    "a weighted total": lambda v: v - (W * v).sum(),
    "a total of thirds": lambda v: v - (v / 3).sum(),
    "a total times a third": lambda v: v - v.sum() * (1 / 3),
    "a product": lambda v: v - W @ v,
    "einsum": lambda v: v - torch.einsum("j,j->", W, v),
    "a ratio": lambda v: v / (W * v).sum(),
    "a ratio to a product": lambda v: v / (W @ v),
    "a ratio, with weights in percent": lambda v: 100 * v / (100 * W * v).sum(),
    "in logs": lambda v: v - (v + W.log()).logsumexp(0),
    "in logs, with any weights": lambda v: v - (v + (7 * W).log()).logsumexp(0),
    "in the exponent": lambda v: v - (v + W.log()).exp().sum().log(),
    "the logarithm of a total": lambda v: v * v.sum().log(),
    "an origin": lambda v: v - v[0],
    "a region's total": lambda v: v - torch.zeros(2).index_add(0, REGION, W * v)[REGION],
}
SHARES = {
    "softmax": lambda v: v.softmax(0),
    "a ratio": lambda v: v / v.sum(),
    "weighted": lambda v: (lambda terms: terms / terms.sum())(W * v),
    "in logs": lambda v: v - v.logsumexp(0),
    "weighted, in logs": lambda v: v + W.log() - (v + W.log()).logsumexp(0),
    "weighted, by a product": lambda v: W * v / (W @ v),
    "of a market, beside an outside option": lambda v: 500 * v / (1 + v.sum()),
    "in a region": lambda v: v / torch.zeros(2).index_add(0, REGION, v)[REGION],
}


def predicted_effect(fit, of_effect, u):
    """The fit has `b` at 1, so the effect is `u`."""

    def model(m, g, u, y):
        effect = m.param("b", D.Normal(0, 1)) * u
        m.record("overall", (W * effect).sum())
        m.observe("y", D.Normal(m.record("mean", of_effect(effect)[g]), 1), y)

    found = cn.predict(model, fit, {"g": list("abc"), "u": u})
    torch.testing.assert_close(found["overall"][0, 0], W @ u)
    return found["mean"][0, 0]


@pytest.mark.parametrize("name", CENTRED_WITH_PARAMETERS)
def test_an_effect_that_is_centred_by_its_total_is_not_centred_afresh(by_level, name):
    centre, fitted = CENTRED_WITH_PARAMETERS[name], column(1, 2, 6)
    with pytest.raises(ValueError, match=r"(?s)combines the levels.*summaries.py, line"):
        predicted_effect(by_level, centre, column(9, 3, 2))
    with torch_settings(torch.float64):
        torch.testing.assert_close(predicted_effect(by_level, centre, fitted), centre(fitted))


def test_a_weighted_mean_of_an_effect_keeps_its_fitted_value(by_level):
    found = predicted_effect(by_level, lambda v: v - (3 * W * v).mean(), column(9, 3, 2))
    torch.testing.assert_close(found, column(9, 3, 2) - 3.8)


@pytest.mark.parametrize("name", SHARES)
def test_shares_among_the_levels_follow_their_new_values(by_level, name):
    u = column(9, 3, 2)
    with torch_settings(torch.float64):
        torch.testing.assert_close(predicted_effect(by_level, SHARES[name], u), SHARES[name](u))


def by_masks(values, g):
    return sum((g == j) * values[j] for j in range(3))


NOT_INDEXED = {
    "masks": lambda u, g: by_masks(u - u.mean(), g),
    "a number": lambda u, g: by_masks(u, g) - u.mean().item(),
    "where": lambda u, g: sum(torch.where(g == j, each, 0) for j, each in enumerate(u / u.std())),
    "indicators": lambda u, g: (one_hot(g, 3) * (u - u.mean())).sum(1),
    "an origin": lambda u, g: by_masks(u - u[0], g),
    "normalize": lambda u, g: by_masks(torch.nn.functional.normalize(u, dim=0), g),
}


@pytest.mark.parametrize("name", NOT_INDEXED)
def test_changed_levels_that_the_rows_do_not_index_are_not_summarised_afresh(by_level, name):
    model, g = of_levels(NOT_INDEXED[name]), torch.arange(3)
    with pytest.raises(ValueError, match=r"(?s)a value for each level.*m.constant.*summaries.py, line"):
        cn.predict(model, by_level, {"g": list("abc"), "u": column(9, 3, 2)})
    found = cn.predict(model, by_level, {"g": list("abc"), "u": column(1, 2, 6)})
    torch.testing.assert_close(found["mean"][0, 0], NOT_INDEXED[name](column(1, 2, 6), g))


def test_levels_that_are_taken_one_by_one_or_only_weight_a_total_may_change(by_level):
    def model(m, g, u, y):
        b = m.param("b", D.Normal(0, 1))
        m.record("overall", (b * u.square()).sum() / u.sum())
        m.observe("y", D.Normal(m.record("mean", b * by_masks(u, g)), 1), y)

    found = cn.predict(model, by_level, {"g": list("cab"), "u": column(7, 3, 2)})
    torch.testing.assert_close(found["mean"][0, 0], column(2, 7, 3))
    assert found["overall"][0, 0].item() == pytest.approx(62 / 12)


def sizes(d):
    return d.g.bincount(minlength=3)[d.g]


WEIGHTED_MEANS = {
    "over counts": lambda d: utility(d) / totals(d, utility(d) / sizes(d)),
    "over a number": lambda d: utility(d) / totals(d, utility(d) / 4),
    "times given weights": lambda d: d.b * d.x - totals(d, utility(d) * (d.dose * 0 + 0.25)).log(),
    "in the exponent": lambda d: utility(d) / totals(d, (d.b * d.x - sizes(d).log()).exp()),
    "counts in the numerator": lambda d: sizes(d) * utility(d) / totals(d, utility(d)),
    "counts in logarithms": lambda d: d.b * d.x - totals(d, utility(d)).log() + sizes(d).log(),
    "by a matrix": lambda d: utility(d) / ((one_hot(d.g, 3).T / 4) @ utility(d))[d.g],
    "given weights in the exponent": lambda d: utility(d) / totals(d, (d.b * d.x + (d.x * 0 + 0.25).log()).exp()),
    "any weights": lambda d: utility(d) / totals(d, utility(d) * d.x),
    "a flag, and weights of 1 or 2": lambda d: (lambda u: u / totals(d, u * (1 + (d.x > 1.4))))(
        (d.b * (d.g > 0)).exp()
    ),
    "weights in logsumexp": lambda d: (
        d.b * d.x - torch.stack([(d.b * d.x + d.x.log())[d.g == j].logsumexp(0) for j in range(3)])[d.g]
    ),
}


@pytest.mark.parametrize("name", WEIGHTED_MEANS)
def test_a_mean_in_disguise_is_no_normalising_total(fit, name):
    assert_refused(fit, WEIGHTED_MEANS[name], "dividing after the sum")


@pytest.mark.parametrize("name", ["over a number", "counts in the numerator", "any weights"])
def test_a_mean_is_told_from_a_share_in_any_units(name):
    """A coefficient near 1 would overflow, and make every reading of the total NaN."""
    model, shares = of_mean(WEIGHTED_MEANS[name]), of_mean(lambda d: utility(d) / totals(d, utility(d)))
    fit = without_sums(with_draws(of_mean(lambda d: d.x), OLD | {"x": 1e5 * X}, b=column(1.1e-5, 2e-5)[None]))
    new = NEW | {"x": 1e5 * NEW["x"]}
    with pytest.raises(ValueError, match="dividing after the sum"):
        cn.predict(model, fit, new)
    torch.testing.assert_close(
        cn.predict(shares, fit, new)["mean"][0, 0], (1.1 * NEW["x"]).view(2, 2).softmax(1).flatten()
    )


@pytest.mark.parametrize("weights", [lambda d: 1 / d.x, lambda d: 1 / sizes(d)], ids=["prices", "counts"])
def test_weighted_shares_are_still_of_the_new_rows(fit, weights):
    def shares(d):
        terms = utility(d) * weights(d)
        return terms / totals(d, terms)

    assert_predicts(fit, shares, lambda new, old: shares(new))


@pytest.mark.slow
@pytest.mark.parametrize(
    "value",
    [
        lambda d: float(d.dose[0]) / 2,
        lambda d: d.dose.mean().item(),
        lambda d: 1.0 if d.dose[0].item() < 7 else 2.0,
        lambda d: torch.tensor(written(d, d.dose).tolist())[d.g],
    ],
)
def test_a_constant_excuses_only_what_passes_through_it(value):
    def model(m, x, g, dose, y):
        feature = (x - m.constant("centre", x.mean())) * value(Columns(dose=dose, g=g))
        m.observe("y", D.Normal(m.param("b", D.Normal(0, 1)) * feature, 1), y)

    fit = with_draws(model, OLD, b=normals(1, 2))
    with pytest.raises(ValueError, match=r"the new ones do not|the new rows have another"):
        cn.predict(model, fit, NEW | {"dose": column(5, 9, 5, 5)})


PANELS = {
    "transposed": lambda p, old: (p.T - old.T.mean(1, keepdim=True)).T,
    "transposed, within a block": lambda p, old: (p.T - p.T.mean(0)).T,
    "mean of the blocks' means": lambda p, old: p - old.mean(1).mean(),
    "blocks' means, standardised": lambda p, old: p * ((p.mean(1) - old.mean(1).min()) / old.mean(1).std())[:, None],
    "a column's mean": lambda p, old: p - old[:, 0].mean(),
    "a lag's mean": lambda p, old: p - old.diff(dim=1).mean(0).sum(),
    "the first block": lambda p, old: p - old[0],
    "a block's own start": lambda p, old: p - p[:, :1],
    "products": lambda p, old: p @ (old.T @ old),
    "folded again": lambda p, old: p - old.view(len(old), 1, -1).amax(0),
    "after a scan": lambda p, old: p - cn.scan(lambda s, x: (s + x, s + x), old[:, 0], old.T)[1].T.mean(0),
}


@pytest.mark.parametrize("name", PANELS)
@pytest.mark.parametrize("shape", [(4, 3), (2, 6)])
def test_whatever_comes_from_a_panel_keeps_its_summaries(fit, name, shape):
    def mean(d, old):
        return PANELS[name](d.x.view(shape), old.x.view(shape)).flatten()

    assert_predicts(fit, lambda d: mean(d, d), mean, **OLD | {"x": X.flip(0) ** 2})


def in_blocks_of_two(fold, feature):
    """Fits four blocks of three rows, and predicts four blocks of two."""

    def model(m, x, J, T, y):
        panel = m.param("b", D.Normal(0, 1)) * fold(x, J, T)
        m.observe("y", D.Normal(m.record("mean", feature(panel).flatten()), 1), y)

    fit = without_sums(with_draws(model, {"x": X, "J": 4, "T": 3, "y": X}, b=column(1, 1)[None]))
    return cn.predict(model, fit, {"x": X[:8] ** 2, "J": 4, "T": 2})["mean"][0, 0].view(4, 2)


def centred(panel):
    return panel - panel.mean(1, keepdim=True)


@pytest.mark.parametrize("feature", [centred, lambda p: centred(p.T.T), lambda p: p.softmax(1)])
def test_blocks_of_another_length_may_be_the_fitted_ones_or_not(feature):
    with pytest.raises(ValueError, match=r"(?s)blocks have another length.*summaries.py, line"):
        in_blocks_of_two(lambda x, J, T: x.view(J, T), feature)


@pytest.mark.slow
def test_the_fold_says_whose_summaries_blocks_of_another_length_have():
    old, new = X.view(4, 3), X[:8].view(4, 2) ** 2
    found = in_blocks_of_two(lambda x, J, T: x.view(J, -1), centred)
    torch.testing.assert_close(found, new - old.mean(1, keepdim=True))
    torch.testing.assert_close(in_blocks_of_two(lambda x, J, T: x.view(-1, T), centred), centred(new))
    torch.testing.assert_close(in_blocks_of_two(lambda x, J, T: x.view(J, T), lambda p: p - p.mean()), new - old.mean())


def at_other_times(feature, x, dims=None, levels=False):
    """Fits four series at three times, and predicts `x`."""

    def model(m, x, y):
        b = m.param("b", D.Normal(0, 1), shape=(len(x), 1) if levels else ())
        m.observe("y", D.Normal(m.record("mean", b * feature(m, x)), 1), y, dims=dims)

    data = cn.Data({"x": X.view(4, 3), "y": X.view(4, 3)}, coords={"series": list("abcd")})
    fit = with_draws(model, data, b=torch.ones(1, 2, *[4, 1] * levels).double())
    return cn.predict(model, fit, {"x": x})["mean"][0, 0]


LATER, MEANS = X[:8].view(4, 2) ** 2, X.view(4, 3).mean(1, keepdim=True)


@pytest.mark.parametrize("feature", [centred, lambda p: p - p[:, :1], lambda p: p.softmax(1)])
def test_a_matrix_of_another_width_may_hold_the_fitted_series_or_others(feature):
    with pytest.raises(ValueError, match=r"(?s)fitted series at other times.*dims=.*m.constant.*summaries.py, line"):
        at_other_times(lambda m, x: feature(x), LATER)


@pytest.mark.slow_except("named")
@pytest.mark.parametrize("how", [{"dims": "series"}, {"levels": True}], ids=["named", "with parameters"])
def test_the_fitted_series_keep_their_summaries_at_other_times(how):
    for later in (LATER, LATER[:, :1]):  # Centred by itself, a single time would always give zero.
        torch.testing.assert_close(at_other_times(lambda m, x: centred(x), later, **how), later - MEANS)


def test_the_fitted_series_in_their_fitted_shape_may_be_at_other_times_or_not():
    new, how = X.view(4, 3) ** 2, {"dims": "series"}
    with pytest.raises(ValueError, match=r"(?s)other rows or other columns.*m.constant.*summaries.py, line"):
        at_other_times(lambda m, x: centred(x), new, **how)
    found = at_other_times(lambda m, x: (x - x.mean()).cumsum(1) - m.constant("means", x.mean(1, True)), new, **how)
    torch.testing.assert_close(found, (new - X.mean()).cumsum(1) - MEANS)


def test_a_matrix_of_another_width_is_right_where_it_has_one_meaning():
    longer = torch.cat([X.view(4, 3), LATER], 1)
    torch.testing.assert_close(at_other_times(lambda m, x: centred(x), longer), longer - MEANS)
    torch.testing.assert_close(at_other_times(lambda m, x: x - x.mean(), LATER), LATER - X.mean())
    found = at_other_times(lambda m, x: x - m.constant("means", x.mean(1, keepdim=True)), LATER)
    torch.testing.assert_close(found, LATER - MEANS)


def filtered(d, series):
    return cn.scan(lambda level, each: (d.b * level / 2 + each, level), torch.zeros(()), series)[1]


IN_A_SCAN = {
    "scaled in numpy": lambda d: filtered(d, torch.from_numpy(d.x.numpy() / d.x.numpy().sum())),
    "backwards": lambda d: filtered(d, d.x.flip(0)).flip(0),
    "the last carry": lambda d: d.x - cn.scan(lambda total, x: (total + d.b * x, None), torch.zeros(()), d.x)[0],
    "a mean in the step": lambda d: cn.scan(lambda s, x: (x - utility(d).mean(), s), d.b, d.x)[1],
    "a group's total": lambda d: filtered(d, totals(d, utility(d))),
}


@pytest.mark.parametrize("name", IN_A_SCAN)
def test_the_checks_see_every_step_of_a_scan(fit, name):
    assert_refused(fit, IN_A_SCAN[name], "(other rows|its companions|or the new ones')")


@pytest.mark.slow
def test_a_scan_of_parameters_keeps_the_summaries_in_its_step(fit):
    def mean(d, old):
        def step(level, x):
            return d.b * level / len(old.x) + sum(x - old.x.quantile(q) for q in (0.2, 0.7)), level

        return cn.scan(step, d.b, d.x)[1]

    assert_predicts(fit, lambda d: mean(d, d), mean)


@pytest.mark.slow
def test_the_checks_take_no_steps_of_a_long_scan_in_python():
    steps = []

    def model(m, x, y):
        b = m.param("b", D.Normal(0, 1))
        series = cn.scan(
            lambda level, each: steps.append(1) or (b * level + each, level), torch.zeros(()), x / x.max()
        )[1]
        m.observe("y", D.Normal(m.record("mean", series), 1), y)

    x = torch.arange(20_001.0).double()
    fit = with_draws(model, {"x": x, "y": x}, b=column(0.5, 0.5)[None])
    found = cn.predict(model, fit, {"x": column(4e4, 2e4, 0)})
    torch.testing.assert_close(found["mean"][0, 0], column(0, 2, 2))
    assert len(steps) < len(x) / 4


def test_the_checks_see_the_late_rows_of_a_long_scan():
    def model(m, x, y):
        b = m.param("b", D.Normal(0, 1))
        m.observe("y", D.Normal(filtered(Columns(b=b), x.flip(0).cumsum(0).flip(0)), 1), y)

    x = (torch.arange(5000) >= 2000).double()  # The first rows alone have nothing still to come.
    fit = with_draws(model, {"x": x, "y": x}, b=column(0.5, 0.5)[None])
    with pytest.raises(ValueError, match="would depend on its companions"):
        cn.predict(model, fit, {"x": column(1, 0, 1)})


def decay(d, start=1.0):
    return cn.odeint(lambda t, level: -d.b * level, start, d.x)


@pytest.fixture(scope="module")
def slow_decay():
    """With a rate near 1, nothing would be left at these times to compare."""
    return without_sums(with_draws(of_mean(lambda d: d.x), OLD | {"x": 1e4 * X}, b=column(1e-4, 2e-4)[None]))


AROUND_AN_ODE = {
    "what is still to come": lambda d: decay(d).flip(0).cumsum(0).flip(0),
    "a small effect in kelvin": lambda d: 300 + decay(d) + (d.x[:, None] - d.x).abs().mean(1) / 1e5,
    "a small effect on the start": lambda d: decay(
        d, 300 + cn.scan(lambda s, x: (s + d.b * x / 100, None), 0.0, d.x)[0]
    ),
    "a norm of the solution": lambda d: torch.layer_norm(decay(d), d.x.shape),
    "a column from numpy": lambda d: decay(d) * torch.from_numpy(d.x.numpy()[::-1].cumsum()[::-1].copy()),
    "scaled times": lambda d: decay(Columns(d, x=1e4 * torch.layer_norm(d.x, d.x.shape))),
    "a start from the last carry": lambda d: decay(d, cn.scan(lambda s, x: (s + d.b * x, None), 0.0, d.x)[0]),
    "a mean in the slope": lambda d: cn.odeint(lambda t, level: -(d.b * d.x).mean() * level / 1e4, 1.0, d.x),
}


@pytest.mark.slow_except("what is still to come")
@pytest.mark.parametrize("name", AROUND_AN_ODE)
def test_the_checks_see_past_an_ode(slow_decay, name):
    with pytest.raises(ValueError, match="would depend on its companions"):
        cn.predict(of_mean(AROUND_AN_ODE[name]), slow_decay, NEW | {"x": 1e4 * column(2, 3, 5, 6)})


@pytest.mark.slow
def test_summaries_before_and_after_an_ode_keep_their_fitted_values(slow_decay):
    def mean(d):
        path = decay(d, d.x.mean())
        return path - path.mean()

    later = column(2, 3, 5, 6)
    found = cn.predict(of_mean(mean), slow_decay, NEW | {"x": 1e4 * later})["mean"][0, 0]
    torch.testing.assert_close(found, 1e4 * X.mean() * ((1 - later).exp() - (1 - X).exp().mean()), rtol=1e-4, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("rtol", [1e-6, 1e-3])
def test_the_error_of_the_solver_is_no_dependence_on_other_rows(slow_decay, rtol):
    def mean(d):
        def spring(t, y):
            return 20 * d.b * torch.stack([y[1], -y[0]])

        return cn.odeint(spring, column(1, 0), d.x, rtol=rtol)[:, 0]

    later = column(2, 3, 5, 6)
    found = cn.predict(of_mean(mean), slow_decay, NEW | {"x": 1e4 * later})["mean"][0, 0]
    torch.testing.assert_close(found, (20 * (later - 1)).cos(), rtol=0, atol=100 * rtol)


@pytest.mark.slow
def test_an_ode_of_data_alone_keeps_its_summaries(slow_decay):
    def mean(d):
        path = cn.odeint(lambda t, level: -level * (1 - (t < 0)) / d.x[0], 1.0, d.x)
        return 1e4 * d.b * (path - path.mean())

    later = column(2, 3, 5, 6)
    found = cn.predict(of_mean(mean), slow_decay, NEW | {"x": 1e4 * later})["mean"][0, 0]
    torch.testing.assert_close(found, (1 - later).exp() - (1 - X).exp().mean(), rtol=0, atol=1e-5)


def test_a_first_row_that_reaches_a_step_with_a_parameter_is_not_taken_afresh(fit):
    def filter_with(rate, d):
        return cn.scan(lambda level, x: (rate() * level + x,) * 2, 0.0, d.x)[1]

    def before(d, name="x"):
        rate = d.b / getattr(d, name)[0]
        return filter_with(lambda: rate, d)

    def inside(d):
        rates = d.b / d.x
        return filter_with(lambda: rates[0], d)

    assert_refused(fit, before, "A step of cn.scan")
    assert_refused(fit, inside, "A step of cn.scan")
    later = NEW | {"x": torch.cat([X[:2], NEW["x"][2:]])}
    found = cn.predict(of_mean(inside), fit, later)["mean"][0, 0, 1]
    assert found.item() == pytest.approx(fit["b"][0, 0] + X[1])
    b, x = fit["b"][0, 0], NEW["x"]
    for mean, first in (
        (lambda d: filter_with(lambda: d.b / d.x[0], d), X[0]),
        (lambda d: before(d, "dose"), NEW["dose"][0]),
    ):
        assert cn.predict(of_mean(mean), fit, NEW)["mean"][0, 0, 1].item() == pytest.approx(b / first * x[0] + x[1])


def without_data(fit):
    return remade(fit, inputs=None, groups={})


NEED_THE_FITTED_ROWS = {
    "mean": lambda d: d.x - d.x.mean(),
    "of parameters": lambda d: utility(d) / utility(d).mean(),
    "origin": lambda d: d.x - d.x[0],
    "len": lambda d: d.x / len(d.x),
    "number": lambda d: d.x - d.x.mean().item() / 2,
    "numpy": lambda d: torch.from_numpy(d.x.numpy() - d.x.numpy().mean()),
}


@pytest.mark.parametrize("name", NEED_THE_FITTED_ROWS)
@pytest.mark.parametrize("rows", [1, 4])
def test_a_fit_without_data_refuses_a_summary_of_other_rows(fit, name, rows):
    new = {key: each[:rows] for key, each in NEW.items()}
    assert_refused(without_data(fit), NEED_THE_FITTED_ROWS[name], "holds no data.*fit again", **new)


@pytest.mark.parametrize(
    "mean",
    [
        lambda d: 2.5 * d.x + d.dose[0],
        lambda d: d.y[0] + d.x.cumsum(0),
        lambda d: utility(d) / totals(d, utility(d)),
        lambda d: torch.from_numpy(np.log(d.x.numpy())),
    ],
)
def test_a_fit_without_data_predicts_what_needs_none(fit, mean):
    assert_predicts(without_data(fit), mean, lambda new, old: mean(new))


@pytest.mark.slow
def test_a_fit_without_data_knows_the_fitted_rows_by_their_density():
    def mean(d):
        return d.b * (d.x - d.x.mean())

    fit = without_data(cn.sample(of_mean(mean), OLD, chains=1, warmup=20, draws=3, seed=1, device="cpu"))
    with torch_settings(torch.float64):
        expected = torch.distributions.Normal(fit["mean"], 1).log_prob(OLD["y"])
    torch.testing.assert_close(cn.log_likelihood(of_mean(mean), fit, OLD)["y"], expected)
    assert_refused(fit, mean, "holds no data", **OLD | {"x": X**2, "g": G})


def standardised(x, by, axis):
    return (x - by.mean(axis, keepdim=True)) / by.std(axis, keepdim=True)


# The mean, from the data, those whose summaries it uses and `b`; and the shapes of `x`, `y` and `b`.
LAYOUTS = {
    "features first": (lambda x, by, b: b @ standardised(x, by, 1), (3, 8), (8,), (3,)),
    "square": (lambda x, by, b: b[0] * (x[0] - by[0].mean()) + b[1] * x[1], (4, 4), (4,), (2,)),
    "square, rows first": (lambda x, by, b: standardised(x, by, 0) @ b, (4, 4), (4,), (4,)),
    "each row's own features": (lambda x, by, b: b @ standardised(x, x, 0), (8, 3), (3,), (8,)),
    "outcomes first": (lambda x, by, b: b @ standardised(x, by, 1), (3, 8), (2, 8), (2, 3)),
    "shared times": (lambda x, by, b: b * (x - by.mean()), (3,), (8, 3), (8, 1)),
    "a shared origin": (lambda x, by, b: b * (x - by[0]), (3,), (8, 3), ()),
    "shares of the columns": (lambda x, by, b: (b * x).softmax(0), (3,), (8, 3), ()),
    "shares of many columns": (lambda x, by, b: (u := (b * x).exp()) / u.sum(), (8,), (3, 8), ()),
    "settings as many as the columns": (lambda x, by, b: b * x[0] + x[1], (2,), (8, 2), (2,)),
}


def in_layout(mean, x_shape, y_shape, b_shape):
    def model(m, x, y):
        m.observe("y", D.Normal(m.record("mean", mean(x, x, m.param("b", D.Normal(0, 1), shape=b_shape))), 1), y)

    old, new, b = normals(*x_shape), 3 + 2 * normals(*x_shape, seed=1), normals(1, 2, *b_shape, seed=2)
    fit = with_draws(model, {"x": old, "y": normals(*y_shape)}, b=b)
    found = cn.predict(model, fit, {"x": new}, device="cpu")
    assert found["y"].shape[2:] == y_shape
    return found["mean"][0, 0], mean(new, old, b[0, 0])


@pytest.mark.slow_except("features first", "shared times")
@pytest.mark.parametrize("name", LAYOUTS)
def test_new_values_of_the_fitted_shape_have_their_rows_where_the_outcome_has(name):
    torch.testing.assert_close(*in_layout(*LAYOUTS[name]))


@pytest.mark.slow
def test_a_predictor_of_columns_that_have_parameters_is_not_summarised_afresh():
    with pytest.raises(ValueError, match="seems to have a value for each level"):
        in_layout(lambda x, by, b: b * (x - by.mean()), (3,), (8, 3), (3,))


def test_times_as_many_as_the_fitted_series_are_not_summarised_afresh():
    def model(m, u, t, y):
        m.observe("y", D.Normal(m.param("b", D.Normal(0, 1)) * (u[:, None] + t - t.mean()), 1), y)

    fit = with_draws(model, {"u": normals(4), "t": column(0, 1, 2, 3), "y": normals(4, 4)}, b=normals(1, 2))
    with pytest.raises(ValueError, match="sums up an array that has changed"):
        cn.predict(model, fit, {"u": column(1, 2), "t": column(4, 5, 6, 7)})


@pytest.mark.parametrize("rows", [3, len(X)])
def test_a_softmax_over_pairs_of_rows_is_refused_by_name(fit, rows):
    def smoothed(d):
        return (-((d.b * (d.x[:, None] - d.x)) ** 2)).softmax(1) @ d.x

    with pytest.raises(ValueError, match="would depend on its companions"):
        cn.predict(of_mean(smoothed), fit, {name: each[:rows] for name, each in OLD.items()} | {"x": X[:rows] ** 2})

"""A row's prediction does not depend on the rows that come with it."""

import math

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch

import cobnut as cn
from cobnut import distributions as D
from cobnut._density.traced import TracedModel
from cobnut._inference.run.attach_data import attach_data
from cobnut._model.running import torch_settings
from cobnut._prediction import fitted
from cobnut._prediction.new_data import bind
from cobnut._prediction.replay.replay import Replay
from cobnut._results.fit import Fit, contents_of
from tests.prediction.test_predict import normals, with_draws, without_sums
from tests.results.builders import make_fit
from tests.statistics import assert_distributed

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.usefixtures("explicit_odes")]

X = torch.linspace(1, 4, 12, dtype=torch.float64) ** 2  # In order, which hides ranks and minima from a careless check.
G = torch.arange(12) % 3
OLD = {"x": X, "g": G, "y": X.sin()}
NEW_X, NEW_G = torch.tensor([30.0, 2.5, 7.0], dtype=torch.float64), torch.tensor([2, 2, 0])


@pytest.fixture(scope="module")
def plain():
    """It remembers `OLD`, and has no sums, so it serves every model of `of_feature` with no compiling."""
    return without_sums(with_draws(of_feature(lambda x, g: x), OLD, b=normals(1, 2)))


def of_feature(feature):
    def model(m, x, g, y):
        m.observe("y", D.Normal(m.param("b", D.Normal(0, 1)) * m.record("feature", feature(x, g)), 1), y)

    return model


def feature_in(fit, feature, x, g):
    bound = bind(of_feature(feature), fit, {"x": x, "g": g, "y": g}, None)
    state = fitted.fitted_state(bound, fit)
    replay = state.replayed(Replay)
    state.check_rows(["y"])
    return replay.run.variables["feature"].value


def design(x):
    return torch.stack([x, x.sqrt()], 1)


def group_means(x, g):
    return torch.zeros(3, dtype=x.dtype).index_add(0, g, x) / g.bincount(minlength=3)


def group_means_in_place(x, g):
    totals, means = torch.zeros(3), torch.zeros(3)
    totals.index_add_(0, g, x)
    for level in range(3):
        means[level] = x[g == level].max()
    return (totals + means)[g]


def first_left_vector(x, g):
    centred = design(x) - design(x).mean(0)
    return torch.linalg.svd(centred, full_matrices=False).U[:, 0]


ACROSS_THE_ROWS = {
    "standardised": lambda x, g: (x - x.mean()) / x.std(),
    "std_mean": lambda x, g: (x - torch.std_mean(x)[1]) / torch.std_mean(x)[0],
    "columns": lambda x, g: (design(x) - design(x).mean(0, keepdim=True)).sum(1),
    "min and max": lambda x, g: (x - x.min()) / (x.max(0).values - x.min()),
    "group means": lambda x, g: x - group_means(x, g)[g],
    "in place": group_means_in_place,
    "knots": lambda x, g: (x[:, None] - x.quantile(torch.tensor([0.3, 0.6]))).relu().sum(1),
    "bins": lambda x, g: torch.bucketize(x, torch.linspace(x.min(), x.max(), 5)).double(),
    "origin": lambda x, g: (x - x[0]) / (x[-1] - x[0]),
    "baseline": lambda x, g: x / x[:5].mean(),
    "the row of the largest": lambda x, g: x - x[g.argmax()],
    "median by sorting": lambda x, g: x - x.sort().values[len(x) // 2],
    "len": lambda x, g: x - x.sum() / len(x) + math.log(x.shape[0]),
    "count": lambda x, g: x - x[g == 1].sum() / (g == 1).sum(),
    "a whole total": lambda x, g: x / g.sum().double().sqrt(),
    "first of each group": lambda x, g: x - torch.stack([x[g == level][0] for level in range(3)])[g],
    "filled": lambda x, g: torch.where(x > 9, x[0], x),
    "a scale": lambda x, g: D.Normal(x, len(x) ** 0.5).scale + D.Normal(x, x[0]).scale,
    "item": lambda x, g: (x - x.mean().item()) / float(x.std()),
    "numpy": lambda x, g: (x - x.numpy().min()) / np.std(x.numpy()),
    "numpy knots": lambda x, g: (x[:, None] - torch.from_numpy(np.quantile(x.numpy(), [0.3, 0.6]))).relu().sum(1),
    "a list": lambda x, g: x / max(x.tolist()),
    "a branch": lambda x, g: x / 10 if x.max() > 15 else x,
    "qr": lambda x, g: torch.linalg.qr(design(x)).Q[:, 1],
    "svd": first_left_vector,
    "whitened": lambda x, g: design(x) @ torch.linalg.inv(design(x).T @ design(x))[0],
    "softmax": lambda x, g: (x / 9).softmax(0) + torch.nn.functional.log_softmax(x, dim=-1),
    "normalize": lambda x, g: torch.nn.functional.normalize(x, dim=0),
    "codes": lambda x, g: torch.tensor([5.0, 7, 11])[(10 * g).unique(return_inverse=True)[1]],
    "frequencies": lambda x, g: g.unique(return_counts=True)[1][g].double(),
    "distribution function": lambda x, g: torch.searchsorted(x.sort().values, x) / len(x),
    "row by row in Python": lambda x, g: torch.stack([each - x.mean() for each in x]),
    "one_hot": lambda x, g: torch.nn.functional.one_hot(g)[:, -1].double(),
    "inside a scan": lambda x, g: cn.scan(lambda carry, each: (carry, each - x.mean()), 0.0, x)[1],
}


@pytest.mark.slow_except("one")
@pytest.mark.parametrize("name", ACROSS_THE_ROWS)
@pytest.mark.parametrize("rows", [[7], [9, 4] * 6], ids=["one", "as many"])
def test_fitted_rows_keep_their_values_in_other_company(plain, name, rows):
    feature = ACROSS_THE_ROWS[name]
    with torch_settings(torch.float64):
        expected = feature(X, G)[rows]
    torch.testing.assert_close(feature_in(plain, feature, X[rows], G[rows]), expected)


def by_python_recurrence(x, g):
    found = [0.5 * x[0]]
    for row in range(1, len(x)):
        found.append(0.5 * found[-1] + x[row - 1])
    return torch.stack(found)


def in_order_of_time(x, g):
    order = x.argsort()
    return x[order].cumsum(0)[order.argsort()]


ALONG_THE_ROWS = {
    "sums of a row": lambda x, g: design(x).sum(1) + design(x).softmax(1)[:, 0] + design(x).max(1).values,
    "lag": lambda x, g: torch.cat([x[:1], x[:-1]]),
    "rolled": lambda x, g: x.roll(1),
    "lag by where": lambda x, g: torch.where(torch.arange(len(x)) == 0, x[0], x.roll(1)),
    "lag by index": lambda x, g: x[(torch.arange(len(x)) - 1).clamp(0, len(x) - 1)],
    "differences": lambda x, g: x.diff(prepend=x[:1]),
    "centred window": lambda x, g: torch.nn.functional.pad(x, (1, 1)).unfold(0, 3, 1).mean(1),
    "cumsum": lambda x, g: x.cumsum(0) / torch.arange(1, len(x) + 1),
    "scan": lambda x, g: cn.scan(lambda carry, each: (0.5 * carry + each, carry), 2 * x[0], x)[1],
    "vmap": lambda x, g: torch.vmap(lambda row: row.sum() * 2.0)(design(x)),
    "Python's loop": by_python_recurrence,
    "sorted and put back": in_order_of_time,
    "numpy by row": lambda x, g: torch.from_numpy(np.log(x.numpy()).cumsum()),
    "masked": lambda x, g: torch.zeros(len(x)).masked_scatter(g == 2, x[g == 2]),
    "a grid of distinct values": lambda x, g: (lambda grid, back: grid.log()[back])(*x.unique(return_inverse=True)),
    "blanks": lambda x, g: x.nan_to_num(1) if x.isnan().any() else x,
}


@pytest.mark.parametrize("name", ALONG_THE_ROWS)
@pytest.mark.parametrize("times", [1, 4])
def test_lags_and_recurrences_are_of_the_new_rows(plain, name, times):
    x, g = NEW_X.repeat(times), NEW_G.repeat(times)
    x[0] = math.nan if name == "blanks" else x[0]
    with torch_settings(torch.float64):
        expected = ALONG_THE_ROWS[name](x, g)
    torch.testing.assert_close(feature_in(plain, ALONG_THE_ROWS[name], x, g), expected)


CANNOT_BE_FROZEN = {
    "ranks": lambda x, g: x.argsort().argsort() / 12,
    "ranks, cast": lambda x, g: x.argsort().argsort().double(),
    "ranks by pairs": lambda x, g: (x[:, None] > x).sum(1).double(),
    "ranks by scipy": lambda x, g: torch.tensor(scipy.stats.rankdata(x.numpy())),
    "all in numpy": lambda x, g: torch.from_numpy(x.numpy() - x.numpy().min()),
    "clipped in numpy": lambda x, g: torch.from_numpy(x.numpy().clip(None, np.quantile(x.numpy(), 0.9))),
    "what is still to come": lambda x, g: x.flip(0).cumsum(0).flip(0),
    "ranks, written": lambda x, g: torch.zeros(len(x)).scatter(0, x.argsort(), torch.arange(len(x)) * 1.0),
    "codes by pandas": lambda x, g: torch.tensor(pd.factorize(g.numpy())[0]),
    "origin in numpy": lambda x, g: torch.tensor(x.numpy() - x.numpy()[0]),
    "a branch in numpy": lambda x, g: x / 9 if x.numpy().max() > 20 else x,
    "pseudoinverse": lambda x, g: torch.linalg.pinv(design(x))[0],
}


@pytest.mark.parametrize("name", CANNOT_BE_FROZEN)
def test_what_cannot_be_frozen_is_refused(plain, name):
    with pytest.raises(ValueError, match=r"(?s)m.constant.*test_row_independence.py, line"):
        cn.predict(of_feature(CANNOT_BE_FROZEN[name]), plain, {"x": NEW_X, "g": NEW_G})


def centred_where_present(x, g):
    found = torch.zeros_like(x)
    for level in range(3):
        if (g == level).sum() > 0:
            found[g == level] = x[g == level] - x[g == level].mean()
    return found


FORKS = {
    "few rows": (lambda x, g: x - x.mean() if len(x) > 4 else x, NEW_X, NEW_G),
    "many rows": (lambda x, g: x.log() if len(x) > 20 else x, X.repeat(2), G.repeat(2)),
    "blanks": (lambda x, g: x.nan_to_num(x.nanmean()) if x.isnan().any() else x, (NEW_X - 3).sqrt(), NEW_G),
    "absent groups": (centred_where_present, NEW_X, NEW_G),
}


@pytest.mark.parametrize("name", FORKS)
def test_a_path_that_depends_on_the_company_is_refused(plain, name):
    feature, x, g = FORKS[name]
    with pytest.raises(ValueError, match=r"(?s)another path.*torch.where.*test_row_independence.py, line"):
        cn.predict(of_feature(feature), plain, {"x": x, "g": g})


@pytest.mark.parametrize("g", [NEW_G, torch.tensor([2, 0, 1])], ids=["fewer", "in another order"])
def test_a_loop_over_the_groups_at_hand_is_allowed(plain, g):
    def by_present_groups(x, g):
        return sum((level + 1.0) * x.where(g == level, 0.0) for level in dict.fromkeys(g.tolist()))

    torch.testing.assert_close(feature_in(plain, by_present_groups, NEW_X, g), (g + 1) * NEW_X)


PANELS = {
    "down the panel": (lambda x, old: x.view(4, 3) - old.view(4, 3).mean(0)),
    "both axes": (lambda x, old: x.view(4, 3) / old.view(4, 3).std((0, 1), keepdim=True)),
    "product": (lambda x, old: x.view(4, 3) / (old @ old)),
    "within a block": (lambda x, old: x.view(4, 3) - x.view(4, 3).logsumexp(1, keepdim=True)),
}


@pytest.mark.parametrize("name", PANELS)
def test_a_panel_of_a_fixed_size_keeps_its_summaries(plain, name):
    found = feature_in(plain, lambda x, g: PANELS[name](x, x).flatten(), X.sqrt(), G)
    torch.testing.assert_close(found, PANELS[name](X.sqrt(), X).flatten())


def test_a_panel_of_a_fixed_size_is_replayed_too(plain):
    with pytest.raises(ValueError, match="would depend on its companions"):
        feature_in(plain, lambda x, g: torch.layer_norm(x.view(4, 3), (4, 3)).flatten(), X.sqrt(), G)


def test_a_count_of_blocks_follows_the_rows():
    def model(m, J, T, x, y):
        feature = m.record("feature", x.view(J, T) - x.view(J, T).mean(0))
        m.observe("y", D.Normal(m.param("b", D.Normal(0, 1)) * feature.flatten(), 1), y)

    fit = with_draws(model, OLD | {"J": 4, "T": 3}, b=normals(1, 2))
    found = cn.predict(model, fit, {"J": 1, "T": 3, "x": NEW_X})["feature"]
    torch.testing.assert_close(found[0, 0, 0], NEW_X - X.view(4, 3).mean(0))


def test_a_setting_that_changes_in_step_with_the_rows_is_no_count():
    def model(m, dose, x, y):
        m.observe("y", D.Normal(m.param("b", D.Normal(0, 1)) * m.record("feature", dose * x), 1), y)

    fit = with_draws(model, OLD | {"dose": 4}, b=normals(1, 2))
    torch.testing.assert_close(cn.predict(model, fit, {"dose": 1, "x": NEW_X})["feature"][0, 0], NEW_X)


@pytest.mark.slow
def test_a_prior_that_needs_an_absent_outcome_says_so():
    def model(m, x, y):
        m.observe("y", D.Normal(m.record("mean", m.param("a", D.Normal(y.mean(), 1)) + x), 1), y)

    with pytest.raises(ValueError, match=r"The data lack 'y'.*may be all blank"):
        cn.predict(model, with_draws(model, OLD, a=normals(1, 2)), {"x": NEW_X})


@pytest.mark.parametrize("unseen", [1, 25])
def test_codes_are_not_made_for_unseen_values(plain, unseen):
    with pytest.raises(ValueError, match=rf"from data 'x'.*has not seen \[{unseen}.5\]"):
        table = torch.arange(12.0)
        feature_in(plain, lambda x, g: table[x.unique(return_inverse=True)[1]], torch.tensor([unseen + 0.5]), G[:1])


@pytest.mark.slow
def test_summaries_of_parameters_are_those_of_each_draw(device):
    def model(m, x, y):
        curve = (m.param("b", D.Normal(0, 1)) * x / 9).exp()
        mean = m.record("mean", curve - curve.mean() + curve / curve[0] + curve.softmax(0))
        m.record("centre", x.mean() * 1)
        m.observe("y", D.Normal(mean, x.std()), y)

    fit = with_draws(model, OLD, device, b=normals(2, 3) / 3)
    old, new = ((fit["b"].cpu()[..., None] * x / 9).exp() for x in (X, NEW_X))
    mean = new - old.mean(-1, True) + new / old[..., :1] + (new - old.logsumexp(-1, True)).exp()
    found = cn.predict(model, fit, {"x": NEW_X})
    torch.testing.assert_close(found["mean"].cpu(), mean)
    assert (found["centre"] == X.mean().item()).all()
    rows = cn.log_likelihood(model, fit, {"x": NEW_X, "y": NEW_X})["y"].cpu()
    torch.testing.assert_close(rows, torch.distributions.Normal(mean, X.std()).log_prob(NEW_X))


@pytest.mark.slow
def test_a_total_that_feeds_no_row_is_of_the_new_rows():
    def model(m, x, y):
        b = m.param("b", D.Normal(0, 1))
        mean = b * (x - x.mean())
        m.record("weighted", (mean * x / x.sum()).sum() + mean.sum() / len(x))
        m.observe("y", D.Normal(mean, 1), y)
        m.observe("average", D.Normal(b, 1 / math.sqrt(len(y))), y.mean())

    fit, new = with_draws(model, OLD, b=normals(1, 2)), {"x": NEW_X, "y": NEW_X}
    mean = fit["b"][..., None] * (NEW_X - X.mean())
    expected = (mean * NEW_X).sum(-1) / NEW_X.sum() + mean.mean(-1)
    torch.testing.assert_close(cn.predict(model, fit, new)["weighted"], expected)
    expected = torch.distributions.Normal(fit["b"], 3**-0.5).log_prob(NEW_X.mean())
    torch.testing.assert_close(cn.log_likelihood(model, fit, new)["average"], expected)


@pytest.mark.slow
def test_a_pyro_model_keeps_its_summaries():
    pyro = pytest.importorskip("pyro")
    from cobnut.integrations.pyro import from_pyro

    @from_pyro
    def model(x, y=None):
        b = pyro.sample("b", pyro.distributions.Normal(0.0, 1.0))
        with pyro.plate("rows", len(x)):
            mean = pyro.deterministic("mean", b * (x - x.mean()) / len(x), event_dim=0)
            pyro.sample("y", pyro.distributions.Bernoulli(logits=mean), obs=y)

    fit = with_draws(model, {"x": X, "y": G % 2}, b=normals(1, 2))
    found = cn.predict(model, fit, {"x": NEW_X})["mean"]
    torch.testing.assert_close(found, fit["b"][..., None] * (NEW_X - X.mean()) / 12)


def test_entries_without_rows_may_change():
    def model(m, N, x, power, dose, weights, y):
        feature = (x - x.sum() / N) ** power * float(dose) + weights.sum()
        m.observe("y", D.Normal(m.param("b", D.Normal(0, 1)) * m.record("feature", feature), 1), y)

    fit = with_draws(model, OLD | {"N": 12, "power": 1, "dose": 1.0, "weights": [1.0, 2]}, b=normals(1, 2))
    found = cn.predict(model, fit, {"N": 3, "x": NEW_X, "power": 2, "dose": 0.5, "weights": [3.0, 4]})
    torch.testing.assert_close(found["feature"][0, 0], (NEW_X - X.mean()) ** 2 / 2 + 7)


@pytest.mark.slow
def test_a_forecast_of_an_ode_goes_on_from_the_fitted_start():
    def model(m, x, y):
        rate = m.param("rate", D.Normal(0, 1))
        starts = [(torch.tensor(2.0), None), (torch.tensor(2.0), x[0]), (x[0], None)]
        levels = torch.stack([cn.odeint(lambda t, c: -rate * c, y0, x, t0=t0) for y0, t0 in starts], 1)
        m.observe("y", D.Normal(m.record("levels", levels).sum(1), 1), y)

    fit = make_fit({"rate": torch.tensor([[0.1]], dtype=torch.float64)})
    fit.stats.clear()
    traced = TracedModel(model, OLD, torch.float64)
    fit = Fit(attach_data(contents_of(fit), traced.bound, traced.usage))
    found = cn.predict(model, fit, {"x": [20.0, 30]})["levels"]
    expected = torch.tensor([2, 2, 20]) * (-0.1 * torch.tensor([[19.0, 19, 0], [29, 29, 10]])).exp()
    torch.testing.assert_close(found[0, 0], expected.double(), rtol=1e-4, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [12, 3])
def test_a_count_of_rows_ties_a_parameter_to_them_and_one_of_groups_does_not(rows):
    def model(m, N, J, x, g, y):
        by_group, by_row = (m.param(name, D.Normal(0, 1), shape=size) for name, size in (("a", J), ("z", N)))
        m.record("group", by_group[g])
        m.observe("y", D.Normal(by_group[g] + m.record("own", by_row) * x, 1), y)

    fit = with_draws(model, OLD | {"N": 12, "J": 12}, a=normals(1, 2000, 12), z=normals(1, 2000, 12) + 9)
    new = {"N": rows, "J": 12, "x": X[:rows] + 1, "g": G[:rows]}
    with pytest.raises(ValueError, match="'z' belongs to the fitted rows"):
        cn.predict(model, fit, new)
    found = cn.predict(model, fit, new, new_levels="sample", seed=1)
    assert torch.equal(found["group"], fit["a"][..., G[:rows]])
    assert_distributed(found["own"], scipy.stats.norm.cdf)


def kernel_root(x):
    return torch.linalg.cholesky((-(x[:, None] - x).abs() / 9).exp())


SERIES = {
    "walk": lambda z, x: z.cumsum(0),
    "scan": lambda z, x: cn.scan(lambda level, step: (0.9 * level + step, level), torch.zeros(()), z)[1],
    "process": lambda z, x: kernel_root(x) @ z,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SERIES)
def test_rows_after_a_latent_series_continue_it(name):
    def model(m, x, y):
        level = SERIES[name](m.param("z", D.Normal(0, 1), shape=len(x)), x)
        m.observe("y", D.Normal(m.record("level", level), 1), y)

    fit, later = with_draws(model, OLD, z=normals(1, 2000, 12) + 3), torch.tensor([17.0, 18], dtype=torch.float64)
    found = cn.predict(model, fit, {"x": torch.cat([X, later])}, new_levels="sample", seed=1)
    assert torch.equal(found["z"][..., :12], fit["z"])
    assert_distributed(found["z"][..., 12:], scipy.stats.norm.cdf)
    torch.testing.assert_close(found["level"][0, 0], SERIES[name](found["z"][0, 0], torch.cat([X, later])))
    with pytest.raises(ValueError, match=r"'z' carries over from row to row.*give the fitted rows and then"):
        cn.predict(model, fit, {"x": later}, new_levels="sample")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["walk", "scan"])
def test_a_series_that_is_sized_by_its_last_time_goes_on(name):
    def model(m, t, y):
        level = SERIES[name](m.param("z", D.Normal(0, 1), shape=int(t.max()) + 1), None)
        m.observe("y", D.Normal(m.record("level", level[t] + t / t.max()), 1), y)

    fit = with_draws(model, {"t": torch.arange(12) // 2, "y": X}, z=normals(1, 2000, 6) + 3)
    found = cn.predict(model, fit, {"t": [8]}, new_levels="sample", seed=1)
    assert torch.equal(found["z"][..., :6], fit["z"])
    assert_distributed(found["z"][..., 6:], scipy.stats.norm.cdf)
    torch.testing.assert_close(found["level"][0, 0, 0], SERIES[name](found["z"][0, 0], None)[8] + 8 / 5)
    with pytest.raises(ValueError, match='new_levels="sample"'):
        cn.predict(model, fit, {"t": [8]})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["walk", "scan", "no series"])
def test_a_series_over_dates_takes_only_the_next_ones(name):
    def model(m, day, y):
        level = SERIES.get(name, lambda z, x: z - z.mean())(m.param("z", D.Normal(0, 1), dims="day"), None)
        m.observe("y", D.Normal(m.record("level", level[day]), 1), y)

    days = pd.date_range("2024-01-01", periods=10, freq="MS")
    fit = with_draws(model, {"day": days[1:7].repeat(2), "y": X}, z=normals(1, 2, 6))
    found = cn.predict(model, fit, {"day": days[[8, 7]]}, new_levels="sample", seed=1)
    if name == "no series":
        assert cn.predict(model, fit, {"day": days[[0, 9]]}, new_levels="sample")["z"].shape == (1, 2, 8)
        return
    torch.testing.assert_close(found["level"][0, 0], SERIES[name](found["z"][0, 0], None)[[7, 6]])
    for stray in (0, 8):
        with pytest.raises(ValueError, match=f"{days[stray].date()} would be the step after 2024-07-01"):
            cn.predict(model, fit, {"day": days[[stray]]}, new_levels="sample")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prior", "cause"),
    [
        (lambda m, z: m.add(D.Normal(0, 1).log_prob(z.diff())), "m.add states"),
        (lambda m, z: m.observe("steps", D.Normal(0, 1), z.diff()), "observation 'steps' states"),
    ],
)
def test_new_elements_whose_prior_is_stated_elsewhere_are_refused(prior, cause):
    def by_row(m, x, y):
        prior(m, z := m.param("z", D.Normal(0, 99), shape=len(x)))
        m.observe("y", D.Normal(z, 1), y)

    def by_level(m, g, y):
        prior(m, z := m.param("z", D.Normal(0, 99), dims="g"))
        m.observe("y", D.Normal(z[g], 1), y)

    with pytest.raises(ValueError, match=f"'z' belongs to the fitted rows.*since {cause}"):
        cn.predict(by_row, with_draws(by_row, OLD, z=normals(1, 2, 12)), {"x": [*X, 20.0]}, new_levels="sample")
    fit = with_draws(by_level, {"g": list("abcc"), "y": X[:4]}, z=normals(1, 2, 3))
    with pytest.raises(ValueError, match=f"'z' cannot be drawn for a new 'g', since {cause}"):
        cn.predict(by_level, fit, {"g": ["d"]}, new_levels="sample")


def of_levels(effect):
    def model(m, g, x, y):
        z = m.param("z", D.Normal(0, 1), dims="g")
        m.add(D.Normal(z[g], 9).log_prob(x))  # A likelihood, which does not bear on a new level.
        m.observe("y", D.Normal(m.record("effect", effect(z, g, x)), 1), y)

    fit = with_draws(model, OLD | {"g": list("abc") * 4}, z=normals(1, 5, 3))
    return fit, lambda: cn.predict(model, fit, {"g": ["d", "a"], "x": X[:2], "y": X[:2]}, new_levels="sample")


@pytest.mark.slow
def test_a_new_level_moves_no_old_one():
    fit, predict = of_levels(lambda z, g, x: (z - z.sum() / len(z))[g] / z.std())
    found, old = predict(), fit["z"]
    torch.testing.assert_close(
        found["effect"], (found["z"][..., [3, 0]] - old.mean(-1, True)) / old.std(-1, keepdim=True)
    )
    with pytest.raises(ValueError, match="A new level of 'z' would change 'effect'"):
        of_levels(lambda z, g, x: z.softmax(0)[g])[1]()
    with pytest.raises(ValueError, match="a new level has no fitted rows"):
        of_levels(lambda z, g, x: (z + torch.zeros(len(z)).index_add(0, g, x))[g])[1]()


@pytest.mark.slow
def test_a_frames_columns_go_by_name(tmp_path):
    def model(m, X, y):
        m.observe("y", D.Normal(m.record("mean", X @ m.param("b", D.Normal(0, 1), shape=2)), 1), y)

    with_draws(model, {"X": pd.DataFrame({"u": X, "v": -X}), "y": X}, b=normals(1, 2, 2)).save(tmp_path / "fit.nc")
    fit = cn.load(tmp_path / "fit.nc")
    for new in (pd.DataFrame({"v": [0.0], "u": [1.0]}), np.array([[1.0, 0]]), pd.DataFrame([[1.0, 0]])):
        assert torch.equal(cn.predict(model, fit, {"X": new})["mean"], fit["b"][..., :1])
    with pytest.raises(ValueError, match=r"columns \['u', 'v'\], and now lacks \['v'\]"):
        cn.predict(model, fit, {"X": pd.DataFrame({"u": [0.0], "w": [1.0]})})


@pytest.mark.slow
def test_a_changed_closure_is_refused_wherever_it_acts():
    outside = dict.fromkeys(["prior", "mean", "late in a loop", "record"], 1.0)

    def model(m, x, y):
        b = m.param("b", D.Normal(0, outside["prior"]))
        path = cn.scan(lambda level, each: (b * outside["late in a loop"] * each / 9, level), b, x)[1]
        m.record("scaled", b * outside["record"])
        m.observe("y", D.Normal(path + outside["mean"], 1), y)

    def records_more(m, x, y):
        model(m, x, y)
        m.record("twice", 2 * x)

    fit = cn.sample(model, OLD, chains=1, warmup=30, draws=3, seed=1, device="cpu")
    assert "twice" in cn.predict(records_more, fit, {"x": NEW_X})
    for key in outside:
        outside[key] = 3.0
        for call, data in ((cn.predict, {"x": NEW_X}), (cn.log_likelihood, None)):
            with pytest.raises(ValueError, match="not the model that was fitted"):
                call(model, fit, data)
        outside[key] = 1.0


def test_each_use_of_a_seed_has_its_own_stream():
    def model(m, y):
        m.observe("y", D.Normal(m.param("mu", D.Normal(0, 1)), 1), y)

    data = {"y": [0.0]}
    prior, normal = cn.sample_prior(model, data, draws=4000, seed=1), cn.laplace(model, data, seed=1, device="cpu")
    noises = [cn.predict(model, fit, data, seed=1)["y"][..., 0] - fit["mu"] for fit in (prior, normal)]
    users = torch.from_numpy(np.random.default_rng(1).standard_normal((1, 4000)))
    correlations = torch.cat([prior["mu"], normal["mu"], noises[0], users]).corrcoef() - torch.eye(4)
    assert correlations.abs().max() < 0.1  # Six standard errors. A shared stream gives 1.

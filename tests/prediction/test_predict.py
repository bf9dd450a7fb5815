import dataclasses
import math
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from scipy import stats

import cobnut as cn
from cobnut import distributions as D
from cobnut._results.fit import contents_of
from tests.devices import needs_cuda
from tests.results.builders import assert_same_fit, make_fit, remade
from tests.statistics import THRESHOLD, assert_distributed

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

X = np.linspace(0, 3, 12)
ROWS = pd.DataFrame({"shop": list("bca") * 4, "x": X, "y": np.sin(7 * X) + X})
NEW = pd.DataFrame({"shop": ["c", "c", "a"], "x": [10.0, 11.0, 12.0]})


def shops(m, shop, x, y):
    mu, tau = m.param("mu", D.Normal(0, 1)), m.param("tau", D.HalfNormal(1))
    level = m.param("level", D.Normal(mu, tau), dims="shop")
    slope = m.param("slope", D.Normal(0, 1))
    mean = m.record("mean", level[shop] + slope * (x - m.constant("centre", x.mean())))
    m.observe("y", D.Normal(mean, 0.5), y)


def with_draws(model, data, device="cpu", **draws):
    """A fit whose draws are known exactly."""
    fit = contents_of(cn.sample(model, data, chains=1, warmup=0, draws=1, seed=1, device="cpu"))
    known = make_fit({name: value.to(device) for name, value in draws.items()}, dims=fit.dims, coords=fit.coords)
    return remade(known, groups=fit.groups, inputs=fit.inputs)


def without_sums(fit):
    """It takes any model with the same parameters for the fitted one."""
    return remade(fit, inputs=dataclasses.replace(contents_of(fit).inputs, sums={}))


def normals(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


@pytest.fixture
def fit(device):
    draws = {"mu": normals(2, 4000), "tau": normals(2, 4000, seed=1).exp(), "slope": normals(2, 4000, seed=2)}
    return with_draws(shops, ROWS, device, **draws, level=normals(2, 4000, 3, seed=3))


@pytest.fixture(scope="module")
def small():
    return cn.sample(shops, ROWS, chains=2, warmup=50, draws=20, seed=1, device="cpu")


def normal_mean(m, y):
    m.observe("y", D.Normal(m.param("mu", D.Normal(1, 2)), 0.5), y)


def test_the_normal_predictive_has_its_closed_form(device):
    y = torch.tensor([0.3, 1.1, 0.2])
    fit = cn.sample(normal_mean, {"y": y}, chains=64, warmup=200, draws=5000, thin=5, seed=1, device=device)
    variance = 1 / (1 / 4 + 3 / 0.25)
    centre, scale = variance * (1 / 4 + y.sum().item() / 0.25), math.sqrt(variance + 0.25)
    draws = cn.predict(normal_mean, fit, seed=1)["y"]
    assert draws.shape == (64, 1000, 3) and draws.device.type == device
    assert_distributed(draws[..., 1], stats.norm(centre, scale).cdf)
    assert torch.corrcoef(draws.view(-1, 3).T)[0, 1].item() == pytest.approx(variance / scale**2, abs=0.02)
    with pytest.raises(AssertionError):  # As if the posterior's own spread were left out.
        assert_distributed(draws[..., 1], stats.norm(centre, 0.5).cdf)
    rows = cn.log_likelihood(normal_mean, fit)["y"].cpu()
    np.testing.assert_allclose(rows, stats.norm(fit["mu"].cpu()[..., None], 0.5).logpdf(y.double()), rtol=1e-12)
    held_out = cn.log_likelihood(normal_mean, fit, {"y": [1.0]})["y"].exp().mean().item()
    assert held_out == pytest.approx(stats.norm(centre, scale).pdf(1.0), rel=0.01)


@pytest.mark.slow
def test_the_poisson_predictive_is_negative_binomial(device):
    def counts(m, y):
        m.observe("y", D.Poisson(m.param("rate", D.Gamma(2, 1))), y)

    fit = cn.sample(counts, {"y": [3, 6]}, chains=64, warmup=200, draws=5000, thin=10, seed=1, device=device)
    draws = cn.predict(counts, fit, seed=1)["y"][..., 0]
    assert draws.dtype == torch.int64 and fit.to_xarray()["observed_data"]["y"].dtype == np.int64

    def p_value(law):
        expected = np.append(law.pmf(range(12)), law.sf(11)) * draws.numel()
        return stats.chisquare(draws.clamp(max=12).flatten().bincount().cpu(), expected).pvalue

    assert p_value(stats.nbinom(11, 3 / 4)) > THRESHOLD > p_value(stats.poisson(11 / 3))


def test_new_rows_use_the_fits_codes_and_constants(fit):
    predicted = cn.predict(shops, fit, NEW, seed=1)
    centred = torch.tensor(NEW.x - X.mean()).to(fit["mu"].device)
    torch.testing.assert_close(predicted["mean"], fit["level"][..., [2, 2, 0]] + fit["slope"][..., None] * centred)
    assert_distributed(predicted["y"] - predicted["mean"], stats.norm(0, 0.5).cdf)
    assert list(predicted) == ["mean", "y"]


def test_a_new_group_is_drawn_from_its_prior_given_each_draw(fit):
    rows = pd.DataFrame({"shop": ["z", "a", "z", "d"], "x": X.mean()})
    with pytest.raises(ValueError, match=r"'shop' has \['d', 'z'\].*new_levels=\"sample\""):
        cn.predict(shops, fit, rows)
    predicted = cn.predict(shops, fit, rows, new_levels="sample", seed=1)
    assert predicted.coords["shop"] == ["a", "b", "c", "d", "z"] and fit.coords["shop"] == ["a", "b", "c"]
    assert torch.equal(predicted["level"][..., :3], fit["level"])
    torch.testing.assert_close(predicted["mean"], predicted["level"][..., [4, 0, 4, 3]])
    standard = (predicted["level"][..., 3:] - fit["mu"][..., None]) / fit["tau"][..., None]
    assert_distributed(standard.sum(-1) / math.sqrt(2), stats.norm.cdf)
    with pytest.raises(AssertionError):
        assert_distributed(predicted["level"][..., 3], stats.norm.cdf)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("declare", "cause"),
    [
        (lambda m: m.param("z", dims="shop"), "no prior"),
        (lambda m: m.param("z", D.Normal(0, 1), dims="shop", support=cn.constraints.sum_to_zero), "ties its elements"),
    ],
)
def test_a_group_that_has_no_prior_of_its_own(declare, cause):
    def model(m, shop, y):
        m.observe("y", D.Normal(declare(m)[shop], 1), y)

    fit = with_draws(model, ROWS, z=normals(1, 2, 3))
    with pytest.raises(ValueError, match=f"'z' cannot be drawn for a new 'shop', since .*{cause}"):
        cn.predict(model, fit, {"shop": ["q"]}, new_levels="sample")


@pytest.mark.slow
def test_indices_from_one_and_numbers_as_labels_are_remembered(tmp_path):
    def model(m, level, code, y):
        a, b = m.param("a", D.Normal(0, 1), shape=m.constant("n", int(level.max()) + 1)), m.param("b", dims="code")
        m.observe("y", D.Normal(m.record("mean", a[level] + b[code]), 1), y)

    data = cn.Data({"level": [1, 3, 2], "code": [70, 50, 70], "y": [0, 1, 2]}, one_based="level", factors="code")
    with_draws(model, data, a=normals(1, 2, 3), b=normals(1, 2, 2, seed=1)).save(tmp_path / "fit.nc")
    fit = cn.load(tmp_path / "fit.nc")
    (tmp_path / "new.csv").write_text("Level;Code\n2;70\n")
    torch.testing.assert_close(
        cn.predict(model, fit, tmp_path / "new.csv")["mean"], fit["a"][..., 1:2] + fit["b"][..., 1:]
    )
    torch.testing.assert_close(cn.predict(model, fit)["mean"], fit["a"][..., [0, 2, 1]] + fit["b"][..., [1, 0, 1]])
    from_zero = cn.predict(model, fit, cn.Data({"level": [0], "code": [50]}, zero_based="level"))
    torch.testing.assert_close(from_zero["mean"], fit["a"][..., :1] + fit["b"][..., :1])


@pytest.mark.parametrize("is_female", [lambda sex: sex == "female", lambda sex: sex == 0, lambda sex: sex < 1])
def test_a_label_that_is_only_compared_cannot_be_new(is_female):
    def model(m, shop, sex, y):
        a, b = m.param("a", D.Normal(0, 1), dims="shop"), m.param("b", D.Normal(0, 1))
        m.observe("y", D.Normal(a[shop] + b * is_female(sex) + b * (shop == "p"), 1), y)

    data = {"shop": ["p", "q"], "sex": ["female", "male"], "y": [0.0, 1.0]}
    fit = with_draws(model, data, a=normals(1, 2, 2), b=normals(1, 2))
    for new_levels in ("error", "sample"):
        with pytest.raises(ValueError, match=r"'sex' has \['F'\].*only compares") as caught:
            cn.predict(model, fit, {"shop": ["p"], "sex": ["F"]}, new_levels=new_levels)
        assert "new_levels" not in str(caught.value)
    with pytest.raises(ValueError, match=r"'shop' has \['r'\].*new_levels="):
        cn.predict(model, fit, {"shop": ["r"], "sex": ["male"]})


@pytest.mark.slow
def test_results_join_the_tree_and_survive_a_file(small, tmp_path):
    fit = pickle.loads(pickle.dumps(small))
    results = [cn.predict(shops, fit, seed=1), cn.log_likelihood(shops, fit), cn.predict(shops, fit, NEW, seed=1)]
    expected = {"posterior", "sample_stats", "observed_data", "constant_data", "posterior_predictive", "log_likelihood"}
    assert set(fit.to_xarray().children) == expected | {"predictions", "predictions_constant_data"}
    np.testing.assert_array_equal(fit.to_xarray()["observed_data"]["y"], ROWS.y)
    assert list(results[0].to_xarray()["posterior_predictive"].data_vars) == ["y"]
    held_out = cn.log_likelihood(shops, fit, NEW.assign(y=1.0))
    assert (
        held_out.to_xarray()["observed_data"]["y"].size == 3 and fit.to_xarray()["log_likelihood"]["y"].shape[2] == 12
    )
    for each in (fit, *results, held_out, cn.sample_prior(shops, ROWS, draws=5)):
        each.save(tmp_path / "fit.nc")
        loaded = cn.load(tmp_path / "fit.nc")
        assert_same_fit(loaded, each)
        xr.testing.assert_identical(loaded.to_xarray(), each.to_xarray())
    fit.save(tmp_path / "fit.nc")
    assert torch.equal(cn.predict(shops, cn.load(tmp_path / "fit.nc"), NEW, seed=1)["y"], results[2]["y"])


def test_a_file_of_version_3_still_predicts():
    fit = cn.load(Path(__file__).with_name("version-3-with-data.nc"))
    assert {"log_likelihood", "posterior_predictive", "observed_data"} <= set(fit.to_xarray().children)
    saved = fit.to_xarray()["log_likelihood"]["y"].values
    np.testing.assert_allclose(cn.log_likelihood(shops, fit)["y"], saved)
    torch.testing.assert_close(cn.predict(shops, fit, ROWS[:2])["mean"], fit["mean"][..., :2])


def test_a_fit_from_before_data_were_kept():
    def model(m, shop, y):
        m.observe("y", D.Normal(m.record("mean", m.param("a", dims="shop")[shop]), 1), y)

    fit = make_fit({"a": normals(1, 2, 3)}, dims={"a": ("shop",)}, coords={"shop": ["a", "b", "c"]})
    assert torch.equal(cn.predict(model, fit, NEW)["mean"], fit["a"][..., [2, 2, 0]])
    with pytest.raises(ValueError, match="lack 'shop', 'y'"):
        cn.predict(model, fit)


@pytest.mark.slow
def test_rows_are_labelled_in_their_own_order():
    def model(m, shop, y):
        m.observe("y", D.Normal(m.param("a", D.Normal(0, 1), dims="shop")[shop], 1), y, dims="shop")

    fit = with_draws(model, ROWS[:3], a=normals(1, 2, 3))
    tree = cn.log_likelihood(model, fit).to_xarray()
    assert tree["observed_data"]["y"].sel(shop_row="a") == ROWS.y[2]
    np.testing.assert_allclose(
        tree["log_likelihood"]["y"].sel(shop_row="a"), stats.norm(fit["a"][..., 0]).logpdf(ROWS.y[2])
    )
    assert cn.predict(model, fit, NEW).summary().index.tolist() == ["y[c]", "y[c]", "y[a]"]


@pytest.mark.slow
def test_masked_rows_are_predicted_and_have_no_likelihood(device):
    def model(m, x, y):
        m.observe("y", D.Poisson((m.param("a", D.Normal(0, 1)) * x).exp()), y, mask=~(y + x).isnan())

    fit = with_draws(model, {"x": [1, 2, math.nan, 1], "y": [1, math.nan, 2, 0]}, device, a=normals(2, 50) / 9)
    with pytest.warns(UserWarning, match="100 of 400 values drawn for 'y' are NaN"):
        draws = cn.predict(model, fit, seed=1)["y"]
    cn.check()
    assert draws[..., 2].isnan().all() and draws[..., [0, 1, 3]].isfinite().all()
    rows = cn.log_likelihood(model, fit)["y"]
    assert (rows[..., 1:3] == 0).all() and (rows[..., [0, 3]] < 0).all()
    assert fit.to_xarray()["log_likelihood"]["y_dim_0"].values.tolist() == [0, 3]
    with pytest.raises(ValueError, match=r"(?s)lack 'y'.*all blank"):
        cn.predict(model, fit, {"x": [1.0]})


@pytest.mark.slow
def test_an_argument_out_of_range_on_new_rows(device):
    def model(m, x, y):
        m.observe("y", torch.distributions.Bernoulli(m.param("p", D.Beta(1, 1)) * x), y)

    fit = with_draws(model, {"x": [1.0], "y": [1]}, device, p=torch.tensor([[0.1, 0.9]], dtype=torch.float64))
    new = {"x": [1.0, 2.0], "y": [1, 1]}
    assert cn.predict(model, fit, new, seed=1)["y"].isnan().tolist() == [[[False, False], [False, True]]]
    assert cn.log_likelihood(model, fit, new)["y"].isinf().tolist() == [[[False, False], [False, True]]]


T = torch.distributions
LAWS = {
    "transformed": (lambda a: T.TransformedDistribution(T.Normal(a, 1), [T.ExpTransform().inv.inv]), stats.lognorm(1)),
    "a loop in its sampler": (lambda a: T.VonMises(a, 2.0), stats.vonmises(2)),
    "truncated": (lambda a: D.Truncated(D.Normal(a, 1), a, a + 1), stats.truncnorm(0, 1)),
    "censored": (lambda a: D.Censored(D.Normal(a, 2), right=torch.tensor(True)), stats.norm(0, 2)),
    "mixture": (
        lambda a: D.MixtureSameFamily(D.Categorical(torch.ones(2) / 2), D.Normal(torch.stack([a, a]), 1)),
        stats.norm(),
    ),
}


@pytest.mark.slow_except("transformed")
@pytest.mark.parametrize("name", LAWS)
def test_any_distribution_is_drawn(name, device):
    def model(m, y):
        m.observe("y", LAWS[name][0](m.param("a", D.Normal(0, 1)) * 1), y)

    fit = with_draws(model, {"y": [0.95] * 50}, device, a=torch.zeros(2, 100, dtype=torch.float64))
    assert_distributed(cn.predict(model, fit, seed=1)["y"], LAWS[name][1].cdf)


@pytest.mark.slow
def test_loops_networks_and_events(device):
    net = torch.nn.Linear(1, 1, bias=False)

    def model(m, t, y):
        rate = m.module("f", net, D.Normal(0, 1))(torch.ones(1))
        path = cn.odeint(lambda _, z: rate * z, torch.ones(1), t)
        total = cn.scan(lambda carry, x: (carry + x, carry + x), torch.zeros(1), path)[1]
        mean = torch.cat([path, total.sort(0).values], 1)
        m.observe("y", D.MultivariateNormal(mean, 1e-12 * torch.eye(2)), y)

    rate = normals(2, 3, 1, 1) / 2
    fit = with_draws(model, {"t": [0.0, 0.5], "y": np.ones((2, 2))}, device, **{"f.weight": rate})
    path = (rate[..., 0] * torch.tensor([0, 1, 2])).exp()
    found = cn.predict(model, fit, {"t": [0.0, 1.0, 2.0]}, seed=1)["y"].cpu()
    torch.testing.assert_close(found, torch.stack([path, path.cumsum(-1)], -1), rtol=1e-4, atol=1e-4)
    assert cn.log_likelihood(model, fit)["y"].shape == (2, 3, 2)


@pytest.mark.slow
def test_chunks_seeds_and_torchs_generator(fit, monkeypatch):
    whole, state = cn.log_likelihood(shops, fit)["y"], torch.get_rng_state()
    monkeypatch.setattr("cobnut._density.draws._CHUNK_VALUES", {"cpu": 50_000, "cuda": 50_000})
    assert torch.equal(cn.log_likelihood(shops, fit)["y"], whole)
    first, again, other = (cn.predict(shops, fit, seed=seed) for seed in (1, 1, 2**32 + 1))
    assert torch.equal(first["y"], again["y"]) and not torch.equal(first["y"], other["y"])
    assert (first["y"] - first["mean"]).unique().numel() == first["y"].numel()
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.slow
def test_two_factors_that_index_one_parameter():
    def teams(m, home, away, y):
        strength = m.param("strength", D.Normal(0, 10), dims="home")
        m.observe("y", D.Normal(m.record("lead", (2 * strength)[home] - strength[away]), 1), y)

    with pytest.raises(ValueError, match=r"'home', whose labels are \['a', 'b', 'c'\], by 'away'.*codes differ"):
        cn.compile(teams, {"home": list("abc"), "away": list("bcb"), "y": [0, 0, 0]})
    fit = with_draws(teams, {"home": list("abc"), "away": list("bca"), "y": [0, 0, 0]}, strength=normals(1, 9, 3))
    new = cn.predict(teams, fit, {"home": ["X"], "away": ["Y"]}, new_levels="sample")
    torch.testing.assert_close(new["lead"][..., 0], 2 * new["strength"][..., 3] - new["strength"][..., 4])


@pytest.mark.slow
def test_a_parameter_of_the_fitted_rows_is_not_lent_to_new_ones():
    def imputing(m, x, y):
        missing = m.param("missing", D.Normal(5, 1), shape=int(x.isnan().sum()))
        m.observe("y", D.Normal(m.record("filled", x.masked_scatter(x.isnan(), missing)), 1), y)

    fit = with_draws(imputing, {"x": [1, math.nan], "y": [1, 2]}, missing=normals(1, 9000, 1))
    new = {"x": [7, math.nan], "y": [0, 0]}
    for call in (cn.predict, cn.log_likelihood):
        with pytest.raises(ValueError, match="'missing' belongs to the fitted rows"):
            call(imputing, fit, new)
    assert_distributed(cn.predict(imputing, fit, new, new_levels="sample", seed=1)["filled"][..., 1], stats.norm(5).cdf)
    assert (cn.predict(imputing, fit, {"x": [7, 8]})["filled"] == torch.tensor([7, 8])).all()


@pytest.mark.slow
def test_new_rows_are_read_as_the_old_ones_were(tmp_path):
    def model(m, land, code, on, size, y, extra=0.0):
        a, b = m.param("a", dims="land"), m.param("b", dims="code")
        mean = a[land] + b[code] + 10 * ~on + size - m.constant("centre", size.mean()) + extra
        m.observe("y", D.Normal(m.record("mean", mean), 1), y)

    (tmp_path / "old.csv").write_text(
        "land;code;on;size;extra;y\nNA;02;true;1.000,5;0;1\nTRUE;x;false;2.999,5;0;1\nUS;x;false;2.000;0;1\n"
    )
    data = cn.Data(tmp_path / "old.csv", thousands=".", decimal=",", factors=["land", "code"])
    fit = with_draws(model, data, a=normals(1, 2, 3), b=normals(1, 2, 2, seed=1))
    for place, land in enumerate(["NA", "TRUE"]):
        (tmp_path / "new.csv").write_text(f"land,code,on,size,extra\n{land},2,0,3.000,0\n")
        expected = fit["a"][..., place] + fit["b"][..., 0] + 1010
        torch.testing.assert_close(cn.predict(model, fit, tmp_path / "new.csv")["mean"][..., 0], expected)
    with pytest.raises(ValueError, match="fitted with 'extra', which the new data lack"):
        cn.predict(model, fit, {"land": ["US"], "code": ["x"], "on": [True], "size": [1]})


def test_warnings_of_likely_mistakes(small):
    def other(m, shop, x, y):
        shops(m, shop, x * x, y)

    fit = pickle.loads(pickle.dumps(small))
    fit = remade(fit, groups={name: contents_of(fit).groups[name] for name in ("observed_data", "constant_data")})
    with pytest.raises(ValueError, match="not the model that was fitted: its observation 'y' has another density"):
        cn.log_likelihood(other, fit)
    with pytest.raises(ValueError, match=r"lacks the parameters \['tau', 'level', 'slope'\]"):
        cn.predict(normal_mean, fit)
    assert len(fit.to_xarray().children) == 4
    with pytest.warns(UserWarning, match="'A' is taken for a new 'shop', and not for 'a'"):
        cn.predict(shops, fit, NEW.assign(shop="A"), new_levels="sample")


@pytest.mark.slow
def test_an_array_by_level_may_list_new_ones_last_or_sorted():
    def model(m, shop, size, y):
        m.observe("y", D.Normal(m.param("a", D.Normal(0, 1), dims="shop")[shop] + m.record("own", size[shop]), 1), y)

    def own(size):
        return cn.predict(model, fit, {"shop": list("abc"), "size": size}, new_levels="sample")["own"][0, 0].tolist()

    fit = with_draws(model, {"shop": list("bcc"), "size": [2, 3], "y": [0, 0, 0]}, a=normals(1, 2, 2))
    assert own([1, 2, 3]) == own([2, 3, 1]) == [1, 2, 3]
    with pytest.raises(ValueError, match=r"its order is unknown. List them as \['b', 'c', 'a'\]"):
        own([3, 2, 1])


@pytest.mark.slow
def test_an_absent_outcome_has_the_new_rows():
    fit = with_draws(normal_mean, ROWS, mu=normals(1, 2))
    assert cn.predict(normal_mean, fit, NEW)["y"].shape == (1, 2, 3)


@pytest.mark.slow
@pytest.mark.parametrize("default", ["meta", pytest.param("cuda", marks=needs_cuda)])
def test_the_default_device_changes_nothing(default, tmp_path):
    options = {"seed": 1, "device": "cpu" if default == "meta" else "cuda"}
    with torch.device(default):
        fit = cn.sample(shops, ROWS, warmup=9, draws=9, store=tmp_path, **options)
        assert cn.predict(shops, fit, **options)["y"].isfinite().all()
        assert cn.log_likelihood(shops, fit)["y"].isfinite().all()
        assert cn.sample_prior(shops, ROWS, **options)["y"].isfinite().all()
        assert cn.laplace(normal_mean, ROWS, **options)["mu"].isfinite().all()
        assert len(cn.sample_many(normal_mean, ROWS, by="shop", warmup=9, draws=9, **options)) == 3


@pytest.mark.slow
def test_bad_input(small):
    def rows_of_their_own(m, y):
        m.observe("y", D.Normal(m.param("z", D.Normal(0, 1), shape=len(y)), 1), y)

    cases = {
        "takes 'x'": lambda: cn.predict(shops, small, NEW[["shop"]]),
        "takes 'y'": lambda: cn.log_likelihood(shops, small, NEW),
        "'x' holds the labels": lambda: cn.predict(shops, small, NEW.assign(x="far")),
        "new_levels='yes'": lambda: cn.predict(shops, small, NEW, new_levels="yes"),
        "seed=-1": lambda: cn.predict(shops, small, seed=-1),
        "leave out its rows": lambda: cn.log_likelihood(shops, small, NEW.assign(shop="q", y=1)),
        "no parameter 'level'": lambda: cn.predict(shops, with_draws(shops, ROWS, mu=normals(1, 2))),
        "'other' is not in the fit": lambda: cn.predict(lambda m: m.constant("other", 1), small),
        "depends on a parameter": lambda: cn.compile(lambda m: m.constant("c", m.param("a"))),
        "has no m.observe": lambda: cn.log_likelihood(lambda m: m.param("mu"), small),
        "holds predictions": lambda: cn.predict(shops, cn.predict(shops, small, NEW)),
        "takes none of the data": lambda: cn.predict(lambda m: None, small, NEW),
        "belongs to the fitted rows": lambda: cn.predict(
            rows_of_their_own, with_draws(rows_of_their_own, ROWS, z=normals(1, 2, 12)), {"y": [1.0]}
        ),
    }
    for message, call in cases.items():
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match=r"Give what cn\.sample returned"):
        cn.predict(shops, "fit.nc")
    with pytest.raises(MemoryError, match="a part at a time"):
        huge = with_draws(normal_mean, {"y": [1.0]}, mu=normals(1000, 1000))
        cn.predict(normal_mean, huge, {"y": torch.zeros(10**6)})


@pytest.mark.slow
def test_the_fitted_rows_without_their_outcomes_keep_their_parameters():
    def schools(m, J, se, spread, y):
        effect = m.param("effect", D.Normal(0, spread), shape=J)
        m.observe("y", D.Normal(m.record("mean", 1 * effect), se), y)

    rows = {"J": 3, "se": [1.0, 2.0, 3.0], "spread": 5.0}
    fit = cn.sample(schools, rows | {"y": [1.0, 0.0, 4.0]}, chains=2, warmup=200, draws=200, seed=1)
    for same in (rows, rows | {"y": [math.nan] * 3}, rows | {"y": [1.0, math.nan, 4.0]}):
        for new_levels in ("error", "sample"):
            assert torch.equal(cn.predict(schools, fit, same, new_levels=new_levels, seed=1)["mean"], fit["effect"])
    for change in ({"se": [1.0, 2.0, 4.0]}, {"y": [1.0, 0.0, 5.0]}, {"spread": 1.0}):
        with pytest.raises(ValueError, match="belongs to the fitted rows"):
            cn.predict(schools, fit, rows | change)


@pytest.mark.slow
def test_a_count_alone_does_not_name_the_fitted_rows():
    def model(m, J, y):
        m.observe("y", D.Normal(m.param("effect", D.Normal(0, 5), shape=J), 1), y)

    fit = cn.sample(model, {"J": 3, "y": [1.0, 0.0, 4.0]}, chains=2, warmup=200, draws=200, seed=1)
    for rows in ({"J": 3}, {"J": 3, "y": [math.nan] * 3}):
        with pytest.raises(ValueError, match="belongs to the fitted rows"):
            cn.predict(model, fit, rows)

import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import cobnut as cn
from cobnut import distributions as D
from cobnut._inference.engines import draw_buffer
from cobnut._inference.run import checkpoints
from cobnut._many.batch import Batch
from cobnut._many.engine import ManyEngine
from cobnut._results.fit import contents_of
from cobnut._results.warnings import elements, problems
from tests.compiler.lowering.test_chain_rule import Broken
from tests.devices import needs_opencl
from tests.results.builders import assert_same_draws
from tests.statistics import assert_distributed

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

QUICK = {"warmup": 100, "draws": 50, "seed": 1, "device": "cpu"}


def table(counts, seed=0):
    random = np.random.default_rng(seed)
    shop = random.permutation(np.repeat(np.arange(len(counts)), counts))
    x = random.normal(shop % 5, 1)
    return pd.DataFrame({"shop": [f"s{each:03}" for each in shop], "x": x, "y": random.normal(x * (shop % 3), 1)})


def line(m, x, y):
    a, b = m.param("a", D.Normal(0, 1)), m.param("b", D.Normal(0, 1))
    m.observe("y", D.Normal(a + b * (x - m.constant("centre", x.mean())), 1), y)


@pytest.fixture
def launches(monkeypatch):
    made, build = [], ManyEngine._build
    monkeypatch.setattr(ManyEngine, "_build", lambda self, *args: (made.append(self), build(self, *args)))
    return made


def check_exact_posteriors(device, launches):
    rows = table(np.random.default_rng(1).integers(2, 200, 150))
    fits = cn.sample_many(line, rows, by="shop", warmup=200, draws=300, thin=10, seed=1, device=device)
    assert len(launches) == 1 and list(fits) == sorted(set(rows.shop)) and not fits.failures

    def standardised(centre):
        for label, own in rows.groupby("shop"):
            design = np.column_stack([np.ones(len(own)), own.x - centre(own.x)])
            precision = design.T @ design + np.eye(2)
            draws = torch.stack([fits[label]["a"], fits[label]["b"]], -1).cpu().numpy()
            yield (draws - np.linalg.solve(precision, design.T @ own.y)) @ np.linalg.cholesky(precision)

    scores = torch.tensor(np.stack(list(standardised(np.mean))))
    assert_distributed(scores, stats.norm.cdf)
    assert_distributed(scores.sum(0) / len(scores) ** 0.5, stats.norm.cdf)  # Shared streams would add up.
    with pytest.raises(AssertionError):  # As if zeros had padded the rows.
        assert_distributed(torch.tensor(np.stack(list(standardised(lambda x: x.sum() / 200)))), stats.norm.cdf)


def test_each_fit_has_its_exact_posterior_from_one_launch(device, launches):
    check_exact_posteriors(device, launches)


@pytest.mark.slow
@needs_opencl
def test_on_opencl(launches):
    check_exact_posteriors("opencl", launches)


@pytest.mark.slow
def test_lengths_that_cannot_be_padded_share_a_kernel_too(device, launches):
    def model(m, y):
        z = m.param("z", D.Normal(0, 1), shape=len(y))
        m.observe("y", D.Normal(z, 1), y.flip(0))

    rows = table([40, 41, 47, 50, 50, 63])
    fits = cn.sample_many(model, rows, by="shop", warmup=200, draws=300, thin=10, seed=1, device=device)
    scores = [
        (fits[label]["z"].cpu() - torch.tensor(own.y.values).flip(0) / 2).flatten()
        for label, own in rows.groupby("shop")
    ]
    assert_distributed(torch.cat(scores), stats.norm(0, 0.5**0.5).cdf)
    assert len(launches) == 1 and len(fits.summary()) == len(rows)


@pytest.mark.slow
def test_each_fit_adapts_to_its_own_scale_and_has_its_own_stream(device):
    def model(m, scale):
        m.param("a", D.Normal(0, scale.max()))

    rows = {"shop": ["tiny", "one", "same", "huge"], "scale": [1e-6, 1, 1, 1e6]}
    fits = cn.sample_many(model, rows, by="shop", seed=1, device=device)
    assert [fits[label]["a"].std().item() for label in rows["shop"]] == pytest.approx(rows["scale"], rel=0.1)
    assert not torch.equal(fits["one"]["a"], fits["same"]["a"]) and fits.problems == {}
    alone = cn.sample_many(model, {"shop": ["one"], "scale": [1.0]}, by="shop", seed=1, device=device)
    assert_same_draws(alone["one"], fits["one"])


def test_bad_data_sets_fail_alone(device):
    def model(m, x, y):
        line(m, x, y)
        m.add(torch.where(x.max() > 99, -torch.inf, 0.0))

    rows = table([5, 20, 20, 30, 30, 40])
    for label, column, value in (
        ("s000", "y", np.nan),
        ("s002", "x", np.nan),
        ("s003", "x", 100),
        ("s005", "y", np.inf),
    ):
        rows.loc[rows.index[rows.shop == label][2], column] = value
    with pytest.warns(UserWarning, match="4 of 6 data sets could not be fitted"):
        fits = cn.sample_many(model, rows, by="shop", seed=1, device=device)
    assert list(fits) == ["s001", "s004"] and all(fit.complete and not fit.warnings for fit in fits.values())
    causes = {
        "s000": "is NaN at row 2",
        "s002": "'x' where it is blank",
        "s003": "no starting point",
        "s005": "is inf at row 2",
    }
    assert all(cause in fits.failures[label] for label, cause in causes.items())
    with pytest.raises(KeyError, match="could not be fitted"):
        fits["s000"]
    assert "is NaN at row 2" in fits.summary().loc["s000", "problems"].item()


@pytest.mark.slow
def test_one_table_and_fits_like_any_other(device, tmp_path):
    def model(m, day, till, x, y):
        a, b = m.param("a", D.Normal(0, 1), dims="day"), m.param("b", D.Normal(0, 1), dims="till")
        mean = m.record("mean", a[day] + b[till] + (x - m.constant("centre", x.mean())))
        m.observe("y", D.Normal(mean, 1), y, mask=~y.isnan())

    rows = table([9, 12, 12, 70]).sort_values("shop", ignore_index=True)
    rows = rows.assign(day=np.where(rows.shop == "s001", "mon", np.resize(["mon", "tue"], len(rows))))
    rows["till"] = rows.shop + np.where(
        rows.shop == "s002", np.resize(list("abc"), len(rows)), np.resize(list("aab"), len(rows))
    )
    rows.loc[10, "y"] = np.nan
    fits = cn.sample_many(model, rows, by="shop", **QUICK | {"device": device})
    summary = fits.summary()
    assert fits.failures == {}
    assert summary.index.names == ["shop", "element"] and set(summary.problems.str[-3:]) == {"ESS"}
    for label, own in rows.groupby("shop"):
        fit = fits[label]
        assert fit.coords == {"day": ["mon", "tue"], "till": sorted(set(own.till))} and "ESS" in fit.warnings[-1]
        np.testing.assert_array_equal(fit.to_xarray()["observed_data"]["y"], own.y)
        np.testing.assert_allclose(summary.loc[[label]].iloc[:, :-1], fit.summary())
        assert summary.loc[[label]].index.get_level_values(1).tolist() == fit.summary().index.tolist()
        fit.save(tmp_path / "fit.nc")
        again = cn.predict(model, cn.load(tmp_path / "fit.nc"), own[:3])
        torch.testing.assert_close(again["mean"], fit["mean"][..., :3].cpu())
    assert_same_draws(pickle.loads(pickle.dumps(fits))["s001"], fits["s001"])


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"engine": "batched"}, {"metric": "dense"}, {}])
def test_other_engines_and_metrics_take_one_fit_at_a_time(options, launches):
    def model(m, y):
        a = m.param("a", D.Normal(0, 1), shape=2)
        m.observe("y", D.Normal((a if options else a.topk(2).values).sum(), 1e-2), y)

    fits = cn.sample_many(model, {"shop": [7, 7, 9], "y": [1.0, 2.0, 3.0]}, by="shop", **QUICK | options)
    assert [fits[label]["a"].sum(-1).mean().item() for label in (7, 9)] == pytest.approx([1.5, 3], abs=0.01)
    assert not launches


@pytest.mark.slow
def test_an_interrupted_store_goes_on_to_the_same_bits(device, tmp_path, monkeypatch):
    rows, options = table([5, 9, 70]), QUICK | {"by": "shop", "device": device}
    rows.loc[rows.index[rows.shop == "s001"][0], "x"] = np.inf
    whole, write, calls = cn.sample_many(line, rows, **options), checkpoints.Checkpoints.write, []

    def interrupted(self, now):
        write(self, True)
        calls.append(now)
        if len(calls) % 4 == 0 and not now:
            raise KeyboardInterrupt

    monkeypatch.setattr(draw_buffer, "_WINDOW_BYTES", 10_000)
    monkeypatch.setattr(checkpoints.Checkpoints, "write", interrupted)
    monkeypatch.setattr(ManyEngine, "chunk_seconds", 0)
    monkeypatch.setattr(ManyEngine, "advance", lambda self, steps, advance=ManyEngine.advance: advance(self, 30))
    while not (calls and calls[-1]):
        fits = cn.sample_many(line, rows, store=tmp_path, resume=True, **options)
    assert len(calls) > 12 and list(fits) == list(whole) == ["s000", "s002"]
    for label in whole:
        assert_same_draws(fits[label], whole[label])
    with pytest.raises(ValueError, match="the data have changed"):
        cn.sample_many(line, rows.assign(y=rows.y + 1), store=tmp_path, resume=True, **options)
    with pytest.raises(ValueError, match="the model has changed"):
        cn.sample_many(
            lambda m, x, y: line(m, x, y.clamp(max=rows.y.max() - 0.1)), rows, store=tmp_path, resume=True, **options
        )
    with pytest.raises(ValueError, match="repeat that call with resume=True"):
        cn.load(tmp_path)


def stored_fits(store, model=line):
    rows = {"shop": list("aabbb"), "x": [0.0, 1, 0, 1, 2], "y": [1.0, 2, 0, -1, -2]}
    return cn.sample_many(model, rows, by="shop", chains=1, warmup=30, draws=4, max_depth=2, store=store, resume=True)


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 2])
def test_a_store_of_every_version_opens(version, tmp_path):
    shutil.copytree(Path(__file__).with_name(f"store-version-{version}"), tmp_path / "store")
    saved, fits = np.load(tmp_path / "store" / "launch-0" / "0.npy"), stored_fits(tmp_path / "store")
    np.testing.assert_array_equal(torch.cat([fits["a"]["b"], fits["b"]["b"]]), saved[..., 1])
    with pytest.raises(ValueError, match="the model has changed"):
        stored_fits(tmp_path / "store", lambda m, x, y: line(m, x * 1.001, y))


def test_a_pickle_keeps_the_whole_result():
    rows = table([5, 9, 12])
    rows.loc[rows.shop == "s001", "y"] = np.nan
    fits = cn.sample_many(lambda m, x, y: line(m, x, y), rows, by="shop", **QUICK)  # A lambda does not pickle.
    fits["s002"].warnings.append("a note")
    again = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(fits))))
    assert type(again) is type(fits) and list(again) == ["s000", "s002"] and repr(again) == repr(fits)
    assert again.failures and again.problems and "s001" not in again and again["s002"].warnings[-1] == "a note"
    assert all(getattr(again, name) == getattr(fits, name) for name in ("failures", "problems", "seed", "timings"))
    pd.testing.assert_frame_equal(again.summary(), fits.summary())
    assert_same_draws(again["s000"], fits["s000"])
    with pytest.raises(KeyError, match="could not be fitted"):
        again["s001"]


@pytest.mark.slow
def test_warnings_come_from_the_checks_of_all_fits_together(monkeypatch):
    def model(m, x, y):
        m.record("rows", x * m.param("first", D.Normal(0, 1)))
        line(m, x, y)

    fits = cn.sample_many(model, table([5, 9]), by="shop", **QUICK)
    with monkeypatch.context() as patch:
        patch.setattr(elements, "measure", None)  # Measuring each fit again would take several times as long.
        made = list(fits.values())
    for fit in made:
        alone = problems.find_problems(contents_of(fit), flat=(), max_depth=10)
        assert fit.warnings == alone and "ESS" in alone[-1]


@pytest.mark.slow
def test_a_gradient_that_is_not_finite_is_explained_in_its_own_fit():
    def model(m, y):
        m.add(-((Broken.apply(m.param("a")) - y.mean()) ** 2) / 2)

    rows = {"shop": ["far", "near"], "y": [-20.0, 0.0]}
    fits = cn.sample_many(model, rows, by="shop", seed=1, device="cpu", chains=2, warmup=100, draws=200)
    assert "slope of broken" in " ".join(fits["near"].warnings) and "slope of broken" not in " ".join(
        fits["far"].warnings
    )


@pytest.mark.slow
def test_a_nested_factor_that_indexes_the_levels_of_all():
    def model(m, till, size, y):
        m.observe("y", D.Normal(m.param("a") + size[till], 0.1), y)

    rows = {
        "shop": list("aaabbb"),
        "till": list("121343"),
        "size": [10, 20, 300, 400],
        "y": [10, 20, 10, 300, 400, 300],
    }
    assert cn.sample_many(model, rows, by="shop", **QUICK).summary()["mean"].abs().max() < 0.05


@pytest.mark.slow
def test_options_and_errors_that_concern_one_data_set():
    def model(m, end):
        m.param("t", D.Normal(0, 1e3), support=cn.constraints.greater_than(end.max()))
        if len(end.squeeze()) > 2:
            m.param("extra", D.Normal(0, 1))

    days = pd.to_datetime([f"2020-01-0{day}" for day in "1122334555"])
    rows = {"day": days, "end": [9.0, 1, 2, 3, 1, 4.9, 1, 1, 1, 1]}
    fits = cn.sample_many(
        model, rows, by="day", init={"t": 5}, keep=["t", "extra"], warmup=0, draws=1, max_depth=1, seed=1
    )
    assert ["init['t'] is not strictly" in text for text in fits.failures.values()] == [True, False]
    assert list(fits[days[-1]]) == ["t", "extra"] and fits[days[2]]["t"].median() > 3


def test_bad_input():
    rows = table([3, 4])
    cases = {
        "by='store' is not in the data": {"by": "store"},
        "is blank in row 1": {"data": rows.assign(shop=["a", None, *"abcde"])},
        "takes 'y'": {"data": rows[["shop", "x"]]},
        "is NaN at row 0": {"data": rows.assign(y=np.nan)},
        "keep names 'c'": {"keep": "c"},
        "not their rows": {"split": "rows"},
    }
    for message, change in cases.items():
        with pytest.raises(ValueError, match=message):
            cn.sample_many(**{"model": line, "data": rows, "by": "shop"} | QUICK | change)
    with pytest.raises(TypeError, match="no option 'tune'"):
        cn.sample_many(line, rows, by="shop", tune=1)


@pytest.mark.parametrize("trouble", ["chains apart", "stuck"])
def test_one_odd_chain_among_many_is_a_problem(monkeypatch, trouble):
    """It is too rare for R-hat, and only its log density tells."""
    check = Batch.check

    def planted(batch):
        for each in (batch._values["a"], batch._values["b"], batch._stats["lp"], batch._stats["energy"]):
            each.copy_(torch.randn(each.shape, generator=generator))
        lp = batch._stats["lp"][batch.members.index(1), 3]
        lp.sub_(20) if trouble == "chains apart" else lp.mul_(1e-4)
        check(batch)

    generator = torch.Generator().manual_seed(1)
    monkeypatch.setattr(Batch, "check", planted)
    fits = cn.sample_many(line, table([5, 5, 5]), by="shop", **QUICK | {"chains": 16, "draws": 400})
    assert fits.problems == {"s001": trouble} and set(fits.summary().loc["s001", "problems"]) == {trouble}
    assert [label for label in fits if fits[label].warnings] == ["s001"]
    assert trouble.split()[-1] in fits["s001"].warnings[0]

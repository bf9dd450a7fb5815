import _thread
import math
import time

import pytest
import torch

import cobnut as cn
from cobnut import distributions as D
from cobnut._inference.engines.fused import FusedEngine
from tests.statistics import assert_mean

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

DATA = {"shop": ["b", "a", "b", "c"], "sales": [3, 0, 5, 9]}


def shops(m, shop, sales):
    rate = m.param("rate", D.Gamma(2, 1), dims="shop")
    m.record("best", rate.argmax())
    m.observe("sales", D.Poisson(rate[shop]), sales)


@pytest.mark.slow_except("dtype0")
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_a_conjugate_posterior(dtype, device):
    fit = cn.sample(shops, DATA, chains=200, warmup=300, draws=500, seed=1, device=device, dtype=dtype)
    shape, rate = torch.tensor([2.0, 10, 11]), torch.tensor([2.0, 3, 2])
    assert fit["rate"].dtype == dtype and fit["rate"].device.type == device and fit["best"].dtype == torch.int64
    assert fit.coords == {"shop": ["a", "b", "c"]} and fit.complete and fit.engine == "fused"
    assert torch.equal(fit["best"], fit["rate"].argmax(-1))
    assert_mean(fit["rate"], shape / rate, largest_error=0.01)
    assert_mean(fit["rate"] ** 2, shape * (shape + 1) / rate**2, largest_error=0.1)
    with pytest.raises(AssertionError, match="wrong mean"):
        assert_mean(1.05 * fit["rate"], shape / rate, largest_error=0.02)


@pytest.mark.slow
def test_adaptation_finds_scales_that_differ_by_a_factor_of_a_trillion(device):
    scales = torch.logspace(-6, 6, 13, dtype=torch.float64)
    fit = cn.sample(lambda m: m.param("x", D.Normal(5 * scales, scales)), chains=40, warmup=300, seed=1, device=device)
    assert_mean((fit["x"].cpu() / scales - 5) ** 2, 1.0, largest_error=0.03)
    assert fit.stats["n_steps"].double().mean() < 8 and not fit.warnings
    assert fit.stats["acceptance_rate"].mean().item() == pytest.approx(0.8, abs=0.05)


@pytest.mark.slow
def test_a_higher_target_takes_shorter_steps():
    low, high = (cn.sample(shops, DATA, seed=1, target_accept=target).stats for target in (0.6, 0.95))
    assert high["step_size"].mean() < 0.7 * low["step_size"].mean() and high["acceptance_rate"].mean() > 0.93


@pytest.mark.slow
def test_without_warm_up_a_chain_from_init_depends_only_on_the_seed_and_its_number(device):
    def draws(seed, chains):
        return cn.sample(shops, DATA, chains=chains, warmup=0, draws=20, seed=seed, device=device, init=start)["rate"]

    start = cn.optimize(shops, DATA, device="cpu")
    many = draws(1, 6000 if device == "cuda" else 7)  # More chains than workers.
    assert torch.equal(draws(1, 2), many[:2])
    assert len(many[:, -1, 0].unique()) == len(many) and not torch.equal(draws(2, 2), many[:2])


@pytest.mark.not_on_pocl
def test_the_seed_repeats_a_run(runner):
    first = cn.sample(shops, DATA, warmup=100, draws=20, **runner)
    assert torch.equal(cn.sample(shops, DATA, warmup=100, draws=20, seed=first.seed, **runner)["rate"], first["rate"])


@pytest.mark.slow_except("fused-cpu")
@pytest.mark.not_on_pocl
def test_thin_and_keep_select_from_the_same_run(runner):
    whole = cn.sample(shops, DATA, warmup=100, draws=600, seed=1, **runner)
    part = cn.sample(shops, DATA, warmup=100, draws=600, seed=1, thin=7, keep=["rate"], **runner)
    assert list(part) == ["rate"]
    torch.testing.assert_close(part.stats["lp"][:, 0], whole.stats["lp"][:, 6])
    torch.testing.assert_close(part["rate"], whole["rate"][:, 6::7])


def test_init_for_all_chains_or_each_and_in_part(device):
    def two_modes(m):
        x = m.param("x")
        m.add(torch.logaddexp(-((x - 50) ** 2), -((x + 50) ** 2)))
        m.param("other", D.Normal(0, 1))

    assert (cn.sample(two_modes, init={"x": -49}, seed=1, device=device)["x"] < 0).all()
    fit = cn.sample(two_modes, init={"x": [49, -49, -49, 49]}, seed=1, device=device)
    assert fit["x"].mean(1).sign().tolist() == [1, -1, -1, 1]
    assert any("R-hat" in warning for warning in fit.warnings)


@pytest.mark.slow
def test_starts_are_retried(device):
    fit = cn.sample(lambda m: m.add((m.param("x", D.Normal(0, 1)) - 1.2).log()), chains=50, seed=1, device=device)
    assert (fit["x"] > 1.2).all()


@pytest.mark.slow
def test_divergences_are_data_and_survive_thinning(device):
    def walled(m):
        m.add(torch.where(m.param("x", D.Normal(0, 1), shape=5)[0] < 2, 0, -torch.inf))

    with pytest.warns(UserWarning, match="diverged"):
        whole = cn.sample(walled, seed=1, device=device)
    thinned = cn.sample(walled, seed=1, device=device, thin=10)
    assert torch.equal(thinned.stats["diverging"], whole.stats["diverging"].view(4, -1, 10).any(-1))


@pytest.mark.slow
@pytest.mark.parametrize("support", [cn.constraints.real, cn.constraints.positive])
def test_an_improper_posterior_ends_with_a_warning(support, device):
    with pytest.warns(UserWarning, match="improper"):
        fit = cn.sample(
            lambda m: m.add(0 * m.param("x", support=support)), warmup=200, draws=200, seed=1, device=device
        )
    assert fit.complete


@pytest.mark.parametrize("after", [0, 150])
def test_ctrl_c_returns_the_draws_so_far(after, monkeypatch, device, tmp_path):
    options = {"warmup": 100, "draws": 2000, "seed": 1, "device": device}
    whole, advance = cn.sample(shops, DATA, **options), FusedEngine.advance

    def interrupted(engine, steps):
        reached = engine.progress().slowest >= after
        advance(engine, 50)
        if reached:
            _thread.interrupt_main()
            while not engine.is_halted:  # The caller's thread hears it.
                time.sleep(0.001)

    monkeypatch.setattr(FusedEngine, "advance", interrupted)
    with pytest.warns(UserWarning, match="interrupted"):
        fit = cn.sample(shops, DATA, **options)
    count = fit["rate"].shape[1]
    assert not fit.complete and (50 <= count < 200 if after else count == 0)
    assert torch.equal(fit["rate"], whole["rate"][:, :count])
    fit.save(tmp_path / "fit.nc")
    assert not cn.load(tmp_path / "fit.nc").complete


def test_the_progress_bar_is_shown_on_request(capsys):
    cn.sample(shops, DATA, seed=1)
    assert capsys.readouterr().err == ""
    cn.sample(shops, DATA, seed=1, progress=True)
    assert "100%" in capsys.readouterr().err


def test_draws_that_cannot_fit_are_refused_before_warm_up(device):
    with pytest.raises(MemoryError, match=r"GiB.*thin=.*keep="):
        cn.sample(shops, DATA, chains=10**4, draws=10**9, device=device)


@pytest.mark.parametrize(
    "option, message",
    [
        ({"chains": 0}, "chains=0"),
        ({"draws": 10.5}, "draws=10.5"),
        ({"warmup": -1}, "warmup=-1"),
        ({"seed": -1}, "seed=-1"),
        ({"thin": 2000}, "thin=2000"),
        ({"max_depth": 31}, "max_depth=31"),
        ({"target_accept": math.nan}, "target_accept=nan"),
        ({"dtype": torch.float16}, "dtype=torch.float16"),
        ({"engine": "quick"}, "engine='quick'"),
        ({"metric": "unit"}, "metric='unit'"),
        ({"keep": ["rat"]}, "keep names 'rat'.*'rate'"),
        ({"init": {"rat": 1}}, "init names 'rat'"),
        ({"init": {"rate": -1}}, r"init\['rate'\] is not strictly inside"),
        ({"init": {"rate": [1, 2]}}, r"init\['rate'\] has shape \(2,\)"),
        ({"init": {"rate": torch.ones(5, 3)}}, r"\(5,\) but chains=4"),
    ],
)
def test_bad_options(option, message):
    with pytest.raises(ValueError, match=message):
        cn.sample(shops, DATA, **option)


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        lambda model, data: cn.sample(model, data, chains=2, warmup=20, draws=5, seed=1, progress=False),
        lambda model, data: cn.sample_many(model, data, by="shop", warmup=20, draws=5, seed=1, progress=False),
        lambda model, data: cn.sample_prior(model, data, draws=5, seed=1),
    ],
    ids=["sample", "sample_many", "sample_prior"],
)
def test_warnings_name_the_callers_line(call):
    def model(m, y):
        m.add(D.Normal(m.param("mu", D.Normal(0, 1)), 1).log_prob(y))

    with pytest.warns(UserWarning) as caught:
        call(model, {"y": [0.5, 1.0, 2.0, 3.0], "shop": list("aabb")})
    assert {(each.filename, each.lineno) for each in caught} == {(__file__, call.__code__.co_firstlineno)}

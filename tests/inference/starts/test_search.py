"""Starting points."""

import numpy as np
import pytest
import torch

import cobnut as cn
from cobnut import distributions as D
from cobnut._density.traced import TracedModel
from cobnut._inference.starts.ends import Ends
from cobnut._inference.starts.peaks import separate_peaks
from cobnut._inference.starts.prior import prior_starts
from tests.statistics import assert_mean

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def priors(m, y):
    m.param("flat")
    m.param("far", D.Normal(y.mean(), 1))
    m.param("rate", D.LogNormal(10, 0.1))
    m.param("cut", D.Normal(0, 1), support=cn.constraints.positive)
    m.param("weights", D.Dirichlet(torch.ones(3)), shape=2)


def test_starts_follow_the_priors_that_can_be_drawn():
    traced, before = TracedModel(priors, {"y": [999.0, 1001]}, torch.float64), torch.get_rng_state()
    starts = prior_starts(traced, 128, seed=1)
    assert torch.equal(torch.get_rng_state(), before) and starts.shape == (128, 8)
    assert starts[:, 0].isnan().all() and 30 < starts[:, 3].isnan().sum() < 98 and starts[:, 4:].isfinite().all()
    assert starts[:, 1:3].mean(0).tolist() == pytest.approx([1000, 10], abs=0.5)
    assert starts[:32, 1].max() == starts[:, 1].max() and starts[:32, 1].min() == starts[:, 1].min()
    assert prior_starts(traced, 128, seed=1, may_use_data=False)[:, 1].isnan().all()


@pytest.mark.slow_except("fused-cpu")
@pytest.mark.not_on_pocl
def test_a_density_that_is_zero_all_over_the_box(runner):
    def model(m):
        m.observe("y", D.Uniform(0, m.param("top", D.Gamma(2, 0.01))), 50.0)

    fit = cn.sample(model, chains=16, warmup=300, draws=500, seed=1, **runner)
    assert_mean(fit["top"], 150, largest_error=6)  # The likelihood leaves an exponential above 50.


@pytest.mark.slow
def test_starts_come_off_an_explosive_recurrence():
    def model(m, y):
        theta = m.param("theta", D.Normal(0, 2))
        _, errors = cn.scan(lambda last, value: (value - theta * last,) * 2, 0.0, y)
        m.add(D.Normal(0, m.param("sigma", D.HalfNormal(1))).log_prob(errors))

    y = torch.randn(200, generator=torch.Generator().manual_seed(1))
    assert cn.sample(model, {"y": y}, chains=100, warmup=50, draws=20, seed=1)["theta"].abs().max() < 0.5


@pytest.mark.slow
@pytest.mark.parametrize("size", [10, 300])
def test_chains_do_not_start_down_a_funnel_that_has_no_peak(size):
    def model(m, y):
        level = m.param("level", shape=size)
        m.add(D.Laplace(0, m.param("scale", D.HalfNormal(1))).log_prob(level))
        m.observe("y", D.Normal(level, 0.3), y)

    y = torch.linspace(-2, 2, size)
    fit = cn.sample(model, {"y": y}, chains=16, warmup=300, draws=20, seed=1)
    assert fit["scale"].min() > 0.2 and "no second mode" in fit.choices["modes"]


@pytest.mark.slow
def test_no_chain_starts_down_a_funnel_that_cannot_be_centred():
    def model(m, y):
        shape = m.param("spread", D.HalfNormal(1)) ** -2
        rates = m.param("rate", D.Gamma(shape, shape / m.param("mu", D.Normal(0, 3)).exp()), shape=len(y))
        m.observe("y", D.Poisson(rates), y)

    generator = torch.Generator().manual_seed(0)
    y = torch.poisson((1 + 0.6 * torch.randn(300, generator=generator)).exp(), generator)
    for seed in range(20):  # With no more weight on the entropy than on the density, a quarter of the runs would.
        assert cn.sample(model, {"y": y}, draws=20, seed=seed)["spread"].min() > 0.2


def test_a_sphere_of_equal_peaks_is_one_mode():
    def model(m):
        m.param("direction", shape=3, support=cn.constraints.unit_vector)

    fit = cn.sample(model, chains=16, seed=1)
    assert not fit.warnings and "no second mode" in fit.choices["modes"]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_false_peaks_on_the_ridge_of_a_precise_hierarchy_do_not_stop_its_centring(dtype):
    def model(m, y):
        effects = D.Normal(m.param("mu", D.Normal(0, 1000)), m.param("tau", D.HalfCauchy(5)))
        m.observe("y", D.Normal(m.param("theta", effects, shape=(len(y), 1)), m.param("sigma", D.HalfCauchy(5))), y)

    noise = torch.randn(40, 5, generator=torch.Generator().manual_seed(0))
    y = 100 + 10 * noise[:, :1] + 0.01 * noise[:, 1:]
    for seed in range(12):  # A chain that stays non-centred gives over 100.
        assert cn.sample(model, {"y": y}, draws=100, seed=seed, dtype=dtype)["tau"].median(1).values.max() < 30


def test_the_only_peak_is_kept_however_low_it_is():
    points, ones = np.array([[0.0], [50.0]]), np.ones((2, 1))
    ends = Ends(points, ones, points, ones, np.array([-3.0, -1e20]), np.array([False, True]), *np.ones((2, 2)))
    asking = separate_peaks(ends)
    assert next(asking).tolist() == [[50.0]]

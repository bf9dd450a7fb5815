"""A warning about trajectories names its cause, and the remedy for that cause."""

import pytest
import torch

import cobnut as cn
from cobnut import distributions as D
from cobnut._density.traced import TracedModel
from cobnut._inference.run.clues import clues_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SHORT = {"warmup": 200, "draws": 200, "seed": 1}


def warning(model, words, **options):
    (text,) = (each for each in cn.sample(model, **SHORT | {"device": "cpu"} | options).warnings if words in each)
    assert "target_accept" not in text
    return text


def edge(m):
    """Its comparison is harmless, and the divergences are where a scale is small."""
    theta, other = m.param("theta", D.HalfNormal(5)), m.param("other")
    m.add(-torch.where(other > 0, other, -other))
    m.observe("y", D.Uniform(0, theta), torch.tensor([1.0, 2, 3]))


def jump(m):
    level = torch.where(m.param("a", D.Normal(0, 1)) > 0.3, 50.0, 0.0)
    m.observe("y", D.Normal(level, 1), torch.zeros(3))


def funnel(m):
    m.param("other", D.HalfNormal(1))
    m.param("x", D.Normal(0, (m.param("v", D.Normal(0, 3)) / 2).exp()), shape=30)


@pytest.mark.slow_except("fused-cpu")
def test_an_edge_that_depends_on_a_parameter(runner):
    text = warning(edge, "diverged", **runner)
    assert "outside the support of Uniform" in text and 'm.observe("y", D.Uniform(0, theta)' in text
    assert "support=" in text and "funnel" not in text and "torch.where" not in text


@pytest.mark.slow
def test_a_jump_at_a_comparison():
    text = warning(jump, "diverged")
    assert "smooth form" in text and "compares with a parameter" in text and "level = torch.where(" in text
    fits = cn.sample_many(jump, {"shop": [0, 1]}, by="shop", device="cpu", **SHORT)
    assert "level = torch.where(" in fits[1].warnings[0]


def test_a_smooth_model_is_never_said_to_jump():
    smooth, sharp = (TracedModel(model, None, torch.float64) for model in (funnel, jump))
    assert clues_of(smooth, None, [0.0] * 32).jump is None and "torch.where" in clues_of(sharp, None, [0.0]).jump


@pytest.mark.slow
def test_small_jumps_that_fill_the_trees():
    def changepoint(m):
        times, change = torch.arange(50.0), m.param("change", D.Uniform(0, 50))
        level = torch.where(times < change, m.param("before", D.Normal(0, 3)), m.param("after", D.Normal(0, 3)))
        m.observe("y", D.Normal(level, 1), (times > 20) + (7 * times).sin())

    text = warning(changepoint, "depth limit", warmup=1000)
    assert "level = torch.where(times < change" in text and "Raise max_depth" not in text


@pytest.mark.slow
def test_a_funnel_that_the_sampler_was_told_to_leave():
    text = warning(funnel, "E-BFMI", reparameterize=False, draws=1000)
    assert "where v is small" in text and "Write 'x' as" in text and "leave out reparameterize=False" in text
    assert not cn.sample(funnel, seed=1, device="cpu", draws=2000).warnings


@pytest.mark.slow
def test_a_funnel_that_the_sampler_cannot_centre():
    def model(m):
        m.param("x", D.Gumbel(0, m.param("tau", D.LogNormal(0, 2))), shape=20)

    text = warning(model, "E-BFMI", draws=1000)
    assert "where tau is small" in text and "cannot do for such a prior" in text and "reparameterize" not in text


@pytest.mark.slow
def test_an_improper_posterior_ends_and_is_not_told_to_go_deeper():
    def separated(m):
        m.observe("y", D.Bernoulli(logits=m.param("b") * torch.tensor([-1.0, 1])), torch.tensor([0.0, 1]))

    found = cn.sample(separated, seed=1, device="cpu").warnings
    assert "may be improper: b" in found[0] and not any("aise max_depth" in each for each in found)

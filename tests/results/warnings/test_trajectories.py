"""The advice for divergences, deep trees and low E-BFMI, on draws whose trouble is planted."""

import pytest

from cobnut._results import find_problems
from cobnut._results.fit import contents_of
from cobnut._results.warnings.trajectories import Clues, bfmi
from tests.results.builders import autoregressive, make_fit

SCALES = {"tau": "Mend tau.", "sigma": "Mend sigma."}


@pytest.fixture
def draws(device):
    x = autoregressive(4, 1000, 4).to(device)
    return {"mu": x[..., 0], "sigma": x[..., 1].exp(), "tau": x[..., 2:].exp()}


def problems(draws, stats, max_depth=10, flat=(), **clues):
    fit = contents_of(make_fit(draws, stats=stats))
    return find_problems(fit, flat=flat, max_depth=max_depth, investigate=lambda: Clues(scales=SCALES, **clues))


def test_a_healthy_fit_is_not_investigated(draws):
    fit = contents_of(make_fit(draws, stats={"energy": autoregressive(4, 1000, phi=0.7)}))
    assert find_problems(fit, flat=(), max_depth=10, investigate=None) == []


@pytest.mark.parametrize("stat", ["diverging", "reached_max_treedepth"])
def test_trouble_where_a_scale_is_small_is_a_funnel(stat, draws):
    (text,) = problems(draws, {stat: draws["tau"][..., 1] < 0.2})
    assert text.endswith("where tau[1] is small: the posterior is a funnel. Mend tau.")
    for elsewhere in draws["mu"] < -1.5, draws["sigma"] > 5:
        (text,) = problems(draws, {stat: elsewhere})
        assert "funnel" not in text


def test_one_divergence_needs_refinements_to_show_a_funnel(draws):
    stats = {"diverging": draws["sigma"] == draws["sigma"].min()}
    assert "funnel" not in problems(draws, stats)[0]
    assert "where sigma is small" in problems(draws, stats | {"n_refinements": (1 / draws["sigma"]).long()})[0]


def test_a_solvers_failures_are_not_blamed_twice(draws):
    failed = draws["mu"] > 2
    (text,) = problems(draws, {"diverging": failed, "ode_failed": failed})
    assert "Raise max_steps" in text
    _, text = problems(draws, {"diverging": failed | (draws["mu"] == draws["mu"].min()), "ode_failed": failed})
    assert text.startswith("1 of 4,000 draws")


def test_a_deeper_tree_is_advised_only_where_it_helps(draws):
    stats = {"reached_max_treedepth": draws["mu"] > 0}
    assert "Raise max_depth to its default" in problems(draws, stats, max_depth=4)[0]
    assert "would only cost more" in problems(draws, stats)[0]
    assert problems(draws, stats, comparisons=["model.py, line 3"])[0].endswith("\n  at model.py, line 3")
    wandering = draws | {"slope": draws["mu"].cumsum(1)}
    assert "Failing that, each further level" in problems(wandering, stats)[0]
    assert "never turns back" in problems(wandering, stats, flat=["slope"])[1]


def test_bfmi_is_twice_one_less_the_autocorrelation():
    assert bfmi(autoregressive(4, 30_000, phi=0.8)).tolist() == pytest.approx([0.4] * 4, rel=0.1)


def test_low_bfmi_names_its_chains_and_its_funnel(draws):
    energy = autoregressive(4, 1000, phi=0.3, seed=5)
    energy[2] = autoregressive(1, 1000, phi=0.95)
    (text,) = problems(draws, {"energy": energy})
    assert "E-BFMI is under 0.3 in chain 2 (0." in text and "heavy tail" in text
    energy = autoregressive(4, 1000, phi=0.95)
    text = problems(draws | {"sigma": energy.exp().to(draws["mu"].device)}, {"energy": energy})[0]
    assert text.endswith("lowest where sigma is small: the posterior is a funnel. Mend sigma.")


def test_a_few_of_many_short_chains_have_low_bfmi_by_chance():
    energy = autoregressive(1000, 100, phi=0.78)
    assert (bfmi(energy) < 0.3).any()
    assert not any("E-BFMI" in each for each in problems({"x": autoregressive(1000, 100)}, {"energy": energy}))

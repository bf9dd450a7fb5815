"""Each warning fires on its own trouble, and none on a healthy fit."""

import math

import pytest
import torch

from cobnut._results import find_problems
from cobnut._results.fit import contents_of
from tests.results.builders import autoregressive, make_fit


def problems(draws, *, flat=(), **parts):
    return find_problems(contents_of(make_fit(draws, **parts)), flat=flat, max_depth=10)


def only(found, words):
    (match,) = [problem for problem in found if words in problem]
    return match


def flags(count):
    return (torch.arange(4000) < count).view(4, 1000)


@pytest.fixture
def x(device):
    return autoregressive(4, 1000, 3, phi=0.3).to(device)


def test_a_healthy_fit_has_none(x):
    draws = {
        "x": x,
        "in large units": 1e14 * x,
        "constant": torch.full_like(x, 0.1),
        "bound": torch.full_like(x, math.inf),
        "one, to rounding": x.softmax(2).sum(2),
        "event": x > 1,
        "empty": x[..., :0],
    }
    assert problems(draws, flat=["x", "in large units", "not kept"]) == []
    assert problems({"constant": draws["constant"]}) == []
    assert problems({"x": x}, stats={"lp": torch.zeros(4, 1000)}) == []
    assert problems({"x": x.reshape(1, 4000, 3)}) == []


def test_divergences(x):
    (text,) = problems({"x": x}, stats={"diverging": flags(12)})
    assert "12 of 4,000 draws (0.3%) diverged" in text and "target_accept" not in text


def test_depth_limit(x):
    (text,) = problems({"x": x}, stats={"reached_max_treedepth": flags(400)})
    assert "400 of 4,000" in text and "max_depth=10" in text
    assert problems({"x": x}, stats={"reached_max_treedepth": flags(2)}) == []


def test_rhat_names_the_worst_of_each_variable(x):
    a, b = x.clone(), x[..., 0].clone()
    a[0, :, 1] += 3
    a[0, :, 2] += 2
    b[0] += 1
    found = problems({"fine": x, "b": b, "a": a}, dims={"a": ("k",)}, coords={"k": ["u", "v", "w"]})
    text = only(found, "R-hat is above 1.01")
    assert text.index("a[v] (1.") < text.index("b (1.") < text.index("and 1 more")
    assert "fine" not in text


def test_low_ess(device):
    text = only(problems({"slow": autoregressive(4, 1000, phi=0.93).to(device)}), "(ESS)")
    assert "bulk" in text and "under 400 for slow (" in text


def test_low_tail_ess_alone(x):
    y = x[..., 0].clone()
    y[:, 200:225] -= 6
    y[:, 700:725] -= 6
    assert only(problems({"y": y}), "(ESS)").startswith("The tail effective")


def test_many_short_chains_are_told_apart_from_bad_ones(device):
    x = autoregressive(1024, 100, 3, phi=0.5).to(device)
    (text,) = problems({"x": x}, flat=["x"])
    assert "expected of chains as short as 100 draws" in text
    modes, drifting = x.clone(), x.clone()
    modes[:30] += 6
    drifting[:, :30] += 0.5
    for bad, count in ((modes, 2), (drifting, 1)):
        found = problems({"x": bad})
        assert len(found) == count and "do not rely" in found[-1] and "more chains will not help" in found[-1]


def test_the_length_advised_for_short_chains_is_enough():
    (text,) = problems({"x": autoregressive(256, 100, phi=0.5)})
    advised = int(text.split("run about ")[1].split()[0].replace(",", ""))
    assert problems({"x": autoregressive(256, advised, phi=0.5)}) == []


def test_stuck_chains(x):
    x[1] = x[1, 0]
    x[3] = x[3, ::50].repeat_interleave(50, 0)
    assert "Chains 1 and 3 are" in only(problems({"x": x}, stats={"lp": -x.square().sum(2)}), "stuck")


def test_a_creeping_chain_is_stuck(x):
    x[2] = 1 + 1e-6 * x[2]
    assert "Chain 2 is" in only(problems({"x": x}, stats={"lp": -x.square().sum(2)}), "stuck")


def test_all_chains_stuck_at_one_point(x):
    (text,) = problems({"x": torch.ones_like(x)}, stats={"lp": torch.zeros(4, 1000)})
    assert "Chains 0, 1, 2 and 3 are stuck" in text


@pytest.fixture
def many(device):
    return autoregressive(1024, 201, 2, phi=0.2).to(device)


def test_chains_in_another_mode_that_rhat_misses(many):
    assert problems({"x": many}) == []
    many[700, :, 1] -= 8
    (text,) = problems({"x": many}, dims={"x": ("k",)}, coords={"k": ["u", "v"]})
    assert text.startswith("Chain 700 is apart from the rest for the whole run, in x[v], and may sit in another mode")
    assert "init" in text


def test_a_mode_may_overlap_the_rest_and_lie_on_either_side(many):
    many[3, :, 0] += 2
    many[9, :, 0] -= 2
    many[5, :100, 0] += 8  # One that escapes is not named, and does not hide the others.
    assert only(problems({"x": many}), "another mode").startswith("Chains 3 and 9 are apart")


def test_the_log_density_shows_a_mode_in_a_variable_that_was_not_kept(many):
    lp = many[..., 1].float()
    lp[[4, 1000]] -= 30
    (text,) = problems({"x": many[..., 0]}, stats={"lp": lp})
    assert text.startswith("Chains 4 and 1000 are apart") and "run, in the log density (lp), and" in text


def test_short_chains_are_not_called_sound_if_one_sits_apart():
    x = autoregressive(1024, 100, phi=0.5)
    x[0] += 8
    apart, rhat = problems({"x": x})
    assert apart.startswith("Chain 0 is apart") and "probably sound" not in rhat


def test_a_stuck_chain_is_not_also_apart(many):
    many[1] = 8 + 1e-6 * many[1]
    many[2] += 8
    found = problems({"x": many[..., :1]}, stats={"lp": many[..., 1]})
    assert only(found, "stuck").startswith("Chain 1 is") and only(found, "apart from").startswith("Chain 2 is")


def test_a_chain_that_lingers_in_a_tail_is_in_no_mode(many):
    for chain, length in enumerate([201, 150, 100, 80, 60, 60]):
        many[chain, :length, 0] += 8
    many[0, :, 1] = 100 + many[0, :, 1].cumsum(0)
    assert not any("another mode" in text for text in problems({"x": many}))


@pytest.mark.slow
@pytest.mark.parametrize("phi", [0, 0.9])
@pytest.mark.parametrize("shape", [(10_000, 40, 1), (256, 100, 4), (16, 40, 2500)], ids=str)
def test_no_healthy_chain_sits_apart(shape, phi, device):
    x = autoregressive(*shape, phi=phi).to(device)
    draws = {"Cauchy": (math.pi * (torch.special.ndtr(x) - 0.5)).tan(), "count": x.exp().floor()}
    draws |= {"rare": x > 1.5, "rarer": x > 3, "constant": torch.ones_like(x[..., 0])}
    assert not any("another mode" in text for text in problems(draws))


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_non_finite_draws(x, value):
    x[2, 5, 1] = value
    (text,) = problems({"x": x})
    assert "not finite" in text and "x[1]" in text


@pytest.mark.parametrize("draws", [0, 1, 3, 19])
def test_too_few_draws(x, draws):
    (text,) = problems({"x": x[:, :draws]}, flat=["x"], complete=False)
    assert ("Too few draws" if draws else "no draws") in text and "interrupted" in text


@pytest.mark.parametrize(
    "spoil", [lambda x: x.cumsum(1), lambda x: 1e200 * x, lambda x: x / 0], ids=["walk", "huge", "infinite"]
)
def test_only_a_flat_parameter_is_called_improper(x, spoil):
    draws = {"fine": x, "slope": spoil(x[..., 0])}
    text = only(problems(draws, flat=["fine", "slope"]), "posterior may be improper")
    assert "slope" in text and "fine" not in text
    assert not any("improper" in text for text in problems(draws, flat=["fine"]))


def test_unprintable_names_are_escaped(x):
    (text,) = problems({"\0\ud800": x[..., 0].log()})
    assert text.isprintable()


def test_a_parameter_that_never_moves_warns_and_a_constant_record_does_not():
    draws = {"x": torch.randn(4, 1000, generator=torch.Generator().manual_seed(0)), "tau": torch.ones(4, 1000)}
    contents = contents_of(make_fit(draws))
    (text,) = find_problems(contents, flat=(), max_depth=10, varying=["x", "tau"])
    assert text.startswith("Every draw is the same for tau,")
    assert find_problems(contents, flat=(), max_depth=10, varying=["x"]) == []

"""The continuous families stand in for torch's: the same arguments, classes, moments and divergences."""

import inspect
import itertools

import pytest
import torch
from torch import distributions as T

from cobnut import distributions as D
from tests.distributions.continuous.continuous_cases import CASES

ABSTRACT = {"Distribution", "ExponentialFamily"}
CLASSES = {name: getattr(T, name) for name in T.__all__ if name not in ABSTRACT}
NAMES = [name for name, each in CLASSES.items() if inspect.isclass(each) and issubclass(each, T.Distribution)]


def twins(case, factor=1.0):
    """Ours and torch's, with the same arguments. torch's is None if it has no such family."""
    ours = case.make(*(factor * each for each in case.tensors()[:-1]))
    kind = getattr(T, type(ours).__name__, None)
    return ours, kind and kind(**{name: getattr(ours, name) for name in ours._argument_names})


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except NotImplementedError:
        return None


@pytest.mark.parametrize("name", NAMES)
def test_every_family_of_torch_is_here_with_its_arguments(name):
    kinds = getattr(D, name), getattr(T, name)
    ours, theirs = (inspect.signature(kind).parameters for kind in kinds)
    assert issubclass(*kinds) and list(ours)[: len(theirs)] == list(theirs)
    assert all(each.default in (each.empty, ours[name].default) for name, each in theirs.items())


@pytest.mark.parametrize("case", [case for case in CASES if hasattr(T, case.name.split()[0])], ids=str)
def test_summaries_are_torchs(case):
    (ours, theirs), value = twins(case), case.tensors()[-1]
    assert ours.has_rsample == theirs.has_rsample and ours.event_shape == theirs.event_shape
    for name in ("mean", "mode", "variance", "stddev", *theirs.arg_constraints):
        if (name, case.name) != ("mode", "Kumaraswamy") and (expected := outcome(getattr, theirs, name)) is not None:
            torch.testing.assert_close(getattr(ours, name), expected, equal_nan=True, rtol=1e-6, atol=1e-7, msg=name)
    if (expected := outcome(theirs.entropy)) is not None:
        torch.testing.assert_close(ours.entropy(), expected)
    if case.tails:
        assert D.log_cdf(theirs, value) == ours.log_cdf(value)
        assert D.log_survival(theirs, value) == ours.log_survival(value)


def test_the_mode_of_a_kumaraswamy_is_its_peak():
    value = D.Kumaraswamy(2, 3).mode.requires_grad_()
    assert torch.autograd.grad(D.Kumaraswamy(2, 3).log_prob(value), value)[0].abs() < 1e-5


@pytest.mark.parametrize("name", ["Logistic", "SkewNormal", "HalfStudentT"])
def test_the_moments_of_the_families_that_torch_lacks(name):
    distribution = twins(next(case for case in CASES if case.name == name))[0]
    u = torch.linspace(-25, 25, 5000, dtype=torch.float64)
    x, step = (u.exp(), u.exp()) if name == "HalfStudentT" else (u.sinh(), u.cosh())
    logs = distribution.log_prob(x)
    weights = logs.exp() * step * (u[1] - u[0])
    torch.testing.assert_close(distribution.mean, weights @ x)
    torch.testing.assert_close(distribution.variance, weights @ (x - weights @ x) ** 2)
    if name != "SkewNormal":
        torch.testing.assert_close(distribution.entropy(), -weights @ logs)


def test_every_divergence_that_torch_knows():
    count = 0
    firsts, seconds = ([twins(case, factor) for case in CASES] for factor in (1.0, 1.125))
    for (p, their_p), (q, their_q) in itertools.product(firsts, seconds):
        if their_p and their_q and (expected := outcome(T.kl_divergence, their_p, their_q)) is not None:
            count += 1
            for pair in ((p, q), (p, their_q), (their_p, q)):
                torch.testing.assert_close(T.kl_divergence(*pair), expected, equal_nan=True, msg=str(pair))
    assert count > 100

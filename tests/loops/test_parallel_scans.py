"""Affine recurrences, which a GPU's team solves together."""

import pytest
import torch

import cobnut as cn
from tests.compiler.checks import assert_matches_eager
from tests.devices import needs_cuda, needs_opencl
from tests.loops.paths import kinds_of_loops, steps_of

STEPS = 531
Y = torch.sin(torch.arange(STEPS, dtype=torch.float64) * 1.3)


def autoregression(phi, shocks):
    return cn.scan(lambda h, shock: (phi.tanh() * h + shock,) * 2, shocks[0], shocks)


def varying_and_masked(rates, start):
    step = lambda h, x: (torch.where(x[1] > -0.9, h * x[0].sigmoid() - x[1], h), h.sin())  # noqa: E731
    return cn.scan(step, start, (rates, Y))


def second_order(phi, start):
    return cn.scan(lambda h, y: (torch.stack([phi.tanh() / 2 @ h + y, h[0]]), h), start, Y)


def four_coupled(move, start):
    return cn.scan(lambda h, y: (move.tanh() / 4 @ h + y, h[0]), start, Y)


def garch(weights, start):
    """The variance is affine in itself, though not in the residual that the other cell carries."""

    def step(carry, y):
        error, variance = carry
        following = y - weights[0].tanh() * error, 0.1 + weights[1].sigmoid() * variance + error.square()
        return following, error / variance.sqrt()

    return cn.scan(step, (start, start.exp()), Y)


def nonlinear(weight, start):
    return cn.scan(lambda h, y: ((weight.tanh() * h + y).square().add(1).sqrt(), h), start, Y)


def explosive_at_zero(weight, start):
    """The product of the factors overflows, and the state never leaves zero."""
    return cn.scan(lambda h, y: (h * 1e3, None), torch.zeros(()) * weight.detach(), Y)[0] + weight * start


def lagged_blank(weight, start):
    """A blank stays in the carry for one step, and is never read."""

    def step(carry, y):
        last, level = carry
        return (y, weight.tanh() * level + torch.where(last.isnan(), 0, last)), level

    return cn.scan(step, (0.0, start), torch.where(Y > 1, torch.nan, Y))[1]


def leaves_minus_infinity(weight, start):
    return cn.scan(lambda h, y: (torch.where(y > 0, weight * y, h - torch.inf), h.exp()), start, Y)[1]


def stays_at_minus_infinity(weight, start):
    """The product of the factors underflows, and the state still remembers where it began."""
    return cn.scan(lambda h, y: (h * 1e-3 + y, None), start - torch.inf, Y)[0].exp() + weight


AFFINE = {
    "autoregression": (autoregression, [(), (STEPS,)]),
    "varying": (varying_and_masked, [(STEPS,), ()]),
    "second_order": (second_order, [(2,), (2,)]),
    "four_coupled": (four_coupled, [(4, 4), (4,)]),
    "garch": (garch, [(2,), ()]),
}
NOT_FINITE = {
    each.__name__: (each, [(), ()]) for each in (lagged_blank, leaves_minus_infinity, stays_at_minus_infinity)
}
OTHERS = {"nonlinear": (nonlinear, [(), ()]), "explosive": (explosive_at_zero, [(), ()]), **NOT_FINITE}


@needs_cuda
@pytest.mark.parametrize("name", AFFINE | OTHERS)
@pytest.mark.parametrize("engine", ["fused", "batched"])
def test_parallel_scans_match_eager(name, engine):
    assert_matches_eager(*(AFFINE | OTHERS)[name], "cuda", engine=engine)


@needs_opencl
@pytest.mark.slow
@pytest.mark.parametrize("name", ["varying", "second_order", "garch", "explosive", *NOT_FINITE])
def test_parallel_scans_match_eager_on_opencl(name):
    assert_matches_eager(*(AFFINE | OTHERS)[name], "opencl")


@pytest.mark.parametrize("name", AFFINE)
def test_an_affine_recurrence_leaves_no_sequential_loop_but_on_the_host(name):
    assert set(kinds_of_loops(steps_of(*AFFINE[name], simd=False))) == {"affine_scan"}
    assert set(kinds_of_loops(steps_of(*AFFINE[name]))) == {"sequential"}


def test_the_reverse_pass_of_any_small_carry_is_affine():
    assert kinds_of_loops(steps_of(*OTHERS["nonlinear"], simd=False)) == ["sequential", "affine_scan"]

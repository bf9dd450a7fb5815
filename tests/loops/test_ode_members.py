"""Independent ODEs, batched by hand or by `torch.vmap`, each of which takes its own steps."""

import re
import sys
from unittest import mock

import pytest
import torch

import cobnut as cn
from cobnut import distributions as D
from cobnut._density.failures import explain_failure
from cobnut._density.traced import TracedModel
from cobnut._loops.plain_ode import solve_in_python
from cobnut._model.checks.term_checks import SOLVER_FAILED
from tests.compiler.checks import assert_matches_eager
from tests.loops.paths import kinds_of_loops, on_runners, steps_of

pytestmark = pytest.mark.usefixtures("explicit_odes")

MEMBERS = 11
TIMES = torch.tensor([0, 0.3, 1, 1, 2.5], dtype=torch.float64)
OWN_TIMES = TIMES * torch.linspace(0.5, 2, MEMBERS, dtype=torch.float64)[:, None] + 1
ONSETS = torch.linspace(0.1, 2, MEMBERS, dtype=torch.float64)
EXACT = {"rtol": 1e-9}


def absorbed(rate, loss, t):
    """Of a unit dose, at times along the first axis."""
    return torch.stack([(-rate * t).exp(), rate * ((-rate * t).exp() - (-loss * t).exp()) / (loss - rate)], 1)


def rows(rate, loss):
    def f(t, y):
        return torch.stack([-rate.exp() * y[0], rate.exp() * y[0] - loss.exp() * y[1]])

    return cn.odeint(f, torch.eye(2)[:, :1].expand(2, MEMBERS), TIMES, **EXACT)


def rows_exactly(rate, loss):
    return absorbed(rate.exp(), loss.exp(), TIMES[:, None])


def columns(rate, loss):
    def f(t, y, rate):
        slope = torch.zeros_like(y)
        slope[:, 0] = -rate * y[:, 0]
        slope[:, 1] = (y * torch.stack([rate, -loss.exp().expand(MEMBERS)], 1)).sum(1)
        return slope

    return cn.odeint(f, torch.eye(2)[0].expand(MEMBERS, 2), TIMES, rate.exp(), **EXACT).mT


def flat(rate, loss):
    def f(t, y):
        flow = rate.exp() * y[:MEMBERS]
        return torch.cat([-flow, flow - loss.exp() * y[MEMBERS:]])

    return cn.odeint(f, torch.eye(2)[0].repeat_interleave(MEMBERS), TIMES, **EXACT).view(-1, 2, MEMBERS)


def linear(matrix, start):
    return cn.odeint(lambda t, y: y @ matrix / 3, start, TIMES, **EXACT)


def linear_exactly(matrix, start):
    return start @ torch.linalg.matrix_exp(matrix / 3 * TIMES[:, None, None])


def infusion(onset, rate):
    """Each member's jump comes at its own time, which has a gradient."""
    f = lambda t, y: torch.where(t > ONSETS + onset.sigmoid(), 1.0, 0.0) - rate.exp() * y  # noqa: E731
    return cn.odeint(f, torch.zeros(MEMBERS), TIMES + 2, **EXACT, t0=0.0)


def infusion_exactly(onset, rate):
    return -(-rate.exp() * (TIMES[:, None] + 2 - ONSETS - onset.sigmoid()).relu()).expm1() / rate.exp()


def weekly(rates, shared):
    """A rate for each member and period, and one for each period that all share."""

    def f(t, y):
        period = torch.searchsorted(torch.tensor([1.0, 2]), t)
        return (
            -torch.nn.functional.linear(y, torch.eye(2), torch.zeros(2)) * (rates[t.long()] + shared[period])[:, None]
        )

    return cn.odeint(f, torch.ones(MEMBERS, 2), TIMES, **EXACT).mean(-1)


def weekly_exactly(rates, shared):
    return (-(TIMES[:, None] - torch.arange(3)).clamp(0, 1) @ (rates + shared[:, None])).exp()


def vmapped(rate, loss):
    def one(rate, times):
        f = lambda t, y: torch.stack([-rate * y[0], rate * y[0] - loss.exp() * y[1]])  # noqa: E731
        return cn.odeint(f, [1.0, 0], times, **EXACT)

    return torch.vmap(one)(rate.exp(), OWN_TIMES)


def vmapped_exactly(rate, loss):
    return absorbed(rate.exp(), loss.exp(), OWN_TIMES.T - 1).permute(2, 0, 1)


def vmapped_large(matrix, start):
    return torch.vmap(lambda start: linear(matrix, start), out_dims=1)(start)


def vmapped_infusion(onset, rate):
    def one(onset):
        return cn.odeint(lambda t, y: (t > onset).double() - rate.exp() * y, 0.0, TIMES + 2, **EXACT, t0=0.0)

    return torch.vmap(one, out_dims=1)(ONSETS + onset.sigmoid())


def vmapped_times(delay, start):
    one = lambda delay: cn.odeint(lambda t, y: -y, start, TIMES + 1 + delay.exp(), t0=delay.sigmoid(), **EXACT)  # noqa: E731
    return torch.vmap(one)(delay)


def vmapped_times_exactly(delay, start):
    return start * (delay.sigmoid()[:, None] - TIMES - 1 - delay.exp()[:, None]).exp()


INDEPENDENT = {
    "rows": (rows, rows_exactly, [(MEMBERS,), ()]),
    "columns": (columns, rows_exactly, [(MEMBERS,), ()]),
    "flat": (flat, rows_exactly, [(MEMBERS,), (MEMBERS,)]),
    "linear": (linear, linear_exactly, [(3, 3), (MEMBERS, 3)]),
    "infusion": (infusion, infusion_exactly, [(MEMBERS,), ()]),
    "weekly": (weekly, weekly_exactly, [(3, MEMBERS), (3,)]),
    "vmapped": (vmapped, vmapped_exactly, [(MEMBERS,), ()]),
    "vmapped_large": (vmapped_large, linear_exactly, [(5, 5), (MEMBERS, 5)]),
    "vmapped_infusion": (vmapped_infusion, infusion_exactly, [(MEMBERS,), ()]),
    "vmapped_times": (vmapped_times, vmapped_times_exactly, [(MEMBERS,), ()]),
}


@pytest.mark.slow_except("fused-cpu-rows", "batched-cpu-vmapped")
@on_runners(INDEPENDENT, everywhere=["vmapped"])
def test_members_match_their_closed_forms(name, runner):
    function, exact, shapes = INDEPENDENT[name]
    assert_matches_eager(function, shapes, twin=exact, tolerance=1e-7, **runner)


@pytest.mark.slow_except("rows")
@pytest.mark.parametrize("name", ["rows", "columns", "flat", "linear", "infusion", "weekly", "vmapped_infusion"])
def test_members_run_side_by_side(name):
    function, _, shapes = INDEPENDENT[name]
    assert kinds_of_loops(steps_of(function, shapes)) == ["members"]


def test_vmap_works_outside_a_model():
    rate = torch.tensor([-0.3, 0.4], dtype=torch.float64, requires_grad=True)
    decay = lambda rate, times: cn.odeint(lambda t, y: -rate.exp() * y, times[0], times)  # noqa: E731
    found, expected = torch.vmap(decay)(rate, OWN_TIMES[:2]), (-rate.exp()[:, None] * (OWN_TIMES[:2] - 1)).exp()
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=0)
    torch.testing.assert_close(
        *(torch.autograd.grad(each.sum(), rate) for each in (found, expected)), rtol=1e-4, atol=0
    )


@pytest.mark.slow
def test_two_levels_of_vmap(device):
    decay = lambda rate: cn.odeint(lambda t, y: -rate.exp() * y, 1.0, TIMES, **EXACT)  # noqa: E731
    exact = lambda rate: (-rate.exp()[..., None] * TIMES).exp()  # noqa: E731
    assert_matches_eager(torch.vmap(torch.vmap(decay)), [(6, 2)], device, twin=exact, tolerance=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("mixing", [torch.ones(6, 6) / 6, torch.eye(6).roll(1, 0)], ids=["mean", "neighbour"])
def test_members_that_mix_are_solved_as_one_system(mixing, device):
    mixing = mixing.double()
    mix = (lambda y: y.sum() * mixing[0]) if mixing.all() else lambda y: y.roll(1)

    def function(start):
        return cn.odeint(lambda t, y: mix(y) - y, start, TIMES, **EXACT)

    def exact(start):
        return torch.linalg.matrix_exp((mixing - torch.eye(6)) * TIMES[:, None, None]) @ start

    assert_matches_eager(function, [(6,)], device, twin=exact, tolerance=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("by_vmap", [False, True])
def test_one_member_that_blows_up_rejects_that_point_alone(by_vmap, device):
    def model(m):
        start, solve = m.param("start", shape=MEMBERS), lambda start: cn.odeint(lambda t, y: y * y, start, TIMES)
        m.add(D.Normal(0, 1).log_prob((torch.vmap(solve) if by_vmap else solve)(start)))

    density = cn.compile(model, device=device)
    points = torch.full((3, MEMBERS), 0.1, dtype=torch.float64, device=density.device)
    points[1, 4] = 2
    values = density.log_density_and_gradient(points)[0]
    assert values[0] == values[2] and values.isfinite().tolist() == [True, False, True]


def test_a_member_s_times_out_of_order_are_named():
    times = OWN_TIMES[:3].clone()
    times[2, -1] = 0
    with pytest.raises(ValueError, match=r"times\[4\] of member 2 is 0.0, after .* repeating its last time"):
        torch.vmap(lambda times: cn.odeint(lambda t, y: -y, 1.0, times))(times)


class HalfGradient(torch.autograd.Function):
    """Its gradient is not that of the operations in its forward pass."""

    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return grad / 2


OWN_GRADIENTS = {
    "function": lambda y, rate: HalfGradient.apply(y) * rate,
    "detached_state": lambda y, rate: y * rate * y.detach(),
    "detached_rate": lambda y, rate: y * rate * rate.detach(),
}


@pytest.mark.slow_except("function")
@pytest.mark.parametrize("name", OWN_GRADIENTS)
def test_a_batched_ode_keeps_the_gradient_that_f_defines(name, device):
    def function(log_rate):
        rate = log_rate.exp()
        return cn.odeint(lambda t, y: -OWN_GRADIENTS[name](y, rate), torch.ones(5), [0.5], t0=0, rtol=1e-9)

    assert_matches_eager(function, [(5,)], device, tolerance=1e-6, points=1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("method", ["sample", "optimize"])
def test_a_start_is_found_although_some_subject_blows_up_at_every_random_point(method):
    def model(m, times, y):
        rate = m.param("rate", D.Normal(0.3, 0.5), shape=len(y))  # It blows up from 1 on, which is 8% of the prior.
        levels = torch.vmap(lambda rate: cn.odeint(lambda t, y: rate * y * y, 1.0, times))(rate)
        m.observe("y", D.Normal(levels, 0.1), y)

    times = torch.linspace(0, 1, 6, dtype=torch.float64)
    options = {"warmup": 100, "draws": 20} if method == "sample" else {}
    found = getattr(cn, method)(model, {"times": times, "y": (1 / (1 - 0.3 * times)).expand(200, 6)}, seed=1, **options)
    assert found["rate"].mean().item() == pytest.approx(0.3, abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "statistic", "message"),
    [
        (0.1, lambda levels: (levels - 0.1).log(), r"-inf at row 7\b"),
        (9.0, lambda levels: levels, re.escape(SOLVER_FAILED)),
    ],
)
def test_python_solves_only_one_subject_to_explain_a_failure(start, statistic, message):
    def model(m, starts):
        rate = m.param("rate", D.Uniform(1, 2), shape=len(starts))
        solve = torch.vmap(lambda rate, y0: cn.odeint(lambda t, y: rate * y * y, y0, [0.0, 0.3], max_steps=40))
        m.add(statistic(solve(rate, starts)[:, 0 if start < 1 else 1]))

    starts = torch.full((300,), 0.2, dtype=torch.float64).index_fill(0, torch.tensor(7), start)
    traced = TracedModel(model, {"starts": starts}, torch.float64)
    with mock.patch.object(sys.modules[cn.odeint.__module__], "solve_in_python", wraps=solve_in_python) as solver:
        assert re.search(message, explain_failure(traced, torch.zeros(300, dtype=torch.float64)))
    assert solver.call_count == 1

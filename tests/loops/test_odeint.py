import math

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp

import cobnut as cn
from cobnut import distributions as D
from tests.compiler.checks import assert_matches_eager, weighted

TIMES = torch.tensor([0.5, 0.7, 1.5, 1.6, 3.0], dtype=torch.float64)
TIGHT = {"rtol": 1e-10, "atol": 1e-10}


def decay(start, rate, times=TIMES):
    return cn.odeint(lambda t, y, k: t - k * y, start, times, rate, **TIGHT)


def exact_decay(start, rate, times=TIMES):
    def drift(t):
        return t / rate - rate**-2

    return drift(times) + (start - drift(times[0])) * (-rate * (times - times[0])).exp()


def linear(matrix, start):
    return cn.odeint(lambda t, y: matrix.tanh() @ y / 2, start, TIMES, **TIGHT)


def exact_linear(matrix, start):
    return torch.linalg.matrix_exp(matrix.tanh() / 2 * (TIMES - TIMES[0])[:, None, None]) @ start


def moved(shift):
    return TIMES + 0.04 * shift.tanh()


def at_rest(start, rate):
    """The solution never moves, but its sensitivity does."""
    return start - start.detach(), rate.exp() + 3


def in_a_scan(solver, rate, doses):
    return cn.scan(lambda level, dose: ((course := solver(level + dose, rate.exp()))[-1], course), 0.0, doses)


CASES = {
    "scalar": (lambda solver, a, b: solver(a, b.exp()), decay, exact_decay, [(), ()]),
    "fixed_start": (lambda solver, b: solver(torch.tensor(2.0), b.exp()), decay, exact_decay, [()]),
    "fixed_rate": (lambda solver, a: solver(a, torch.tensor(2.0)), decay, exact_decay, [()]),
    "free_times": (lambda solver, a, shift: solver(a, a.exp(), moved(shift)), decay, exact_decay, [(), (5,)]),
    "only_times": (lambda solver, s: solver(torch.ones(()), torch.tensor(2.0), moved(s)), decay, exact_decay, [(5,)]),
    "in_a_scan": (in_a_scan, decay, exact_decay, [(), (3,)]),
    "two_states": (lambda solver, *x: solver(*x), linear, exact_linear, [(2, 2), (2,)]),
    "six_states": (lambda solver, *x: solver(*x), linear, exact_linear, [(6, 6), (6,)]),
    "a_sparse_jacobian": (
        lambda solver, rates, start: solver(rates.diag() + rates[1:].diag(-1), start),
        linear,
        exact_linear,
        [(9,), (9,)],
    ),
    "repeats_and_a_free_start": (
        lambda solver, a, b: solver(a, b.tanh() / 3, TIMES[[0, 0, 1, 2, 2, 2]]),
        lambda y0, t0, times: cn.odeint(lambda t, y: -y, y0, times, t0=t0, **TIGHT),
        lambda y0, t0, times: y0 * (t0 - times).exp(),
        [(), ()],
    ),
    "equilibrium": (
        lambda solver, *x: solver(*at_rest(*x)),
        lambda y0, k: cn.odeint(lambda t, y: -k * y, y0, TIMES, **TIGHT),
        lambda y0, k: y0 * (-k * (TIMES - TIMES[0])).exp(),
        [(), ()],
    ),
}


@pytest.mark.slow_except("free_times", "scalar")
@pytest.mark.parametrize("case", CASES)
def test_a_compiled_solution_and_its_gradient_match_the_closed_form(case, device):
    use, solver, exact, shapes = CASES[case]
    assert_matches_eager(lambda *x: use(solver, *x), shapes, device, tolerance=1e-7, twin=lambda *x: use(exact, *x))


def test_in_the_batched_engine(device):
    assert_matches_eager(linear, [(2, 2), (2,)], device, tolerance=1e-7, twin=exact_linear, engine="batched")


@pytest.mark.slow_except("two_states", "free_times", "scalar")
@pytest.mark.parametrize("case", CASES)
def test_the_plain_function_matches_the_closed_form(case):
    use, solver, exact, shapes = CASES[case]
    generator = torch.Generator().manual_seed(1)
    x = [torch.randn(shape, dtype=torch.float64, generator=generator).requires_grad_() for shape in shapes]
    with cn._model.running.torch_settings(torch.float64):
        ours, theirs = (weighted(use(each, *x)) for each in (solver, exact))
    expected = [theirs, *torch.autograd.grad(theirs, x)]
    torch.testing.assert_close([ours, *torch.autograd.grad(ours, x)], expected, rtol=1e-6, atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_the_default_tolerance_against_scipy(dtype, device):
    def slopes(t, z, stack):
        return stack([z[0] * (0.55 - 0.028 * z[1]), z[1] * (0.024 * z[0] - 0.8)])

    times = np.arange(21.0)
    expected = solve_ivp(slopes, (0, 20), [34, 6], "DOP853", times, args=(np.stack,), rtol=1e-12, atol=1e-12).y.T
    start = torch.tensor([34.0, 6], dtype=dtype, device=device)
    plain = cn.odeint(slopes, start, times, torch.stack)
    density = cn.compile(
        lambda m: m.record("z", cn.odeint(slopes, m.param("z0", shape=2), times, torch.stack)),
        device=device,
        dtype=dtype,
    )
    for found in (plain, density.constrain(start)["z"]):
        assert found.dtype == dtype
        np.testing.assert_allclose(found.cpu(), expected, rtol=5e-5)


def compiled_solution(solve, device, dtype=torch.float64):
    density = cn.compile(lambda m: m.record("y", solve(m.param("x"))), device=device, dtype=dtype)
    return density.constrain(torch.ones(1, dtype=dtype, device=density.device))["y"].cpu()


def test_dates_keep_their_differences_in_float32(device):
    def solve(start):
        return cn.odeint(lambda t, y: -y / 100, start, 1_700_000_000 + torch.tensor([0, 70, 150]))

    torch.testing.assert_close(compiled_solution(solve, device, torch.float32), torch.tensor([0, -0.7, -1.5]).exp())


@pytest.mark.parametrize("begins", [3, 3.5, 7.5, 8, 8.5])
def test_a_pulse_that_has_made_a_step_fail_is_not_leapt(begins):
    asked = []

    def slope(t, y):
        asked.append(t.item())
        return torch.full_like(y, begins < t.item() < begins + 1)

    last = cn.odeint(slope, torch.zeros((), dtype=torch.float64), [0, 10])[-1]
    assert asked != sorted(asked) and last.item() == pytest.approx(1, abs=1e-3)


def test_a_brief_pulse_whose_ends_are_among_the_times(device):
    def solve(dose):
        return cn.odeint(lambda t, y: dose * 100 * ((t > 7) & (t < 7.01)), 0 * dose, [0, 7, 7.01, 100])

    assert compiled_solution(solve, device)[-1].item() == pytest.approx(1, abs=1e-3)


@pytest.mark.slow
def test_a_forcing_that_is_looked_up_by_time(device):
    def solve(scale):
        levels = scale * torch.tensor([0.0, 3, -1, 2, 5, 0])
        return cn.odeint(lambda t, y: levels[torch.searchsorted(TIMES, t)], 0 * scale, TIMES, **TIGHT)

    expected = torch.tensor([0, 0.6, -0.2, 0, 7], dtype=torch.float64)
    torch.testing.assert_close(compiled_solution(solve, device), expected, rtol=0, atol=1e-6)


def explosive(m, times=(0.0, 1.0), **options):
    """y' = y² from y0 blows up at the time 1 / y0."""
    y = cn.odeint(lambda t, y: y * y, m.param("y0", D.Normal(0.5, 1)), times, **options)
    m.add(0 * y)


@pytest.mark.slow
@pytest.mark.parametrize("options, bad", [({}, 1.5), ({"max_steps": 5}, 0.99), ({}, math.nan)])
def test_a_failure_is_nan_for_that_point_alone(options, bad, device):
    q = torch.tensor([[0.01], [bad], [0.02]], dtype=torch.float64)
    values, _ = cn.compile(lambda m: explosive(m, **options), device=device).log_density_and_gradient(q.to(device))
    assert values.isnan().tolist() == [False, True, False]
    assert cn.odeint(lambda t, y: y * y, q[1], [0, 1], **options).isnan().all()


def test_more_times_than_steps():
    times = torch.linspace(0, 1, 60, dtype=torch.float64)
    torch.testing.assert_close(cn.odeint(lambda t, y: -y, times[-1], times, max_steps=10), (-times).exp())


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["fused", "batched"])
def test_the_fit_counts_and_reports_failures(engine, device):
    with pytest.warns(UserWarning) as caught:
        fit = cn.sample(explosive, warmup=100, draws=200, seed=1, device=device, engine=engine)
    failed = fit.stats["ode_failed"]
    assert (fit["y0"] < 1).all() and failed.sum() > 50 and (fit.stats["diverging"] >= failed).all()
    assert any(f"cn.odeint failed in {failed.sum():,} of 800" in str(each.message) for each in caught)


def test_a_failure_rejects_if_the_density_reads_the_solution_in_any_way():
    def solution(m):
        return cn.odeint(lambda t, y: y * y, m.param("y0"), [0, 1])

    def density_at_a_failure(model):
        return cn.compile(model, device="cpu").log_density_and_gradient(torch.tensor([1.5]).double())[0]

    assert density_at_a_failure(lambda m: m.add(torch.where(solution(m) > 2, -1.0, 0.0))).isnan()
    assert density_at_a_failure(lambda m: m.record("y", solution(m))) == 0


@pytest.mark.slow_in("gradient.*not finite")
@pytest.mark.parametrize(
    "message, model",
    [
        ("gradient.*not finite", lambda x: cn.odeint(lambda t, y: (x - x.detach()) * 1e300 * 1e300, 0.0, [0, 1])),
        ("'topk'.*Inside a loop", lambda x: cn.odeint(lambda t, y: -y.topk(2).values, x.expand(2), [0, 1])),
        ("changes within", lambda x: cn.odeint(lambda t, y: y if t < 2 else -y, x, [0, 1])),
        (
            "no second derivative",
            lambda x: torch.autograd.grad(cn.odeint(lambda t, y: y.sin(), x, [0, 1])[1], x, create_graph=True)[0],
        ),
    ],
)
def test_what_a_compiled_solver_cannot_do_is_named(message, model):
    with pytest.raises(ValueError, match=rf"(?s){message}.*test_odeint.py, line"):
        cn.sample(lambda m: m.add(model(m.param("x"))), seed=1, device="cpu")


@pytest.mark.slow
def test_a_solver_that_always_fails_is_named():
    def slope(t, y):
        return y * y * (1 - (t < 0))  # torch alone would not subtract a boolean.

    with pytest.raises(ValueError, match=r"(?s)no starting point.*cn.odeint failed.*test_odeint.py, line"):
        cn.sample(lambda m: m.add(cn.odeint(slope, m.param("x").exp() + 2, [0, 1])), seed=1)


@pytest.mark.parametrize(
    "message, arguments",
    [
        (r"times\[2\] is 0.5, after 1.0", {"times": [0, 1, 0.5, 2]}),
        (r"t0=0.5, and times\[0\] is 0.0", {"t0": 0.5}),
        (r"t0 has shape \(2,\)", {"t0": [0, 0]}),
        (r"times\[1\] is nan", {"times": [0, math.nan]}),
        (r"times has shape \(\)", {"times": 3.0}),
        ("rtol=0", {"rtol": 0}),
        ("max_steps=0.5", {"max_steps": 0.5}),
        (r"f returns shape \(2,\)", {"f": lambda t, y: y.expand(2)}),
        ("f returns a list", {"f": lambda t, y: [y]}),
    ],
)
def test_misuse_names_the_line(message, arguments):
    def solve(y0):
        return cn.odeint(**{"f": lambda t, y: -y, "y0": y0, "times": [0, 1], **arguments})

    for call in (lambda: solve(1.0), lambda: cn.compile(lambda m: m.add(solve(m.param("x"))))):
        with pytest.raises(ValueError, match=rf"(?s){message}.*test_odeint.py, line"):
            call()

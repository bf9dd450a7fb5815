"""Equations whose slope jumps, against closed forms."""

import math

import pytest
import torch
from torch.nn.functional import relu, threshold

import cobnut as cn
from tests.loops.closed_forms import check

pytestmark = pytest.mark.usefixtures("explicit_odes")

HOURS = torch.tensor([0, 24, 26, 36], dtype=torch.float64)
FLOATS = torch.float64, torch.float32
ON = torch.tensor([0, 1, 0])


def infused(rate, start, length):
    """The level after one unit has been infused."""
    return (rate * length).expm1() / (rate * length) * (-rate * (HOURS[1:] - start)).exp()


def dosed(is_on):
    return lambda p: cn.odeint(lambda t, y: is_on(t, *p[1:]) / p[2] - p[0] * y, 0.0, HOURS)[1:]


SINGLE = {
    "where": lambda t, a, w: torch.where((t >= a) & (t < a + w), 1.0, 0.0),
    "scaled": lambda t, a, w: (60 * (t - a) > 0) * (t / 24).le((a + w) / 24),
    "heaviside": lambda t, a, w: torch.heaviside(t - a, torch.ones(())) - torch.heaviside(t - a - w, torch.ones(())),
    "sign": lambda t, a, w: ((t - a).sign() - (t - a - w).sign()) / 2,
    "abs": lambda t, a, w: (t - a - w / 2).abs() < w / 2,
    "square": lambda t, a, w: (t - a - w / 2) ** 2 < w**2 / 4,
    "product": lambda t, a, w: (t - a) * (t - a - w) < 0,
    "relu": lambda t, a, w: (relu(t - a) > 0) & (relu(a + w - t) > 0),
    "searchsorted": lambda t, a, w: ON[torch.searchsorted(torch.stack([a, a + w]), t)],
    "bucketize": lambda t, a, w: ON[torch.bucketize(t - a, torch.stack([0 * w, w]), right=True)],
    "cast": lambda t, a, w: ON[((t - a) / w + 1).clamp(0.5, 2.5).long()],
    "nearest": lambda t, a, w: ON[(t - a - w * torch.tensor([-0.5, 0.5, 1.5])).abs().argmin()],
    "min": lambda t, a, w: ON[(t - a - w * torch.tensor([-0.5, 0.5, 1.5])).abs().min(dim=0).indices],
    "over abs": lambda t, a, w: ((t - a) / (t - a).abs() - (t - a - w).abs() / (t - a - w)) / 2,
    "copysign": lambda t, a, w: torch.copysign(0.5 + 0 * w, t - a) - torch.copysign(0.5 + 0 * w, t - a - w),
    "threshold": lambda t, a, w: threshold(threshold(t - a, 0, -1) - w, 0, 0).eq(0) & threshold(t - a, 0, -1).ne(-1),
    "equality": lambda t, a, w: t.clamp(a, a + w) == t,
    "nan_to_num": lambda t, a, w: (1 + 0 * (t - a).log().detach() * (a + w - t).log().detach()).nan_to_num(),
}
PERIODIC = {
    "remainder": lambda t, a, w, period: (t - a) % period < w,
    "floor": lambda t, a, w, period: t - a - period * ((t - a) / period).floor() < w,
    "floor_divide": lambda t, a, w, period: (t - a) // period - (t - a - w) // period,
    "cosine": lambda t, a, w, period: (math.tau * (t - a - w / 2) / period).cos() > (math.pi * w / period).cos(),
    "vector": lambda t, a, w, period: ((t > (at := a + period * torch.arange(5))) & (t < at + w)).sum(),
}


def one_dose(p):
    return infused(*p)


def doses(p):
    starts = p[1] + p[3] * torch.arange(5)
    return sum(infused(p[0], start, p[2]) * (start < HOURS[1:]) for start in starts)


@pytest.mark.slow
@pytest.mark.parametrize("spelling", SINGLE)
def test_a_brief_dose_and_the_gradient_of_its_time(spelling):
    check(dosed(SINGLE[spelling]), one_dose, [0.2, 12.1, 0.01], None)


@pytest.mark.slow_except("where")
@pytest.mark.parametrize("spelling", ["where", "heaviside", "searchsorted", "nearest", "over abs", "equality"])
def test_a_brief_dose_in_a_kernel(spelling, device):
    check(dosed(SINGLE[spelling]), one_dose, [0.2, 12.1, 0.01], device)


@pytest.mark.slow
def test_a_dose_of_a_millisecond_in_every_engine(runner):
    check(dosed(SINGLE["where"]), one_dose, [0.2, 12.1, 3e-7], **runner, tolerance=1e-4)


@pytest.mark.slow
def test_a_dose_in_float32(device):
    for place in (None, device):
        check(dosed(SINGLE["where"]), one_dose, [0.2, 12.1, 0.5], place, dtype=torch.float32, tolerance=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("spelling", PERIODIC)
def test_periodic_doses(spelling):
    check(dosed(PERIODIC[spelling]), doses, [0.2, 1.1, 0.01, 8.5], None)


@pytest.mark.slow
@pytest.mark.parametrize("spelling", ["remainder", "vector"])
def test_periodic_doses_in_a_kernel(spelling, device):
    check(dosed(PERIODIC[spelling]), doses, [0.2, 1.1, 0.01, 8.5], device)


def test_python_may_branch_on_the_time_outside_a_model():
    def is_on(t, start, length):
        return torch.tensor(1.0 if start < t < start + length else 0.0)

    level = dosed(is_on)(p := torch.tensor([0.2, 12.1, 0.01], dtype=torch.float64))
    torch.testing.assert_close(level, one_dose(p), rtol=1e-6, atol=0)


def slowing(size):
    """The rate falls to 0.1 when y falls to a threshold."""
    return lambda p: cn.odeint(lambda t, y: -torch.where(y > p[2], p[0], 0.1) * y, p[1].expand(size), HOURS)[1:, -1]


def exact_slowing(p):
    return p[2] * (-0.1 * (HOURS[1:] - (p[1] / p[2]).log() / p[0])).exp()


def timer(p):
    def slope(t, y):
        return torch.stack([torch.where(y[0] > 0, -p[0], 0), 1.0 * (y[0] > 0)])

    return cn.odeint(slope, torch.stack([p[1], 0 * p[1]]), HOURS)[1:, 1]


OTHERS = {
    "triangle": (
        lambda p: cn.odeint(lambda t, y: p[0] * (1 - (t - p[1]).abs() / p[2]).clamp(min=0), 0.0, HOURS)[-1],
        lambda p: p[0] * p[2],
        [0.2, 12.1, 0.01],
    ),
    "root_after_a_lag": (
        lambda p: cn.odeint(lambda t, y: (t - p[1]).clamp(min=0) ** p[0], 0.0, HOURS)[1:],
        lambda p: (HOURS[1:] - p[1]) ** (p[0] + 1) / (p[0] + 1),
        [0.6, 12.1],
    ),
    "jumps_at_one_time": (
        lambda p: cn.odeint(lambda t, y: (t > p) * torch.tensor([1, 2, 3]) + (t > 3), torch.zeros(3), HOURS)[-1],
        lambda p: (36 - p) * torch.tensor([1, 2, 3]) + 33,
        [3, 3, 3],
    ),
    "threshold_on_y": (slowing(1), exact_slowing, [0.3, 5, 1]),
    "y_runs_out": (timer, lambda p: (p[1] / p[0]).expand(3), [0.7, 5]),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", OTHERS)
def test_kinks_ties_and_switches_on_the_state(case, device):
    for place in (None, device):
        check(*OTHERS[case], place)


@pytest.mark.slow
def test_many_switches_on_the_state_do_not_drift(device):
    def solve(p):
        start = torch.stack([p[0] / 2, 0 * p[0]])  # The period is 4, whatever the force.
        return cn.odeint(lambda t, y: torch.stack([y[1], -p[0] * y[0].sign()]), start, [0, 40.5])[-1, 0]

    check(solve, lambda p: 0.375 * p, [1], device, tolerance=1e-4)


SIGNS = {"over abs": lambda x: x / x.abs(), "copysign": lambda x: torch.copysign(torch.ones(()), x)}


@pytest.mark.slow
@pytest.mark.parametrize(("spelling", "dtype"), [("copysign", torch.float64), *(("over abs", each) for each in FLOATS)])
def test_other_spellings_of_the_sign_of_the_state(spelling, dtype, device):
    def solve(p):
        return cn.odeint(lambda t, y: 0.2 + 0.1 * SIGNS[spelling](y - p[0]), p[1], HOURS)[1:]

    def exact(p):
        return p[0] + 0.3 * (HOURS[1:] - (p[0] - p[1]) / 0.1)

    for place in (None, device):
        check(solve, exact, [1.7, 0.6], place, dtype=dtype, tolerance=2e-5 if dtype == torch.float64 else 1e-3)


@pytest.mark.slow
def test_a_switch_on_a_long_state_in_float32(device):
    check(slowing(6), exact_slowing, [0.3, 5, 1], device, dtype=torch.float32, tolerance=1e-3)


def test_a_switch_that_y_cannot_leave_is_a_failure(device):
    def model(m):
        m.add(cn.odeint(lambda t, y: torch.where(y > 0, -1.0, 1.0), m.param("y0"), [0, 2], max_steps=10**8))

    density = cn.compile(model, device=device)
    values, _ = density.log_density_and_gradient(torch.tensor([[1.0], [3.0]]).double().to(density.device))
    assert values.isnan().tolist() == [True, False]


@pytest.mark.slow
def test_the_search_for_jumps_does_not_count_towards_the_limit_on_operations(monkeypatch):
    def slope(t, y):
        return sum([y] * 200) * t.cos() / 1e4

    monkeypatch.setattr(
        "cobnut._compiler.tracing.trace.MAX_OPERATIONS", 3000
    )  # About 2,400 are needed, and 1,600 watch.
    assert cn.compile(lambda m: m.add(cn.odeint(slope, m.param("y0"), HOURS)), device="cpu").dim == 1


def test_a_jump_inside_a_scan_is_refused():
    def slope(t, y):
        return cn.scan(lambda total, at: (total + (t > at), None), 0.0, HOURS)[0] - y

    with pytest.raises(ValueError, match=r"(?s)jump inside a cn.scan.*test_ode_jumps.py, line"):
        cn.compile(lambda m: m.add(cn.odeint(slope, m.param("y0"), HOURS)))

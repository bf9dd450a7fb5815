"""The default tolerance and the cap on steps, in any units, against closed forms."""

import math

import pytest
import torch
from torch.nn.functional import pad

import cobnut as cn
from tests.loops.closed_forms import check

HOURS = torch.tensor([0, 5, 24, 36], dtype=torch.float64)
LATER = HOURS[1:]


def absorbed(mass, time):
    def solve(p):
        rates = p / time
        start = torch.tensor([mass, 0.0])
        flows = cn.odeint(lambda t, y: pad(rates[0] * y[:1], (1, 0)) - rates * y, start, time * HOURS)
        return flows[1:, 1] / mass

    return solve, lambda p: p[0] / (p[0] - p[1]) * ((-p[1] * LATER).exp() - (-p[0] * LATER).exp()), [1.5, 0.4]


def unlike_sizes(p):
    return cn.odeint(lambda t, y: -p * y, torch.tensor([1e12, 1e-12]), HOURS) / torch.tensor([1e12, 1e-12])


def transit(p):
    return cn.odeint(lambda t, y: p * (pad(y[:-1], (1, 0)) - y), torch.eye(8)[0], HOURS)[1:, -1]


def spring(p):
    """The speed decays into the rounding error of the position."""
    return cn.odeint(lambda t, y: torch.stack([y[1], 18 * (p[0] - y[0]) - 6 * y[1]]), torch.eye(2)[0], HOURS)[-1, 0]


CASES = {
    "small_and_slow": absorbed(1e-12, 1e9),
    "large_and_quick": absorbed(1e12, 1e-9),
    "unlike_sizes": (unlike_sizes, lambda p: (-p * HOURS[:, None]).exp(), [0.01, 1.5]),
    "transit": (transit, lambda p: (p * LATER) ** 7 * (-p * LATER).exp() / 5040, [0.8]),
    "comes_to_rest": (spring, lambda p: p, [1.003]),
}


@pytest.mark.slow_except("unlike_sizes")
@pytest.mark.parametrize("case", CASES)
def test_each_component_is_right_to_its_own_size(case, device):
    for place in (None, device):
        check(*CASES[case], place, tolerance=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["small_and_slow", "unlike_sizes"])
def test_in_float32(case, device):
    for place in (None, device):
        check(*CASES[case], place, dtype=torch.float32, tolerance=1e-3)


def test_a_decay_through_two_hundred_orders_of_magnitude(device):
    def solve(p):
        return cn.odeint(lambda t, y: -p[0] * y, 1.0, HOURS, max_steps=300)

    check(solve, lambda p: (-p * HOURS).exp(), [13], device, tolerance=1e-4)


def test_a_slope_that_ends_in_its_own_rounding(device):
    check(lambda p: p + cn.odeint(lambda t, y: p[0] * (1 - y.exp()), 1.0, HOURS)[-1], lambda p: p, [3], device)


def test_an_atol_gives_up_what_is_smaller():
    def calls(**options):
        times = []
        cn.odeint(lambda t, y: times.append(t) or -2 * y, torch.ones((), dtype=torch.float64), HOURS, **options)
        return len(times)

    assert 3 * calls(atol=1e-6) < calls()


def bump(t, centre):
    """Smooth, of area 1, and a hundredth of the span wide. No operation in it is a switch."""
    return 1 / (math.pi * 0.03 * ((t - centre) / 0.03).cosh().clamp(max=1e30))


@pytest.mark.slow
def test_a_smooth_pulse_is_seen_wherever_it_comes(device):
    def timed(p):
        return cn.odeint(lambda t, y: p[0] * bump(t, p[1].detach()), 1.0, HOURS)[-1]

    def clocked(p):
        def slope(t, y):
            return torch.stack([torch.ones(()), p[0] * bump(y[0], p[1].detach())])

        return cn.odeint(slope, torch.eye(2)[1], HOURS)[-1, 1]

    for solve in (timed, clocked):
        check(solve, lambda p: 1 + p[0], [2, 15], device)


@pytest.mark.slow
def test_a_root_of_a_component_that_is_zero_has_finite_sensitivities(device):
    def solve(p):
        def slope(t, y):
            return torch.stack([p[0], y[0] ** p[1] + y[2].sqrt(), -p[0] * y[2]])

        return cn.odeint(slope, torch.zeros(3) * p[0], HOURS)[1:, 1]

    check(solve, lambda p: p[0] ** p[1] * LATER ** (p[1] + 1) / (p[1] + 1), [2, 0.7], device)

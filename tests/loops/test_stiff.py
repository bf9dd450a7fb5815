"""Robertson's reactions, whose rates span nine orders of magnitude."""

import functools

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp

import cobnut as cn

RATES = np.array([0.04, 3e7, 1e4])


def reactions(y, k):
    return [k[2] * y[1] * y[2] - k[0] * y[0], k[0] * y[0] - k[2] * y[1] * y[2] - k[1] * y[1] ** 2, k[1] * y[1] ** 2]


def total(log_factors, end, method):
    rates, start = log_factors.new_tensor(RATES) * log_factors.exp(), log_factors.new_tensor([1, 0, 0])
    times = np.geomspace(0.4, end, 8)
    return cn.odeint(lambda t, y: torch.stack(reactions(y, rates)), start, times, t0=0, method=method).log().sum()


@functools.cache
def by_lsoda(end):
    def at(log_factors):
        rates, options = (
            RATES * np.exp(log_factors),
            {"t_eval": np.geomspace(0.4, end, 8), "rtol": 1e-12, "atol": 1e-24},
        )
        return np.log(solve_ivp(lambda t, y: reactions(y, rates), (0, end), [1, 0, 0], "LSODA", **options).y).sum()

    return [at(np.zeros(3)), *((at(each) - at(-each)) / 2e-4 for each in 1e-4 * np.eye(3))]


@pytest.mark.slow_except("auto")
@pytest.mark.parametrize("method", ["auto", "stiff"])
def test_a_kernel_has_the_solution_and_its_gradient(method, device):
    density = cn.compile(lambda m: m.add(total(m.param("u", shape=3), 1e11, method)), device=device, engine="fused")
    value, gradient = density.log_density_and_gradient(torch.zeros(3, dtype=torch.float64, device=device))
    np.testing.assert_allclose([value.item(), *gradient.tolist()], by_lsoda(1e11), rtol=2e-5)


@pytest.mark.slow
def test_so_has_plain_torch():
    value = total(u := torch.zeros(3, dtype=torch.float64, requires_grad=True), 10.0, "auto")
    np.testing.assert_allclose([value.item(), *torch.autograd.grad(value, u)[0]], by_lsoda(10.0), rtol=2e-5)


def test_an_unknown_method_is_named():
    with pytest.raises(ValueError, match=r"method='bdf'.*'stiff'"):
        total(torch.zeros(3), 10.0, "bdf")


@pytest.mark.slow
def test_a_dose_whose_time_is_a_parameter_in_a_stiff_equation(device):
    def level(start):
        def slope(t, y):
            return torch.stack([(t >= start) * 2.0 - y[0], 1e6 * (y[0] - y[1])])

        return cn.odeint(slope, torch.tensor([1.0, 0]).to(start), [3.0], t0=0)[0, 1]

    density = cn.compile(lambda m: m.add(level(m.param("start"))), device=device)
    value, gradient = density.log_density_and_gradient(torch.ones(1, dtype=torch.float64, device=device))
    np.testing.assert_allclose(
        [value.item(), gradient.item()], [np.exp(-3) + 2 - 2 * np.exp(-2), -2 * np.exp(-2)], 1e-4
    )

"""Predictions through a long scan or an ODE. Their checks must be as strict as any, and take no steps in Python."""

import pytest
import torch

import cobnut as cn
from cobnut import distributions as D
from tests.prediction.test_predict import with_draws

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.usefixtures("explicit_odes"),
]

ROWS = 100_000
ONES = torch.ones(ROWS, dtype=torch.float64)
SPREAD = torch.linspace(1, 2, 12, dtype=torch.float64)


def sampled(model, data):
    return cn.sample(model, data, chains=1, warmup=5, draws=3, seed=1, device="cpu", max_depth=3)


def assert_another_model(model, fit):
    with pytest.raises(ValueError, match="not the model that was fitted"):
        cn.predict(model, fit)


@pytest.mark.parametrize("with_a_scan", [False, True])
def test_an_ode_of_twelve_states_has_its_closed_form(with_a_scan):
    calls, outside = [], {"late": 0.0}

    def model(m, t, y):
        rate = m.param("rate", D.LogNormal(0, 0.3)) * SPREAD
        path = cn.odeint(
            lambda now, z: calls.append(1) or outside["late"] * (now / 5) ** 8 - rate * z, torch.ones(12), t
        )
        if with_a_scan:
            m.record("clock", cn.scan(lambda total, _: (total + rate[0], total), torch.zeros(()), t)[1])
        m.observe("y", D.Normal(m.record("path", path), 0.1), y)

    t = torch.linspace(0, 5, 200, dtype=torch.float64)
    fit = sampled(model, {"t": t, "y": (-t[:, None]).exp().expand(200, 12)})
    calls.clear()
    found = cn.predict(model, fit, {"t": t + 1})
    assert len(calls) < 200  # A solution in Python would take more than one for each time.
    expected = (-fit["rate"][..., None, None] * SPREAD * (t + 1)[:, None]).exp()
    torch.testing.assert_close(found["path"], expected, rtol=1e-4, atol=1e-5)
    if with_a_scan:
        torch.testing.assert_close(found["clock"], fit["rate"][..., None] * torch.arange(200))
    outside["late"] = 1.0
    assert_another_model(model, fit)


def test_a_prediction_traces_no_sensitivities_and_a_model_may_still_take_gradients():
    wanted = []

    def decay(m, t, y):
        rate = m.param("rate", D.LogNormal(0, 0.3))
        wanted.append(rate.requires_grad)
        m.observe("y", D.Normal(cn.odeint(lambda now, z: -rate * z, 1.0, t), 1), y)

    def force(m, t, y):
        b = m.param("b", D.Normal(0, 1))
        (slope,) = torch.autograd.grad(b**3, b, create_graph=True)
        m.observe("y", D.Normal(m.record("mean", slope * (t - t.mean())), 1), y)

    fit = sampled(decay, {"t": SPREAD, "y": SPREAD})
    wanted.clear()
    cn.predict(decay, fit, {"t": SPREAD + 1})
    assert sum(wanted) == 1  # The run that repeats the fit's density, whose sensitivities set its steps.
    fit = sampled(force, {"t": SPREAD, "y": SPREAD})
    torch.testing.assert_close(cn.predict(force, fit, {"t": [3.5]})["mean"][..., 0], 6 * fit["b"] ** 2)


def test_a_scan_of_many_rows_has_its_closed_form():
    steps, outside = [], {"late": 0.0}

    def model(m, x, y):
        b = m.param("b", D.Uniform(0, 1))

        def step(level, item):
            steps.append(1)
            return b * level + item[0] + outside["late"] * (item[1] > 0.9 * ROWS), level

        m.observe("y", D.Normal(m.record("path", cn.scan(step, torch.zeros(()), (x, torch.arange(len(x))))[1]), 1), y)

    fit = sampled(model, {"x": ONES, "y": 2 * ONES})
    b, found = fit["b"][..., None], cn.predict(model, fit, {"x": 3 * ONES[1:]})
    torch.testing.assert_close(found["path"], 3 * (1 - b ** torch.arange(ROWS - 1)) / (1 - b))
    outside["late"] = 1.0
    assert_another_model(model, fit)
    assert len(steps) < ROWS / 20


def test_bounds_that_follow_a_scan_leave_the_model_the_same():
    def model(m, x):
        b = m.param("b", D.Uniform(0, 1))
        top = cn.scan(lambda total, each: (total + b * each, None), torch.ones(()), x)[0]
        m.record("gap", top - m.param("inside", D.Uniform(0, top)))
        m.observe("y", D.Normal(b, 1), torch.zeros(()))

    fit = sampled(model, {"x": ONES[:9]})
    torch.testing.assert_close(cn.log_likelihood(model, fit)["y"], D.Normal(fit["b"], 1).log_prob(torch.zeros(())))


def test_a_repeated_value_that_only_the_later_steps_of_a_long_scan_would_ignore_is_refused():
    def model(m, dose, y):
        b, series = m.param("b", D.Normal(0, 1)), torch.arange(len(dose)) * float(dose.numpy().mean())
        path = cn.scan(lambda level, each: (b * level / 2 + each, level), torch.zeros(()), series)[1]
        m.observe("y", D.Normal(path, 1), y)

    fit = with_draws(model, {"dose": ONES[:3000], "y": ONES[:3000]}, b=ONES[None, :2])
    with pytest.raises(ValueError, match="would ignore the new values of 'dose'"):
        cn.predict(model, fit, {"dose": 2 * ONES[:5]})

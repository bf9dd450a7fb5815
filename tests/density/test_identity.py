"""What a store takes for the same model after an upgrade."""

import torch

import cobnut as cn
from cobnut import distributions as D
from cobnut._density.identity import is_same_model, model_identity
from cobnut._density.traced import TracedModel


def identity(prior_mean, rtol, release):
    def decay(m, hours, level):
        rate = m.param("rate", D.LogNormal(prior_mean, 1))
        m.observe("level", D.Normal(cn.odeint(lambda t, y: -rate * y, 9.0, hours, rtol=rtol), 0.1), level)

    traced = TracedModel(decay, {"hours": [0.0, 400.0], "level": [9.0, 1.0]}, torch.float64)
    found = model_identity(traced) | {"installation": release}
    found["sums"]["observation:level"][0][0] += rtol  # As if the solver's first step had changed.
    return found


def test_another_release_may_start_an_ode_differently_but_not_change_a_prior():
    stored = identity(0.0, 1e-6, "old")
    del stored["solved"]  # Stores of version 1 lack it.
    assert is_same_model(stored, identity(0.0, 1e-3, "new"), torch.float64)
    assert not is_same_model(stored, identity(0.0, 1e-3, "old"), torch.float64)
    assert not is_same_model(stored, identity(0.5, 1e-6, "new"), torch.float64)

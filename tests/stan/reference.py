"""Compares a program with stanli, which runs it by Stan's own mathematics library."""

import json
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import cobnut as cn
from benchmarks.stan.corpus import by_name
from cobnut._density.generating import Generation
from cobnut._density.inverse import Inverse
from cobnut._density.traced import TracedModel
from cobnut._model.running import torch_settings
from cobnut._runtime import parse_device
from cobnut._runtime.host import Host
from cobnut.integrations.stan import from_stan


def stans(text, data=None):
    given = data.read_text() if isinstance(data, Path) else json.dumps(data or {})
    stanli = pytest.importorskip("stanli")
    # The compiler inside stanli sometimes aborts a process that has run other tests.
    script = "import sys, stanli; print(stanli.stan_to_mir(sys.stdin.read()))"
    mir = subprocess.check_output([sys.executable, "-c", script], input=text, text=True).strip()
    with warnings.catch_warnings(action="ignore"):
        return stanli.bridgestan_model(mir=mir, data=given, warn=False)


class InTorch:
    """The density without a kernel, which saves the time to compile one."""

    def __init__(self, model, data=None, counted=lambda run: run.terms):
        self.traced, self._counted = TracedModel(model, data, torch.float64), counted

    def log_density_and_gradient(self, q):
        with torch_settings(torch.float64):
            run = self.traced.run_at(q, exact=True)
            total = sum(each.value.sum() for each in self._counted(run))
            inputs = run.tracer.inputs
            found = (
                torch.autograd.grad(total, inputs, materialize_grads=True)
                if total.requires_grad
                else map(torch.zeros_like, inputs)
            )
        return total.detach(), torch.cat([each.flatten() for each in found])


def points_of(theirs, count, spread=1.0):
    """With Stan's density and gradient at each."""
    random, found = np.random.default_rng(1), []
    for reach in [spread] * 50 + [2 * spread] * 500:
        q = random.uniform(-reach, reach, theirs.param_unc_num())
        try:
            value, gradient = theirs.log_density_gradient(q)
        except RuntimeError:
            continue
        found += [(q, value, gradient.copy())] * bool(np.isfinite([value, *gradient]).all())
        if len(found) == count:
            return found
    raise AssertionError("Stan rejects nearly every point.")


def _our_order(traced, theirs):
    """Where each of our coordinates is among Stan's, whose matrices go by columns."""
    q = points_of(theirs, 1)[0][0]
    values = {name: np.zeros(traced.shapes[name]) for name in traced.free_shapes}
    ours = Inverse(traced, Host())("values", values | by_name(theirs.param_names(), theirs.param_constrain(q))).numpy()
    order = np.argsort(q)[np.argsort(np.argsort(ours))]
    np.testing.assert_allclose(ours, q[order], atol=1e-6)
    return order


def disagreement(text, data=None, *, their_text=None, compiled=None, same_order=False, points=3):
    """The largest relative error of a gradient or of a density's difference. `compiled` goes to `cn.compile`."""
    theirs, model = stans(their_text or text, data), from_stan(text)
    ours = InTorch(model, data) if compiled is None else cn.compile(model, data, **compiled)
    traced = ours.traced if compiled is None else ours._traced
    order, errors, gaps, sizes = np.arange(traced.dim) if same_order else _our_order(traced, theirs), [], [], []
    for q, value, gradient in points_of(theirs, points):
        our_value, our_gradient = ours.log_density_and_gradient(
            torch.from_numpy(q[order]).to(getattr(ours, "device", "cpu"))
        )
        errors.append(np.abs(our_gradient.cpu().numpy() - gradient[order]).max() / (1 + np.abs(gradient).max()))
        gaps.append(our_value.item() - value)
        sizes.append(1 + abs(value))
    return np.nan_to_num([*errors, np.ptp(gaps) / max(sizes)], nan=np.inf).max()


def generated(text, parameters, count, data=None, device="cpu"):
    """The generated quantities of `count` draws, and any warning. `parameters` have that many rows."""
    generation = Generation(cn._model.running.BoundModel(from_stan(text), data, torch.float64))
    draws = {name: torch.as_tensor(each, dtype=torch.float64)[None] for name, each in parameters.items()}
    values, messages = generation.collect(draws, (1, count), 1, parse_device(device), generation.wanted(None))
    return {name: each[0].cpu() for name, each in values.items()}, messages

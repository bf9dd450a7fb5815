"""Each built-in function gives CmdStan's value and gradient."""

import json
import re

import numpy as np
import pytest
import torch

import cobnut as cn
from cobnut._stan.functions.builtins import IMPLEMENTED
from cobnut.integrations.stan import from_stan
from tests.stan.expressions import DIRECTION, GROUPS, POINTS, RESULTS, program_of

EXPECTED = json.loads(RESULTS.read_text())
# Stan cuts the series of these gradients short, or approximates the normal's tail.
ROUGH = re.compile(r"gamma_q|(gamma|chi_square|beta_neg_binomial)_l?c?cdf|ordered_probit")
UNFUSED = re.compile(r"generalized_inverse|singular_values|svd|qr[_(]")
APART = {"rough": ROUGH, "unfused": UNFUSED}
PARTS = {name: list(filter(pattern.search, EXPECTED)) for name, pattern in APART.items()}
PARTS |= {
    name: [each for each in group if each not in PARTS["rough"] + PARTS["unfused"]] for name, group in GROUPS.items()
}


def errors_of(expressions, **options):
    """In the sum of their values and of their gradients, at each point. A program that adds none has the Jacobians."""
    model, found = from_stan(program_of(each.partition(" = ")[0] for each in expressions)), []
    for which, own in ((0, options), (-1, options | {"engine": "batched"})):
        density = cn.compile(model, {"which": which}, **own)
        values, gradients = density.log_density_and_gradient(torch.from_numpy(POINTS).to(density.device))
        found.append(np.stack([values.cpu().numpy(), gradients.cpu().numpy() @ DIRECTION]))
    expected = np.sum([EXPECTED[each] for each in expressions], axis=0).reshape(2, 2).T
    return np.nan_to_num(np.abs(found[0] - found[1] - expected), nan=np.inf).max(1)


def check(name, **options):
    value, gradient = errors_of(PARTS[name], **options)
    assert value < 1e-8
    assert gradient < (1e-4 if name == "rough" else 1e-7)


@pytest.mark.slow_except("containers")
@pytest.mark.parametrize("name", PARTS)
def test_in_torch(name):
    check(name, engine="batched", device="cpu")


@pytest.mark.slow
@pytest.mark.parametrize("name", [each for each in PARTS if each != "unfused"])
def test_in_a_kernel(name, device):
    check(name, engine="fused", device=device)


def test_one_wrong_function_among_others_shows(monkeypatch):
    monkeypatch.setitem(IMPLEMENTED, "ordered_constrain", IMPLEMENTED["positive_ordered_constrain"])
    assert errors_of(["ordered_constrain(v)", "simplex_constrain(v)"], engine="batched", device="cpu").min() > 0.01

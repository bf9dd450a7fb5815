"""Each built-in function gives CmdStan's value and gradient, and each random number generator its distribution."""

import json

import torch

from cobnut.integrations.stan import from_stan
from tests.stan.expressions import DIRECTION, POINTS, RESULTS, program_of

EXPECTED = json.loads(RESULTS.read_text())


def found_for(density):
    results = [
        density.log_density_and_gradient(torch.from_numpy(q).to(getattr(density, "device", "cpu"))) for q in POINTS
    ]
    return [float(each) for value, gradient in results for each in (value, gradient.cpu().numpy() @ DIRECTION)]


def ours(expressions):
    return from_stan(program_of(each.partition(" = ")[0] for each in expressions))

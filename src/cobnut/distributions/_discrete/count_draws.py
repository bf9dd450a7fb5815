"""Draws that several families share, in a number of steps that does not depend on any value."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from cobnut import random
from cobnut.constraints._supports import widest_dtype
from cobnut.distributions._base.chance import Chance, FromOdds
from cobnut.distributions._base.discrete import uniform


def draw_boolean(chance: Chance, shape: torch.Size) -> Tensor:
    p, q = chance.p(), chance.q()
    return (uniform(shape, p.device) < torch.minimum(p, q)) != (q < p)


def draw_binomial(total: Tensor, chance: Chance) -> Tensor:
    """Counts the rarer outcome, since a probability near one has lost the digits of its complement."""
    p, q = chance.p(), chance.q()
    likely = (q < p) & (q >= 0)  # A probability above one goes to the sampler as it is, to be reported.
    rarer = random.binomial(total, torch.where(likely, q, p))
    return torch.where(likely, total - rarer, rarer)


def draw_negative_binomial(size: Tensor, odds: Tensor) -> Tensor:
    """A Poisson count whose rate has a gamma distribution. `size` has the shape of the draws."""
    return random.poisson(torch.where(size == 0, 0.0, random.gamma(torch.where(size == 0, 1.0, size)) * odds))


def draw_multinomial(total: Tensor, probs: Tensor) -> Tensor:
    """Splits each `total` between the halves of the classes, then their halves: one binomial draw a level."""
    classes, wide = probs.shape[-1], widest_dtype(probs.device)
    depth = math.ceil(math.log2(classes))
    weights, levels = pad(probs.to(wide), (0, 2**depth - classes)), []
    for _ in range(depth):
        levels.append(weights.unflatten(-1, (weights.shape[-1] // 2, 2)))
        weights = levels[-1].sum(-1)
    counts = total.to(wide).unsqueeze(-1)
    for pairs in reversed(levels):
        left, right = pairs.unbind(-1)
        drawn = draw_binomial(counts, FromOdds(left, torch.where(left + right == 0, 1.0, right)))
        counts = torch.stack([drawn, counts - drawn], -1).flatten(-2)
    return counts[..., :classes]

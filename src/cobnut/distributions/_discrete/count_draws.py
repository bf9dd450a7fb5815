"""Draws that several families share, in a number of steps that does not depend on any value."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from cobnut import random
from cobnut.constraints._supports import widest_dtype
from cobnut.distributions._base.discrete import uniform
from cobnut.distributions._base.probability import FromOdds, Probability


def draw_boolean(probability: Probability, shape: torch.Size) -> Tensor:
    """True with `probability`. It draws the rarer outcome, whose probability is the more accurate."""
    p, q = probability.p(), probability.q()
    return (uniform(shape, p.device) < torch.minimum(p, q)) != (q < p)


def draw_binomial(total: Tensor, probability: Probability) -> Tensor:
    """Counts the rarer outcome, since a probability near one has lost the digits of its complement."""
    p, q = probability.p(), probability.q()
    likely = (q < p) & (q >= 0)  # A probability above one goes to the sampler as it is, to be reported.
    rarer = random.binomial(total, torch.where(likely, q, p))
    return torch.where(likely, total - rarer, rarer)


def draw_negative_binomial(size: Tensor, odds: Tensor) -> Tensor:
    """A Poisson count whose rate has a gamma distribution. `size` has the shape of the draws."""
    return random.poisson(torch.where(size == 0, 0.0, random.gamma(torch.where(size == 0, 1.0, size)) * odds))


def draw_multinomial(total: Tensor, probs: Tensor) -> Tensor:
    """Splits each `total` between two halves of the classes, and so on down: one binomial draw for each level."""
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

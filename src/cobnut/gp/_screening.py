"""Variable screening: finds the inputs on which the outputs, or a fit's residuals, depend. It needs no model.

If a signal depends on a few inputs, points that are neighbours in those inputs have similar values, even if its length
scale is short. Moran's I measures that. Subsets of the inputs grow one input at a time, in a beam search. A pure
interaction shows in none of its smaller subsets, so a quicker test of every subset proposes those.
"""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from cobnut.gp._chunks import chunks

_NEIGHBOURS = (1, 4, 16)  # A short length scale shows in the nearest neighbour, and a faint signal in many.
_MOST_INPUTS = 4  # The largest subset that is tried.
_POINTS_ALONG = 4  # A subset of k inputs is tried only if there are this many points to the power k.
_BEAM = 32  # How many subsets grow to the next size. Scoring one costs about what one input adds to a kernel matrix.
_MOST_CENTRES = 512  # The most points whose neighbours are looked up.
_INTERACTION_LENGTHSCALE = 0.15  # Of an input's range. A few hundred points resolve nothing finer in three inputs.
_MOST_PRODUCTS = 2**33  # Subsets times pairs of points, in the test for interactions: about a second on one core.
_SIGNIFICANCE_LEVEL = 0.05  # About this share of fits that missed nothing are optimised again needlessly.


class Signal(NamedTuple):
    """The inputs in which a signal shows most clearly, and the distance along each over which it does."""

    inputs: list[int]
    distances: Tensor
    is_significant: bool

    def lengthscale(self, others: Tensor, stretch: float = 1) -> Tensor:
        lengths = others.clone()
        lengths[self.inputs] = stretch * self.distances
        return lengths


class _Trial(NamedTuple):
    score: float  # Standard normal if there is only noise.
    inputs: tuple[int, ...]
    radius: float  # The usual distance to the farthest of the neighbours that gave the score.


def screen_inputs(x: Tensor, values: Tensor) -> Signal | None:
    """The subset of inputs with the clearest signal, or None if there are too few points.

    `values` has a centred column for each task, with zero where an output is missing.
    """
    # Repeats of a point are neighbours in every subset, so they cannot tell subsets apart. They are merged.
    x, places = x.unique(dim=0, return_inverse=True)
    if len(x) < _POINTS_ALONG:
        return None
    columns = _standardised(values.new_zeros(len(x), values.shape[1]).index_put_((places,), values, accumulate=True))
    trials, searched = _beam_search(x, columns)
    best = max(trials)
    # With Bonferroni's correction.
    p_value = searched * columns.shape[1] * math.erfc(best.score / math.sqrt(2)) / 2
    # On a grid, neighbours may be no distance apart.
    spacings = torch.stack([x[:, each].unique().diff().median() for each in best.inputs])
    return Signal(list(best.inputs), spacings.clamp(min=best.radius), p_value < _SIGNIFICANCE_LEVEL)


def _standardised(values: Tensor) -> Tensor:
    """A column of unit variance for each task, and one for the tasks' first principal component.

    Outliers are clipped, since two side by side would look like a signal.
    """

    def scaled(columns: Tensor) -> Tensor:
        return (columns / columns.square().mean(0).sqrt()).nan_to_num()

    columns = scaled(values)
    if columns.shape[1] > 1:
        shared = columns @ torch.linalg.eigh(columns.mT @ columns).eigenvectors[:, -1:]
        columns = torch.cat([columns, scaled(shared)], 1)
    return scaled(columns.clamp(-2, 2))


def _beam_search(x: Tensor, columns: Tensor) -> tuple[list[_Trial], int]:
    """Scores all the inputs together, and the most promising small subsets. Also counts the subsets searched."""
    varying = (x != x[:1]).any(0).nonzero().flatten().tolist()
    trials = _score_subsets(x, columns, [tuple(varying)])
    beam: list[tuple[int, ...]] = [()]
    searched, pairs = 1, math.comb(min(len(x), _MOST_CENTRES), 2)
    for size in range(1, 1 + min(_MOST_INPUTS, len(varying) - 1, int(math.log(len(x), _POINTS_ALONG)))):
        grown = {tuple(sorted((*inputs, new))) for inputs in beam for new in varying if new not in inputs}
        possible = math.comb(len(varying), size)
        tests_all = size > 2 and len(grown) < possible <= _MOST_PRODUCTS / pairs
        subsets = sorted(grown.union(_interactions(x, columns, varying, size) if tests_all else ()))
        searched += possible if tests_all else len(grown)
        pieces = chunks(len(subsets), len(x) * min(len(x), _MOST_CENTRES))
        found = [trial for some in pieces for trial in _score_subsets(x, columns, subsets[some])]
        trials += found
        beam = [trial.inputs for trial in sorted(found, reverse=True)[:_BEAM]]
    return trials, searched


def _interactions(x: Tensor, columns: Tensor, inputs: list[int], size: int) -> list[tuple[int, ...]]:
    """The `_BEAM` subsets of that size with the strongest interaction of all their inputs.

    The statistic is yᵀ K y less its diagonal, where K is the product of each input's centred kernel, as in a functional
    ANOVA. One matrix product gives it for every choice of a subset's last two inputs.
    """
    count = min(len(x), _MOST_CENTRES)
    rows = torch.arange(count, device=x.device) * len(x) // count
    points, values = x[rows][:, inputs].float().mT / _INTERACTION_LENGTHSCALE, columns[rows].float()
    one, other = torch.triu_indices(count, count, 1, device=x.device)
    kernels = points.new_empty(len(inputs), len(one))
    for kernel, along in zip(kernels, points, strict=True):
        whole = (-(along - along.unsqueeze(1)).square() / 2).exp()
        means = whole.mean(0)
        centred = whole[one, other] - means[one] - means[other] + means.mean()
        kernel.copy_((centred / centred.norm()).nan_to_num())
    products = (values @ values.mT)[one, other]
    found: list[tuple[float, tuple[int, ...]]] = []
    for first in itertools.combinations(range(len(inputs) - 2), size - 2):
        rest = kernels[first[-1] + 1 :]
        scores = (rest * (products * kernels[list(first)].prod(0))) @ rest.mT
        last = torch.triu_indices(len(rest), len(rest), 1, device=x.device)
        best = scores[last[0], last[1]].topk(min(_BEAM, last.shape[1]))
        subsets = [(*first, *pair) for pair in (first[-1] + 1 + last.mT[best.indices]).tolist()]
        found += zip(best.values.tolist(), subsets, strict=True)
    return [tuple(inputs[place] for place in subset) for _, subset in sorted(found, reverse=True)[:_BEAM]]


def _score_subsets(x: Tensor, columns: Tensor, subsets: list[tuple[int, ...]]) -> list[_Trial]:
    """Moran's I for each subset of the inputs, as a z score: the largest over the columns and `_NEIGHBOURS`."""
    counts = [count for count in _NEIGHBOURS if _POINTS_ALONG * count <= len(x)]
    centres = torch.arange(0, len(x), math.ceil(len(x) / _MOST_CENTRES), device=x.device)
    points = x[:, torch.tensor(subsets, device=x.device)].movedim(1, 0)
    distances = torch.cdist(points[:, centres], points, compute_mode="donot_use_mm_for_euclid_dist")
    distances[:, range(len(centres)), centres] = math.inf
    distances, neighbours = distances.topk(counts[-1], largest=False)
    scores = []
    for count in counts:
        sums = sum(columns[neighbours[..., place]] for place in range(count))
        # A pair is counted twice if each is a centre and a neighbour of the other, as most are when all are centres.
        variance = len(centres) * count * (1 + len(centres) / len(x))
        scores.append((sums * columns[centres]).sum(1).amax(1) / math.sqrt(variance))
    best, choices = torch.stack(scores, 1).max(1)
    radii = distances[..., [count - 1 for count in counts]].median(1).values.gather(1, choices.unsqueeze(1))
    return list(map(_Trial, best.tolist(), subsets, radii.flatten().tolist()))

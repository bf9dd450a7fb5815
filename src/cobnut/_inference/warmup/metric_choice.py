"""Which metric a run may use, and how much of an estimated one is worth its cost."""

from dataclasses import dataclass

import numpy as np

METRICS = ("auto", "diagonal", "dense", "low_rank")
LARGEST_DENSE = 4096

_MOST_RANK, _FREELY_SEARCHED = 64, 24
_CUTOFF = 2.0  # A low-rank metric leaves out eigenvalues within this factor of 1, as nutpie's does.
# Smaller gains are mostly the noise of the estimate, which grows with the dimension. They do not repay the risk:
# a step that is long for the bulk of a hierarchical posterior can trap a chain in its funnel.
_LEAST_GAIN = {"dense": 1.5, "low_rank": 2.0}
_WALK = 4  # Up to this many times the variance, a direction is no slower than a scale parameter usually is.
_ESTIMATE_SHARE = 0.1  # The most time that an estimate may take, as a share of the rest of the run.


@dataclass(frozen=True)
class MetricPlan:
    form: str  # The most that the kernel can do: "diagonal", "dense" or "low_rank".
    most_rank: int = 0
    is_free: bool = False  # Whether warm-up decides how much of that to use.
    step_seconds: float = 0.0  # Predicted for all chains, with a diagonal metric.
    row_seconds: float = 0.0  # What each row of the pool's tables adds to that.

    def searched(self, dim: int) -> int:
        """In how many directions to estimate the correlations."""
        return dim if self.form == "dense" else min(dim, _FREELY_SEARCHED if self.is_free else _MOST_RANK + 8)

    def worth_estimating(self, draws: int, dim: int, steps_left: float) -> bool:
        """Whether to estimate the correlations from so many draws, given the predicted seconds of the algebra."""
        if not self.is_free:
            return self.form != "diagonal"
        side = min(self.searched(dim), draws)
        seconds = 2e-4 + 3e-9 * side**3 + 4e-10 * draws * dim * side
        return seconds <= _ESTIMATE_SHARE * steps_left * self.step_seconds

    def choose(self, values: np.ndarray, dim: int) -> tuple[np.ndarray, float]:
        """The places of the eigenvalues to use, and the predicted gain in effective draws a second."""
        distances = np.abs(np.log(values))
        order, far = np.argsort(-distances), int((distances > np.log(_CUTOFF)).sum())
        if self.form == "dense":
            ranks = np.array([len(values)])
        else:
            ranks = np.arange(0 if self.is_free else min(far, self.most_rank), min(far, self.most_rank) + 1)
        # The steps that a draw needs are about (Σ (largest sd / sd)⁴)^¼ (Langmore et al., arXiv:1905.09813).
        left = np.where(np.arange(len(values)) < np.append(0, ranks)[:, None], 1.0, values[order])
        longest = left.max(1, initial=1)
        # Among many dimensions the rest end the tree, so a chain crosses the longest one as a random walk does.
        crossing = longest**0.5 if self.form == "dense" else np.maximum(longest**0.5, longest / _WALK)
        steps = crossing * ((left**-2).sum(1) + dim - len(values)) ** 0.25
        gains = steps[0] / steps[1:] / (1 + ranks * self.row_seconds / (self.step_seconds or 1))
        best = int(gains.argmax())
        declines = self.is_free and gains[best] < _LEAST_GAIN[self.form]
        return order[: 0 if declines else int(ranks[best])], float(gains[best])


DIAGONAL = MetricPlan("diagonal")


def plan_metric(metric: str, dim: int, step_seconds: float, row_seconds: float) -> MetricPlan:
    if metric == "dense" and dim > LARGEST_DENSE:
        raise ValueError(
            f"metric='dense' takes at most {LARGEST_DENSE:,} dimensions, and the model has {dim:,}. "
            "Use metric='low_rank'."
        )
    if metric == "diagonal" or (metric == "auto" and dim == 1):
        return DIAGONAL
    form, is_free = metric, metric == "auto"
    if is_free:
        dense_is_cheap = dim <= 32 or (dim <= 256 and dim * row_seconds <= step_seconds / 4)
        form = "dense" if dense_is_cheap else "low_rank"
    return MetricPlan(form, dim if form == "dense" else min(dim, _MOST_RANK), is_free, step_seconds, row_seconds)

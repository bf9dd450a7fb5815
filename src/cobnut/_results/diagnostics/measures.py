"""Compute any set of statistics in one pass over the draws, sharing the work that they have in common."""

import contextlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, cached_property

import torch
from torch import Tensor

from cobnut._results.diagnostics import ranks
from cobnut._results.diagnostics.chunks import chunks
from cobnut._results.diagnostics.compiled import KERNEL_COLUMNS, CompiledMeasures
from cobnut._results.diagnostics.ess import effective_size
from cobnut._results.diagnostics.rhat import grouped_rhat, lasting_rhat, plain_rhat
from cobnut._results.io.mapped import working_device

# Each half of a split chain needs two draws to have a variance.
MIN_SPLIT_DRAWS = 4
# Fewer values in all would not repay compiling a kernel, and the kernel counts an element's draws in 32 bits.
FEWEST_COMPILED, MOST_COMPILED_DRAWS = 2**18, 2**27


class Chunk:
    """The draws (element, chain, draw) of some elements. Each public method gives one value an element."""

    def __init__(self, draws: Tensor, score_table: Callable[[int, torch.device], Tensor]) -> None:
        self._draws = draws
        self._rows = draws.flatten(1)
        self._score_table = score_table
        self._can_split = draws.shape[2] >= MIN_SPLIT_DRAWS

    def lowest(self) -> Tensor:
        return self._range[0]

    def highest(self) -> Tensor:
        return self._range[1]

    def mean(self) -> Tensor:
        # Rounding in the sum would give a constant a small spread.
        return torch.where(self.lowest() == self.highest(), self.lowest(), self._rows.mean(1))

    def sd(self) -> Tensor:
        deviations, scale = self._deviations
        return scale * (deviations.square().sum((1, 2)) / (self._rows.shape[1] - 1)).sqrt()

    def quantile(self, probability: float) -> Tensor:
        return ranks.quantile(self._sorted[0], probability).masked_fill(self.lowest().isnan(), math.nan)

    def rhat(self) -> Tensor:
        return self._defined(lambda: self._worse_of_bulk_and_folded(plain_rhat))

    def lasting_rhat(self) -> Tensor:
        return self._defined(lambda: self._worse_of_bulk_and_folded(lasting_rhat))

    def nested_rhat(self, superchains: int, chain_order: Tensor) -> Tensor:
        """`chain_order` lists the chains so that each superchain's are consecutive."""

        def regrouped(series: Tensor) -> Tensor:
            by_chain = series.unflatten(1, (len(chain_order), -1))[:, chain_order]
            return grouped_rhat(by_chain.flatten(1, 2), superchains)

        return self._worse_of_bulk_and_folded(regrouped).where(self._varies, math.nan)

    def ess_bulk(self) -> Tensor:
        return self._defined(lambda: effective_size(self._bulk))

    def ess_tail(self) -> Tensor:
        def at(probability: float) -> Tensor:
            below = self._draws <= self.quantile(probability)[:, None, None]
            return effective_size(self._split(below).double())

        return self._defined(lambda: torch.minimum(at(0.05), at(0.95)))

    def mcse_mean(self) -> Tensor:
        return self._defined(lambda: self.sd() / effective_size(self._split(self._deviations[0])).sqrt())

    def mcse_sd(self) -> Tensor:
        def delta_method() -> Tensor:
            deviations, scale = self._deviations
            squares = deviations.square()
            # The squares' own ESS: NUTS often estimates a mean far better than it does a variance.
            error = squares.var((1, 2), correction=0) / effective_size(self._split(squares))
            return scale * (error / squares.mean((1, 2))).sqrt() / 2

        return self._defined(delta_method)

    def value_of(self, statistic: "Statistic") -> Tensor:
        return statistic(self)

    @property
    def draws(self) -> Tensor:
        return self._draws

    @property
    def scores(self) -> Tensor:
        """The normal score of each draw's rank, (element, chain, draw). The middle draw of an odd number is dropped."""
        return self._bulk.reshape(*self._draws.shape[:2], -1)

    def _defined(self, diagnostic: Callable[[], Tensor]) -> Tensor:
        if not self._can_split:
            return torch.full_like(self.lowest(), math.nan)
        return diagnostic().where(self._varies, math.nan)

    def _worse_of_bulk_and_folded(self, ratio: Callable[[Tensor], Tensor]) -> Tensor:
        # fmax, because an evenly split two-valued quantity folds to a constant, whose ratio is NaN.
        return torch.fmax(ratio(self._bulk), ratio(self._folded))

    def _split(self, series: Tensor) -> Tensor:
        """Make each chain's halves consecutive rows, dropping the middle draw of an odd number."""
        if not self._can_split:
            return series
        half, odd = divmod(series.shape[2], 2)
        if odd:
            series = torch.cat([series[..., :half], series[..., half + 1 :]], 2)
        return series.reshape(len(series), -1, half)

    @cached_property
    def _range(self) -> tuple[Tensor, Tensor]:
        return self._rows.amin(1), self._rows.amax(1)

    @cached_property
    def _varies(self) -> Tensor:
        low, high = self._range
        return low.isfinite() & high.isfinite() & (low < high)

    @cached_property
    def _deviations(self) -> tuple[Tensor, Tensor]:
        """Centred draws within [-1, 1], whose fourth powers cannot overflow, and their scale."""
        mean = self.mean()
        scale = torch.maximum(self.highest() - mean, mean - self.lowest())
        return (self._draws - mean[:, None, None]) / scale.where(scale > 0, 1)[:, None, None], scale

    @cached_property
    def _sorted(self) -> tuple[Tensor, Tensor]:
        return self._rows.sort(1)

    @cached_property
    def _sorted_split(self) -> tuple[Tensor, Tensor]:
        """The sorted draws that splitting keeps, and their places among all the draws."""
        ordered, order = self._sorted
        draws = self._draws.shape[2]
        if self._can_split and draws % 2:
            kept = order % draws != draws // 2
            ordered, order = ordered[kept].view(len(kept), -1), order[kept].view(len(kept), -1)
        # A NaN would break the merge in folding. These elements' results are discarded anyway.
        return ordered.where(self._varies[:, None], 0), order

    @cached_property
    def _bulk(self) -> Tensor:
        return self._scored(ranks.scores)

    @cached_property
    def _folded(self) -> Tensor:
        return self._scored(ranks.folded_scores)

    def _scored(self, score: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        ordered, order = self._sorted_split
        values = score(ordered, self._score_table(ordered.shape[1], ordered.device))
        return self._split(torch.empty_like(self._rows).scatter_(1, order, values).view_as(self._draws))


Statistic = Callable[[Chunk], Tensor]

SUMMARY: dict[str, Statistic] = {
    "mean": Chunk.mean,
    "sd": Chunk.sd,
    "q5": lambda chunk: chunk.quantile(0.05),
    "q50": lambda chunk: chunk.quantile(0.5),
    "q95": lambda chunk: chunk.quantile(0.95),
    "mcse_mean": Chunk.mcse_mean,
    "mcse_sd": Chunk.mcse_sd,
    "ess_bulk": Chunk.ess_bulk,
    "ess_tail": Chunk.ess_tail,
    "r_hat": Chunk.rhat,
}
USUAL: dict[str, Statistic] = {"lowest": Chunk.lowest, "highest": Chunk.highest, **SUMMARY}
"""What the summary and the checks need of every element. On the CPU, one kernel computes them all."""


class _CompiledChunk(Chunk):
    """Starts from what the kernel has found, and finishes the elements that it left."""

    def __init__(
        self, draws: Tensor, score_table: Callable[[int, torch.device], Tensor], compiled: CompiledMeasures
    ) -> None:
        super().__init__(draws, score_table)
        found = compiled(draws)
        left = found.columns[:, KERNEL_COLUMNS.index("ess_bulk")].isnan()
        if left.any():
            rest = Chunk(draws[left], score_table)
            found.columns[left] = torch.stack([USUAL[name](rest) for name in KERNEL_COLUMNS], 1)
            if compiled.keeps_scores:
                found.bulk[left], found.folded[left] = rest._bulk, rest._folded
        if compiled.keeps_scores:
            self._bulk, self._folded = found.bulk, found.folded
        self._known = dict(zip((USUAL[name] for name in KERNEL_COLUMNS), found.columns.unbind(1), strict=True))

    def value_of(self, statistic: Statistic) -> Tensor:
        return self._known[statistic] if statistic in self._known else statistic(self)


def _compiled_for(variables: Sequence[Tensor], statistics: Iterable[Statistic]) -> CompiledMeasures | None:
    if sum(each.numel() for each in variables) >= FEWEST_COMPILED and working_device(list(variables)).type == "cpu":
        chains, draws = variables[0].shape[:2]
        if draws >= MIN_SPLIT_DRAWS and chains * draws <= MOST_COMPILED_DRAWS:
            with contextlib.suppress(RuntimeError):  # A saved fit can be summarised without a C compiler.
                return CompiledMeasures(chains, draws, keeps_scores=not set(statistics) <= set(USUAL.values()))
    return None


def measure(variables: Sequence[Tensor], statistics: Mapping[str, Statistic]) -> dict[str, Tensor]:
    """Return each statistic as a float64 vector over all the variables' elements, in row-major order."""
    size = sum(math.prod(variable.shape[2:]) for variable in variables)
    device = variables[0].device if variables else torch.device("cpu")
    table = torch.full((len(statistics), size), math.nan, dtype=torch.float64, device=device)
    score_table, compiled = cache(ranks.score_table), _compiled_for(variables, statistics.values())
    start = 0
    for draws in chunks(variables, is_compiled=bool(compiled)):
        if draws.numel():
            chunk = _CompiledChunk(draws, score_table, compiled) if compiled else Chunk(draws, score_table)
            table[:, start : start + len(draws)] = torch.stack(list(map(chunk.value_of, statistics.values())))
        start += len(draws)
    return dict(zip(statistics, table, strict=True))

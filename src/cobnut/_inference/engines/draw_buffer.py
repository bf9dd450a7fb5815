"""The device's memory for kept draws and their statistics, and how those reach the host."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cobnut._density.traced import TracedModel
from cobnut._inference.engines.sampler import NEVER, Statistic
from cobnut._inference.engines.settings import Settings
from cobnut._runtime import Target
from cobnut._runtime.async_download import AsyncDownload
from cobnut._runtime.host import Host
from cobnut._runtime.opencl import OpenCL

_WINDOW_BYTES, _HOST_WINDOW_BYTES, _SHORTEST_HOST_WINDOW = 2**26, 2**21, 32
_DOWNLOAD_CHUNK_SECONDS = 0.02  # Short chunks leave little to copy after the last.
_DIAGNOSTIC_BYTES = 200  # For each draw: diagnostics need room to sort.

Draws = tuple[dict[str, Tensor], dict[str, Tensor]]
"""Values and statistics by name, each shaped (chain, draw, ...)."""


def dropped_names(traced: TracedModel, names: Sequence[str]) -> list[str]:
    """The parameters that are not among the kept `names`."""
    kept = set(names)
    return [name for name in traced.shapes if name in traced.free_shapes and name not in kept]


def computed_names(traced: TracedModel, names: Sequence[str]) -> list[str]:
    """The variables in the row that is computed for each draw."""
    return [*names, *dropped_names(traced, names)]


class KeptValues(NamedTuple):
    """The numbers that are kept of each draw. They begin the row that is computed for it."""

    size: int
    dtype: torch.dtype
    split: Callable[[Tensor], dict[str, Tensor]]  # Names the parts of the last axis.
    chains_per_fit: int | None = None  # If the chains belong to several fits.
    dropped: range = range(0)  # The rest of the row, of which only running moments are kept.

    @classmethod
    def of(cls, traced: TracedModel, names: Sequence[str]) -> "KeptValues":
        size, end = traced.size_of(names), traced.size_of(computed_names(traced, names))
        return cls(size, traced.dtype, lambda values: traced.split(values, names), dropped=range(size, end))

    @property
    def row_size(self) -> int:
        return max(self.size, self.dropped.stop)


def no_draws(kept: KeptValues, statistics: Sequence[Statistic], chains: int) -> Draws:
    """What an engine's results are before the first draw."""
    values = torch.empty(chains, 0, kept.size, dtype=kept.dtype, device="cpu")
    return kept.split(values), {each.name: values.new_empty(chains, 0, dtype=each.dtype) for each in statistics}


class DrawBuffer:
    """Has room for `window` draws of each chain. That is all of them, unless they leave for a store.

    A run that is extended keeps its window, which the kernel knows, and empties it into larger arrays.
    """

    chunk_seconds = math.inf  # The longest that an engine should run between two calls of `note_progress`.
    drain: Callable[[], None] | None = None  # Takes the draws out of a full window.

    def __init__(self, target: Target, settings: Settings, kept: KeptValues, statistics: Sequence[Statistic]) -> None:
        self._target, self._settings, self.kept, self._statistics = target, settings, kept, statistics
        self._draw_bytes = settings.chains * (kept.size * kept.dtype.itemsize + 8 * len(statistics))
        self.window = min(settings.kept, self._longest_window()) if settings.streams else settings.kept
        self._emptied = 0  # Kept draws before the window.
        self._whole: list[Tensor] = []  # The values and statistics of an extended run.

    def _longest_window(self) -> int:
        most = max(1, _WINDOW_BYTES // self._draw_bytes)
        on_host = max(_SHORTEST_HOST_WINDOW, _HOST_WINDOW_BYTES // self._draw_bytes)
        return min(most, on_host) if self._target.simd else most

    def allocate(self, other_bytes: int) -> None:
        """Raises MemoryError unless the draws fit beside `other_bytes`, with room for what follows the run."""
        settings, target, kept = self._settings, self._target, self.kept
        rows, columns = (settings.chains, self.window), len(self._statistics)
        own = math.prod(rows) * (kept.size * kept.dtype.itemsize + columns * target.wide.itemsize)
        # At the end the statistics are converted to their own types, and one fit at a time is diagnosed.
        per_draw = _DIAGNOSTIC_BYTES * (kept.chains_per_fit or settings.chains) + 8 * columns * settings.chains
        self._check_room(other_bytes + own, 0 if settings.streams else per_draw * settings.kept)
        self.values = target.allocate((*rows, kept.size), kept.dtype)
        self.statistics = target.allocate((*rows, columns), target.wide)

    def _check_room(self, working: int, afterwards: int) -> None:
        self._require(self._target, working + afterwards)

    def has_room_for(self, kept: int) -> bool:
        """Whether the run could be extended to so many draws a chain, and then diagnosed."""
        if self._settings.streams:
            return True
        target = Host() if isinstance(self._target, OpenCL) else self._target
        return kept * (self._draw_bytes + _DIAGNOSTIC_BYTES * self._settings.chains) <= 0.95 * target.free_bytes()

    def extend(self, settings: Settings) -> None:
        """`settings` have more draws."""
        if not settings.streams:
            shapes = (self.kept.size, self.kept.dtype), (len(self._statistics), self._target.wide)
            rows, device = (settings.chains, settings.kept), self._target.device
            longer = [torch.empty(*rows, size, dtype=dtype, device=device) for size, dtype in shapes]
            for new, old in zip(longer, self._whole, strict=False):
                new[:, : self._emptied] = old[:, : self._emptied]
            self._whole = longer
        self._settings = settings

    def _copy_window(self, end: int) -> None:
        for whole, window in zip(self._whole, (self.values, self.statistics), strict=True):
            whole[:, self._emptied : end] = self._target.download(window)[:, : end - self._emptied]

    def _require(self, target: Target, needed: int) -> None:
        if needed > 0.95 * (free := target.free_bytes()):
            raise MemoryError(
                f"{self._settings.chains:,} chains of {self._settings.kept:,} kept draws of {self.kept.size:,} values "
                f"need {needed / 2**30:,.1f} GiB of memory, and {target.name} has {free / 2**30:,.1f} GiB free. Ask "
                "for fewer chains or draws, keep every n-th draw with thin=, name the variables to keep in keep=, "
                "or send the draws to the disk with store=."
            )

    @property
    def full_at(self) -> int:
        """The iteration at which the window is full, if more draws are to come."""
        end = self._emptied + self.window
        return self._settings.warmup + end * self._settings.thin if end < self._settings.kept else NEVER

    def note_progress(self, count: int) -> None:
        """Says that every chain has `count` kept draws."""

    def empty(self) -> None:
        """Makes room for the next window."""
        if self._whole:
            self._copy_window(self._emptied + self.window)
        else:
            assert self.drain, "Draws that do not fit the window must have a store to go to."
            self.drain()
        self._emptied += self.window

    def skip_to(self, count: int) -> None:
        """Goes on from a checkpoint at which every chain had `count` kept draws."""
        self._emptied = min(count, self._settings.kept - 1) // self.window * self.window

    def span(self, first: int, end: int) -> Draws:
        """Those kept draws, which must lie in the window. A chain that lacks one has something else in its place."""
        places = slice(first - self._emptied, end - self._emptied)
        return self._named(*(self._target.download(each)[:, places] for each in (self.values, self.statistics)))

    def results(self, count: int) -> Draws:
        """The first `count` draws, when the chains have stopped."""
        if not self._whole:
            return self.span(0, count)
        self._copy_window(count)
        return self._named(*(each[:, :count] for each in self._whole))

    def _named(self, values: Tensor, statistics: Tensor) -> Draws:
        columns = zip(self._statistics, statistics.unbind(-1), strict=True)
        return self.kept.split(values), {each.name: column.to(each.dtype, copy=True) for each, column in columns}


class DownloadedDraws(DrawBuffer):
    """Torch cannot read an OpenCL device's memory, so the draws are copied to the host while the run goes on."""

    def allocate(self, other_bytes: int) -> None:
        super().allocate(other_bytes)
        self._downloads = AsyncDownload(self.values), AsyncDownload(self.statistics)
        if self._draw_bytes * self._settings.kept > _WINDOW_BYTES:
            self.chunk_seconds = _DOWNLOAD_CHUNK_SECONDS

    def _check_room(self, working: int, afterwards: int) -> None:
        self._require(self._target, working)
        self._require(Host(), self._draw_bytes * self._settings.kept + afterwards)

    def note_progress(self, count: int) -> None:
        for download in self._downloads:
            download.offer(count)

    def results(self, count: int) -> Draws:
        return self._named(*(download.result(count)[:, :count] for download in self._downloads))


def draw_buffer(target: Target, settings: Settings, kept: KeptValues, statistics: Sequence[Statistic]) -> DrawBuffer:
    is_filled_once = not (settings.streams or settings.may_extend)
    kind = DownloadedDraws if isinstance(target, OpenCL) and is_filled_once else DrawBuffer
    return kind(target, settings, kept, statistics)

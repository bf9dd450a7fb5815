"""What both engines share: the chains' memory, their meetings, and their results."""

import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cobnut._density.traced import TracedModel
from cobnut._inference.engines.settings import Settings
from cobnut._inference.warmup.metric_choice import MetricPlan
from cobnut._inference.warmup.pool import AGREEMENT, NEVER, Pool, Report, median
from cobnut._inference.warmup.strays import FIRST_JUDGED, Regions, find_strays, judges_at
from cobnut._model.layout import Layout
from cobnut._runtime import Memory, Target, defines, kernel_source
from cobnut._runtime.async_download import Landing
from cobnut._runtime.host import Host
from cobnut._runtime.opencl import OpenCL

_STAT_TYPES = {
    "lp": torch.float64,
    "diverging": torch.bool,
    "energy": torch.float64,
    "n_steps": torch.int64,
    "tree_depth": torch.int64,
    "reached_max_treedepth": torch.bool,
    "step_size": torch.float64,
    "acceptance_rate": torch.float64,
}

# These mirror chain.h, which refuses to compile if the sizes disagree.
_CHAIN_BYTES, WORK_VECTORS, _FIRST_ESTIMATOR, _FIXED_VECTORS = 320, 5, 14, 22
_FINISHED, _FAILED = 4, 5

_LANDING_SECONDS = 0.02  # Short chunks leave little to copy after the last.
_KEPT = ("values", "stats")
_WINDOW_BYTES, _HOST_WINDOW_BYTES, _SHORTEST_HOST_WINDOW = 2**26, 2**21, 32

Arrays = dict[str, tuple[tuple[int, ...], torch.dtype]]


class Progress(NamedTuple):
    slowest: int  # Iterations of the chain that has fewest, warm-up included.
    total: int
    divergences: int
    finished: bool
    steps: int  # The most that any chain has taken since the last report.


class Engine:
    """A chain's vectors are rows of `layout`, rounded up to `stride`.

    The device has room for `window` kept draws of each chain. If those are not all, chains stop when it is full.
    """

    name: str
    chunk_seconds: float
    lanes: int
    notes: Sequence[str] = ()
    state_arrays: Sequence[str] = ("states", "vectors", "pool", "history")
    drain: Callable[[], None] | None = None  # Takes the draws out of a full window.

    def __init__(
        self,
        traced: TracedModel,
        target: Target,
        settings: Settings,
        names: Sequence[str],
        layout: Layout,
        plan: MetricPlan,
        kept_size: int | None = None,
    ) -> None:
        self._traced, self._target, self.settings, self._names, self._layout = traced, target, settings, names, layout
        self._stride = -(-layout.size // 8) * 8
        self._kept_size = traced.size_of(names) if kept_size is None else kept_size
        self._stat_types, self.device = _stat_types(traced), target.device
        self._wide = np.dtype(f"f{target.wide.itemsize}")
        self.pool = Pool(settings, plan, layout)
        self._evaluations, self._iterations, self._pooled = np.zeros((3, settings.chains), np.int64)
        self.strays: set[int] = set()
        self.failed: list[int] = []  # The chains that found no starting point.
        self._draw_bytes = settings.chains * (self._kept_size * traced.dtype.itemsize + 8 * len(self._stat_types))
        self._lands = isinstance(target, OpenCL) and not settings.streams
        self.window = min(settings.kept, self._longest_window()) if settings.streams else settings.kept
        if self._lands and self._draw_bytes * settings.kept > _WINDOW_BYTES:
            self.chunk_seconds = _LANDING_SECONDS
        self._emptied = 0  # Kept draws before the window.

    def _longest_window(self) -> int:
        most = max(1, _WINDOW_BYTES // self._draw_bytes)
        on_host = max(_SHORTEST_HOST_WINDOW, _HOST_WINDOW_BYTES // self._draw_bytes)
        return min(most, on_host) if self._target.simd else most

    def _sizes(self, simd: bool) -> str:
        return defines(
            {
                "DIM": self._layout.size,
                "STRIDE": self._stride,
                "SPAN": self._stride if simd else self._layout.size,  # SIMD loops are quicker without a remainder.
                "CHAIN_BYTES": _CHAIN_BYTES,
                "FIRST_ESTIMATOR": _FIRST_ESTIMATOR,
                "FIXED_VECTORS": _FIXED_VECTORS,
                "STAT_COUNT": len(self._stat_types),
                "POOL_ROWS": self.pool.rows,
                "METRIC_IS_DENSE": int(self.pool.is_dense),
                "WITNESSES": self.pool.witnesses,
                "AGREEMENT": AGREEMENT,
                "FIRST_JUDGED": FIRST_JUDGED,
            }
        )

    def _sampler(self, kernel: str) -> str:
        headers = (
            "nuts/chain.h",
            "nuts/metric.h",
            "nuts/tree.h",
            "warmup/adaptation.h",
            "warmup/pool.h",
            "nuts/nuts.h",
            f"engines/{kernel}",
        )
        return kernel_source("cobnut.random", "philox.h") + kernel_source("cobnut._inference", *headers)

    def _allocate(self, own: Arrays, other_bytes: int, starts: Tensor | None) -> list[Memory | int]:
        """Returns SAMPLER_PARAMETERS. `starts` broadcasts to `(chains, dim)`; a chain fills in its NaNs."""
        settings, target, real = self.settings, self._target, self._traced.dtype
        chains = settings.chains
        if target.wide == torch.float32 and settings.warmup + settings.draws > 2**24:  # The notice counts in `wide`.
            raise ValueError(
                f"draws={settings.draws:,} is too many for {target.name}, which has no float64. Keep warmup and draws "
                f"to {2**24:,} together, and run more chains."
            )
        shared: Arrays = {
            "notice": ((len(self.pool.notice),), target.wide),
            "pool": ((1 + 2 * self.pool.rows, self._stride), real),
            "history": ((self.pool.length, self.pool.witnesses, 2, self._stride), real),
            "states": ((chains, _CHAIN_BYTES // 8), torch.int64),
            "vectors": ((chains, _FIXED_VECTORS + 3 * settings.max_depth, self._stride), real),
            "starts": ((chains, self._layout.size), real),
            "stats": ((chains, self.window, len(self._stat_types)), target.wide),
        }
        arrays = shared | {"values": ((chains, self.window, self._kept_size), real)} | own
        working = other_bytes + sum(math.prod(shape) * dtype.itemsize for shape, dtype in arrays.values())
        # Statistics are converted to their own types at the end, and diagnostics need room to sort.
        afterwards = (200 * self._diagnosed_chains + 8 * len(self._stat_types) * chains) * settings.kept
        afterwards *= not settings.streams
        self._check_room(target, working + afterwards * (not self._lands))
        if self._lands:
            self._check_room(Host(), self._draw_bytes * settings.kept + afterwards)
        self._memory = {
            name: target.allocate(shape, dtype, zeroed=name not in (*_KEPT, "spilled"))
            for name, (shape, dtype) in arrays.items()
        }
        self._landings = {name: Landing(self._memory[name]) for name in _KEPT if self._lands}
        rows = torch.full((*(() if starts is None else starts.shape[:-1]), self._layout.size), math.inf, dtype=real)
        rows[..., self.pool.places] = math.nan if starts is None else starts.to(real)
        target.overwrite(self._memory["starts"], rows)
        self._post()
        self._chose_starts = starts is None
        counts = (
            chains,
            signed(settings.seed),
            settings.warmup,
            settings.draws,
            settings.thin,
            self.window,
            settings.max_depth,
        )
        return [*counts, *(self._memory[name] for name in shared)]

    @property
    def _diagnosed_chains(self) -> int:
        return self.settings.chains

    def _check_room(self, target: Target, needed: int) -> None:
        if needed > 0.95 * (free := target.free_bytes()):
            raise MemoryError(
                f"{self.settings.chains:,} chains of {self.settings.kept:,} kept draws of {self._kept_size:,} values "
                f"need {needed / 2**30:,.1f} GiB of memory, and {target.name} has {free / 2**30:,.1f} GiB free. Ask "
                "for fewer chains or draws, keep every n-th draw with thin=, name the variables to keep in keep=, "
                "or send the draws to the disk with store=."
            )

    @property
    def _window_end(self) -> int:
        """The iteration at which the window is full, if more draws are to come."""
        end = self._emptied + self.window
        return self.settings.warmup + end * self.settings.thin if end < self.settings.kept else NEVER

    def _post(self) -> None:
        notice = self.pool.notice._replace(next_meeting=min(self.pool.notice.next_meeting, self._window_end))
        self._target.overwrite(self._memory["notice"], torch.from_numpy(np.array(notice, self._wide)))

    def _fetch(self, name: str) -> Tensor:
        return self._target.download(self._memory[name])

    def advance(self, steps: int) -> None:
        """Starts up to `steps` more leapfrog steps of each chain. Results do not depend on how steps are divided."""
        raise NotImplementedError

    def position(self, chain: int) -> Tensor:
        raise NotImplementedError

    def points_with_bad_gradients(self) -> dict[int, Tensor]:
        """By chain, the last point after warm-up at which the density was finite and its gradient was not."""
        points, gradients = self._fetch("vectors")[:, _FIRST_ESTIMATOR : _FIRST_ESTIMATOR + 2].unbind(1)
        chains = (~gradients.isfinite().all(1) & points.isfinite().all(1)).nonzero().flatten()
        return dict(zip(chains.tolist(), points[chains].cpu()[:, self.pool.places], strict=True))

    def _collect(self, everything: bool) -> None:
        """Brings kept draws into "values", if the kernel has not."""

    def progress(self, last: bool = False) -> Progress:
        """Waits for the steps under way. If every chain has reached a meeting, holds it."""
        states = self._fetch("states").numpy(force=True)  # On the CPU, the chains' own memory.
        phase, iteration, divergences, evaluations, pooled = states[:, :5].T.copy()
        steps, self._evaluations = int((evaluations - self._evaluations).max()), evaluations
        self._iterations, self._pooled, self.failed = iteration, pooled, (phase == _FAILED).nonzero()[0].tolist()
        slowest = self._slowest()
        full = slowest == self._window_end
        self._collect(last or full)
        for landing in self._landings.values():
            landing.offer(self.common_count())
        if full and self.drain:
            self.drain()
            self._emptied += self.window
            self._post()
        if slowest == self.pool.notice.next_meeting and not (last or self.failed):
            self._meet(states, pooled != 0)
        # Chains that pool would wait for ever for one that has failed.
        finished = bool(phase.min() >= _FINISHED or (self.failed and self.settings.pools))
        return Progress(slowest, int(iteration.sum()), int(divergences.sum()), finished, steps)

    def _slowest(self) -> int:
        """The fewest iterations of any chain that has started."""
        started = np.delete(self._iterations, self.failed) if self.failed else self._iterations
        return int(started.min(initial=self.settings.warmup + self.settings.draws))

    @property
    def unpooled(self) -> list[int]:
        """The chains that have metrics of their own, as of the last `progress`."""
        return [int(chain) for chain in np.flatnonzero(self._pooled == 0)]

    def _meet(self, states: np.ndarray, pooled: np.ndarray) -> None:
        step_sizes, *regions = states[:, 6:].view(self._wide)[:, :4].T
        strays = guides = np.empty(0, np.int64)
        if self._chose_starts and judges_at(self.pool.notice.next_meeting, self.settings.warmup):
            strays, guides = find_strays(Regions(*regions), self._traced.dim)
        report = Report(strays, median(self._evaluations), states[pooled, 5], step_sizes[pooled])
        if len(strays):
            self._move(strays, guides, states)
        table = self.pool.meet(lambda: self._fetch("history"), report)
        if table is not None:
            self._target.overwrite(self._memory["pool"], table)
        self._post()

    def _move(self, strays: np.ndarray, guides: np.ndarray, states: np.ndarray) -> None:
        """Each stray becomes a copy of its guide, but for its number, and so its random stream."""
        self.strays.update(strays.tolist())
        moved = states.copy()
        moved[strays, 4:] = states[guides, 4:]
        moved[strays, 0] = states[guides, 0]
        self._target.overwrite(self._memory["states"], torch.from_numpy(moved))
        for name in self._memory.keys() & {"vectors", "positions", "gradients"}:
            rows = self._fetch(name)
            for stray, guide in zip(strays.tolist(), guides.tolist(), strict=True):
                rows[stray] = rows[guide]
            self._target.overwrite(self._memory[name], rows)

    def results(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Values and statistics of the draws that every chain has reached."""
        self.progress(last=True)
        count = self.common_count()
        values, columns = (self._landings[name].result(count) if self._lands else self._fetch(name) for name in _KEPT)
        return self._named(values[:, :count], columns[:, :count])

    def _named(self, values: Tensor, columns: Tensor) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        pairs = zip(self._stat_types.items(), columns.unbind(-1), strict=True)
        return self._split(values), {name: column.to(dtype, copy=True) for (name, dtype), column in pairs}

    def _split(self, values: Tensor) -> dict[str, Tensor]:
        return self._traced.split(values, self._names)

    def counts(self) -> np.ndarray:
        """Each chain's kept draws, as of the last `progress`."""
        return np.maximum(self._iterations - self.settings.warmup, 0) // self.settings.thin

    def common_count(self) -> int:
        """The kept draws that every chain has, but for those that never started."""
        if len(self.failed) == self.settings.chains:
            return 0
        return max(self._slowest() - self.settings.warmup, 0) // self.settings.thin

    def in_window(self, first: int, end: int) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Those kept draws. A chain that has not reached one has something else in its place."""
        self._collect(everything=True)
        places = slice(first - self._emptied, end - self._emptied)
        return self._named(*(self._fetch(name)[:, places] for name in _KEPT))

    def checksum(self) -> int:
        """Of the chains' counts and momenta, which any difference in their past soon reaches."""
        parts = self._fetch("states")[:, :4], self._fetch("vectors")[:, 2]
        return zlib.crc32(b"".join(part.numpy(force=True).tobytes() for part in parts))

    def state(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """Arrays, and JSON, from which `restore` goes on. Call it straight after `progress`."""
        arrays = {name: self._fetch(name).numpy(force=True) for name in self.state_arrays}
        return arrays, {"adaptation": self.pool.state(), "strays": sorted(self.strays)}

    def restore(self, state: dict[str, Any]) -> None:
        for name in self.state_arrays:
            self._target.overwrite(self._memory[name], torch.from_numpy(state[name]))
        self.pool.restore(state["adaptation"])
        self.strays = set(state["strays"])
        phase, self._iterations, _, self._evaluations = state["states"][:, :4].T
        self.failed = np.flatnonzero(phase == _FAILED).tolist()
        self._emptied = min(self.common_count(), self.settings.kept - 1) // self.window * self.window
        self._post()


def signed(seed: int) -> int:
    """The same 64 bits, as a kernel takes them."""
    return (seed + 2**63) % 2**64 - 2**63


def _stat_types(traced: TracedModel) -> dict[str, torch.dtype]:
    return _STAT_TYPES | ({"ode_failed": torch.bool} if traced.log_density.failed else {})


def no_draws(traced: TracedModel, names: Sequence[str], chains: int) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """What `Engine.results` gives before the first draw."""
    values = torch.empty(chains, 0, traced.size_of(names), dtype=traced.dtype, device="cpu")
    stats = {name: values.new_empty(chains, 0, dtype=dtype) for name, dtype in _stat_types(traced).items()}
    return traced.split(values, names), stats

"""The batched engine's host side. A tick is the sampler's kernel, and then the density for all chains at once."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cobnut._density.batches import BatchFunction
from cobnut._density.centring.coordinates import TUNING_ROWS
from cobnut._density.torch_calls import exact_arithmetic
from cobnut._density.traced import TracedModel
from cobnut._inference.engines.chains import Arrays
from cobnut._inference.engines.draw_buffer import KeptValues, computed_names
from cobnut._inference.engines.engine import Engine
from cobnut._inference.engines.sampler import Sampler
from cobnut._inference.engines.settings import Settings
from cobnut._inference.engines.teams import Team, batched_team
from cobnut._model.layout import Layout
from cobnut._results.interrupts import deferring_interrupt
from cobnut._runtime import Kernel, Target, defines, prelude
from cobnut._runtime.cuda import Cuda
from cobnut._runtime.graphs import capture, waits_for_device
from cobnut._runtime.opencl import OpenCL

_MOST_SLOTS, _SLOT_BYTES = 64, 2**27  # Kept draws wait in slots, to be constrained many at a time.
_ELEMENTS_PER_THREAD = 2**15  # Starting a CPU thread takes as long as a step over this many elements.
_MOMENTS_TILE, _MOMENTS_LANES = 1024, 256  # The elements of one task in moments.h, and a GPU's lanes for it.


class BatchedEngine(Engine):
    name, chunk_seconds = "batched", 0.005  # Short, since ticks go on after every chain has stopped.
    separate_vectors = ("position", "gradient")

    def __init__(
        self,
        traced: TracedModel,
        target: Target,
        settings: Settings,
        sampler: Sampler,
        names: Sequence[str],
        starts: Tensor | None = None,
    ) -> None:
        if isinstance(target, OpenCL):
            raise ValueError(f"The batched engine needs PyTorch on the device, which {target.name} lacks.")
        layout, chains, real = Layout(traced.free_shapes, traced.dtype, target.alignment), settings.chains, traced.dtype
        kept = KeptValues.of(traced, names)
        super().__init__(target, settings, sampler, layout, kept)
        graph, *functions = traced.for_sampler(computed_names(traced, names), layout, "WORK")
        self._density = BatchFunction(traced, functions[0], target, graph, chains)
        self._values = BatchFunction(traced, functions[1], target, graph)
        slot_bytes = chains * (self._values.row_bytes + (layout.size + kept.row_size) * real.itemsize)
        self._slots = min(max(2, _SLOT_BYTES // slot_bytes), _MOST_SLOTS, settings.kept)
        team = batched_team(target, chains, layout.size, self.warm_up.work)
        own: Arrays = {
            "waiting": ((chains * self._slots, layout.size), real),
            "constrained": ((chains * self._slots, kept.row_size), real),
            "collected": ((chains,), torch.int64),
            "team": ((chains, team.words), torch.float64),
        }
        scratch_bytes = chains * (self._density.row_bytes + self._slots * self._values.row_bytes)
        arguments = self._allocate(own, scratch_bytes, starts)
        positions, gradients = (self.chains.memory[name] for name in self.separate_vectors)
        memory, self._collected = self._memory, np.zeros(chains, np.int64)
        tuning = self.chains.vectors(TUNING_ROWS[0]) if self.chains.is_centred else None
        self._constrain = self._values.bind(memory["waiting"], memory["constrained"], tuning)
        evaluate = self._density.bind(positions, gradients, tuning)
        buffers = (positions, gradients, evaluate.totals, evaluate.totals.shape[1])
        step = functools.partial(
            self._load(team), *arguments, *buffers, memory["waiting"], memory["collected"], memory["team"]
        )

        def tick() -> None:
            step()
            evaluate()

        self._tick: Callable[[], None] = tick
        self._evaluate = evaluate  # This also keeps its buffers alive, which a CUDA graph does not.
        self._combine: Callable[[], None] = lambda: None
        self._add_draws = self._load_moments()
        if isinstance(target, Cuda):
            self._capture_tick()

    def _capture_tick(self) -> None:
        """Makes a tick one CUDA graph, or notes why it cannot be."""
        with exact_arithmetic():
            self._evaluate()  # Each torch operation is tried out alone below, and needs real operands for that.
            waiting = [name for name, call in self._evaluate.torch_calls if waits_for_device(call, self.device)]
            replay = None if waiting else capture(self._tick, self.device)
        if replay:
            self._tick = replay
        elif waiting:
            self.notes = [f"It runs without a CUDA graph: {waiting[0]!r} waits for the device."]
        else:
            self.notes = ["It runs without a CUDA graph: CUDA refused to capture one of its operations."]

    def _load(self, team: Team) -> Kernel:
        target, chains, layout = self._target, self.settings.chains, self.chains.layout
        body = defines({"WORK": "GLOBAL", "SLOTS": self._slots}) + self._source("batched.h")
        if not isinstance(target, Cuda):
            chains = target.workers(max(1, min(chains, chains * layout.size // _ELEMENTS_PER_THREAD)), 1)
        kernel, self.lanes = team.load(target, layout.dtype, body, "advance_chains", chains)
        return kernel

    def _load_moments(self) -> Kernel | None:
        if not self._moments:
            return None
        target, chains, size = self._target, self.settings.chains, len(self.draws.kept.dropped)
        tasks, lanes = chains * -(-size // _MOMENTS_TILE), 1 if target.simd else _MOMENTS_LANES
        workers = target.workers(tasks if lanes > 1 else max(1, min(tasks, chains * size // _MOMENTS_TILE)), lanes)
        source = prelude(target.dialect, self.chains.layout.dtype, lanes) + defines({"MOMENTS_TILE": _MOMENTS_TILE})
        kernel = target.load(source + self._moments.source, "add_draws", lanes)
        rows = self._memory["constrained"], self._memory["collected"]
        return functools.partial(kernel, workers, chains, self._slots, *rows)

    def advance(self, steps: int) -> None:
        with exact_arithmetic():
            for _ in range(steps):
                if self.is_halted:
                    return
                self._tick()

    def add_ranks(self, add_up: Callable[[Tensor], Any]) -> None:
        """From now on the density is the sum of every rank's."""
        parts, own_tick = [self.chains.memory["gradient"], self._evaluate.totals[:, :2]], self._tick

        def combine() -> None:
            both = torch.cat(parts, 1)
            add_up(both)
            for part, total in zip(parts, both.split([part.shape[1] for part in parts], 1), strict=True):
                part.copy_(total)

        def tick() -> None:
            own_tick()
            combine()

        self._tick, self._combine = tick, combine

    def restore(self, arrays: Mapping[str, np.ndarray], warm_up: dict[str, Any]) -> None:
        super().restore(arrays, warm_up)
        self._collected = self.counts()
        self._target.overwrite(self._memory["collected"], torch.from_numpy(self._collected))
        with exact_arithmetic():  # A chain is saved while it waits for the density.
            self._evaluate()
        self._combine()

    def _collect(self, everything: bool) -> None:
        counts = self.counts() - self._collected
        if counts.max() > (0 if everything else (self._slots - 1) // 2):
            with deferring_interrupt():  # Cut short, it would be repeated, and add the same draws twice.
                self._take(counts)

    def _take(self, counts: np.ndarray) -> None:
        """Constrains that many waiting draws of each chain, and frees their slots."""
        with exact_arithmetic():
            self._constrain()
        chains, later = np.nonzero(np.arange(self._slots) < counts[:, None])
        draws = self._collected[chains] + later
        window = self.draws.window
        places = np.stack([chains * self._slots + draws % self._slots, chains * window + draws % window])
        sources, rows = self._target.upload(torch.from_numpy(places))
        kept = self._memory["constrained"][:, : self.draws.kept.size]
        self.draws.values.flatten(0, 1).index_copy_(0, rows, kept.index_select(0, sources))
        if self._moments and self._add_draws:
            self._add_draws(self._target.upload(torch.from_numpy(self.counts())), *self._moments.arguments)
        if self.chains.is_centred:  # As in fused.h.
            self.draws.statistics.flatten(0, 1)[rows, 0] -= self._constrain.totals[sources, 0]
        self._collected += counts
        self._target.overwrite(self._memory["collected"], torch.from_numpy(self._collected))

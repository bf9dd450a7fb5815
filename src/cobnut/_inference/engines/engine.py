"""What both engines share: they advance a sampler's chains, and stop them wherever the host has work to do."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cobnut._inference.engines.chains import Arrays, Chains, size_in_bytes
from cobnut._inference.engines.draw_buffer import Draws, KeptValues, draw_buffer
from cobnut._inference.engines.moments import CHECKPOINT_KEY, RunningMoments
from cobnut._inference.engines.sampler import NEVER, Sampler
from cobnut._inference.engines.settings import Settings
from cobnut._model.layout import Layout
from cobnut._results.diagnostics.batch_means import BatchMoments
from cobnut._runtime import Memory, Target, defines, kernel_source

_HALTED = -2  # A stop that every chain has passed, even in its search at iteration -1.
_STEPS_A_CHUNK = 256  # Of `run_warm_up`. It is fixed, since ranks that share their chains must take the same steps.


class Progress(NamedTuple):
    slowest: int  # Iterations of the chain that has fewest, warm-up included.
    finished: bool
    steps: int  # The most that any chain has taken since the last report.
    states: np.ndarray  # A record for each chain.
    iterations: int  # Those that each chain is to run.


class Engine:
    name: str
    chunk_seconds: float
    lanes: int
    notes: Sequence[str] = ()
    is_halted = False
    separate_vectors: Sequence[str] = ()  # Those that the density needs as arrays of their own.

    def __init__(self, target: Target, settings: Settings, sampler: Sampler, layout: Layout, kept: KeptValues) -> None:
        self._target, self.device, self.settings, self._sampler = target, target.device, settings, sampler
        self.warm_up = sampler.warm_up(settings, layout, target)
        declared = sampler.state, sampler.work_vectors, sampler.stored_vectors, self.warm_up.arrays
        self.chains = Chains(target, settings.chains, layout, *declared, self.separate_vectors)
        self.draws = draw_buffer(target, settings, kept, sampler.statistics)
        self._moments = RunningMoments(target, settings, kept) if kept.dropped else None
        self._lacks_earlier_draws = False

    def _source(self, kernel: str) -> str:
        """The sampler, between the declarations that it needs and the engine's `kernel`."""
        statistics = self._sampler.statistics
        lists: dict[str, int | str] = {
            "IS_CENTRED": int(self.chains.is_centred),
            "STATISTIC_COUNT": len(statistics),
            "EACH_STATISTIC(X)": " ".join(f"X({place}, {each.value})" for place, each in enumerate(statistics)),
        }
        parts = [
            kernel_source("cobnut.random", "philox.h"),
            self.chains.declarations + defines(lists) + self.warm_up.declarations,
            kernel_source("cobnut._inference.engines", "chain.h"),
            '#line 1 "sampler"',  # A compiler's errors then count lines from the start of the sampler's source.
            self._sampler.source,
            f'#line 1 "{kernel}"',
            kernel_source("cobnut._inference.engines", kernel),
        ]
        return "\n".join(parts)

    def _allocate(self, own: Arrays, other_bytes: int, starts: Tensor | None) -> list[Memory | int]:
        """Makes all the memory of a run, with the engine's `own` arrays. Returns the kernel's `CHAIN_PARAMETERS`."""
        settings, target = self.settings, self._target
        own = own | (self._moments.arrays if self._moments else {})
        self.draws.allocate(other_bytes + size_in_bytes(own) + size_in_bytes(self.chains.arrays))
        self.chains.allocate(starts)
        self.warm_up.begin(self.chains)
        self.chains.write_states()
        self._memory = {name: target.allocate(*each, zeroed=name != "spilled") for name, each in own.items()}
        if self._moments:
            self._moments.begin(self._memory)
        self._stop = target.allocate((1,), torch.int64)  # In memory, so that a CUDA graph sees it change.
        self._instruct()
        lengths = settings.warmup, settings.draws, settings.thin, self.draws.window
        run = settings.chains, signed(settings.seed), *lengths, self._stop, self.draws.statistics
        return [*run, *self.chains.arguments]

    def _instruct(self, latest: int = NEVER) -> None:
        """Tells the chains what the warm-up has decided, and where to stop next."""
        self.warm_up.upload(self.chains)
        stop = min(self.warm_up.next_sync, self.draws.full_at, self.settings.iterations, latest)
        self._target.overwrite(self._stop, torch.tensor([stop], device="cpu"))

    def extend(self, draws: int) -> None:
        """Lets chains that have finished, or not begun, go on to that many draws, as if they had been asked for."""
        assert self.settings.may_extend and draws >= self.settings.draws
        settings = dataclasses.replace(self.settings, draws=draws)
        self.draws.extend(settings)
        if self._moments:
            self._moments.extend(self.common_count(), settings.kept)
        self.settings = settings
        self._instruct()

    def advance(self, steps: int) -> None:
        """Starts up to `steps` more evaluations for each chain. Results do not depend on how steps are divided."""
        raise NotImplementedError

    def run_warm_up(self) -> None:
        """Runs the chains to the end of warm-up, and no further."""
        while not self.progress().finished and self._slowest() < self.settings.warmup:
            self._instruct(self.settings.warmup)
            self.advance(_STEPS_A_CHUNK)

    def wait(self) -> None:
        """For the steps under way."""
        if not self._target.simd:
            self._target.download(self._stop).cpu()

    def halt(self) -> None:
        """From another thread, cuts `advance` short until `release`. Steps that a GPU has been given still run."""
        self.is_halted = True
        if self._target.simd:
            self._target.overwrite(self._stop, torch.tensor([_HALTED], device="cpu"))

    def release(self) -> None:
        self.is_halted = False
        self._instruct()

    def _collect(self, everything: bool) -> None:
        """Brings kept draws into the buffer, if the kernel has not."""

    def progress(self, last: bool = False) -> Progress:
        """Waits for the steps under way. If every chain has stopped for the host, does what they wait for."""
        before, states = self.chains.states, self.chains.refresh()
        steps, slowest = int((states["evaluations"] - before["evaluations"]).max()), self._slowest()
        # Before an extension, chains may have run a few iterations that thinning drops beyond the window's last draw.
        is_full, has_failures = slowest >= self.draws.full_at, bool(states["failed"].any())
        self._collect(everything=last or is_full or slowest == self.settings.iterations)
        self.draws.note_progress(self.common_count())
        if is_full:
            self.draws.empty()
            self._instruct()
        if slowest == self.warm_up.next_sync and not (last or has_failures):
            self.warm_up.synchronise(self.chains)
            has_failures = bool(states["failed"].any())
            if not has_failures:
                self._require_next_sync_after(self._slowest(), "synchronise")
            self.chains.write_states()
            self._instruct()
        # The chains of one fit would wait for ever, at a sync point, for one that has failed.
        finished = self._slowest() == self.settings.iterations or (has_failures and self.settings.is_one_fit)
        return Progress(max(slowest, 0), finished, steps, states, self.settings.iterations)

    def _require_next_sync_after(self, iteration: int, method: str) -> None:
        """Otherwise the chains would wait for ever."""
        if self.warm_up.next_sync <= iteration:
            raise RuntimeError(
                f"{type(self.warm_up).__name__}.{method} left next_sync at {self.warm_up.next_sync}, which the chains "
                "have passed. Set it to a later iteration, or to NEVER."
            )

    @property
    def failed(self) -> list[int]:
        """The chains that have found no starting point, as of the last `progress`."""
        return np.flatnonzero(self.chains.states["failed"]).tolist()

    def _slowest(self) -> int:
        """The fewest iterations of any chain that has not failed."""
        states = self.chains.states
        return int(states["iteration"].min(initial=self.settings.iterations, where=states["failed"] == 0))

    def counts(self) -> np.ndarray:
        """Each chain's kept draws, as of the last `progress`."""
        return np.maximum(self.chains.states["iteration"] - self.settings.warmup, 0) // self.settings.thin

    def common_count(self) -> int:
        """The kept draws that every chain has, but for those that never started."""
        if self.chains.states["failed"].all():
            return 0
        return max(self._slowest() - self.settings.warmup, 0) // self.settings.thin

    def results(self) -> Draws:
        """Values and statistics of the draws that every chain has reached."""
        if self._lacks_earlier_draws:
            raise RuntimeError("The draws from before the checkpoint are not in this engine. Read them from the store.")
        self.progress(last=True)
        return self.draws.results(self.common_count())

    def dropped_moments(self) -> BatchMoments | None:
        """Those of the parameters that are not kept, over the draws that every chain had at the last `progress`."""
        self._collect(everything=True)
        return self._moments.results(self.common_count()) if self._moments else None

    def in_window(self, first: int, end: int) -> Draws:
        """Those kept draws, for a store."""
        self._collect(everything=True)
        return self.draws.span(first, end)

    def checkpoint(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """Arrays, and JSON, from which `restore` goes on. Call it straight after `progress`."""
        self._collect(everything=True)
        moments = self._moments.named_arrays() if self._moments else {}
        return self.chains.named_arrays() | moments, self.warm_up.state()

    def restore(self, arrays: Mapping[str, np.ndarray], warm_up: dict[str, Any]) -> None:
        self.chains.restore({key: values for key, values in arrays.items() if key != CHECKPOINT_KEY})
        self.warm_up.restore(warm_up)
        if not self.failed:
            self._require_next_sync_after(self._slowest() - 1, "restore")
        self._lacks_earlier_draws = bool(self.counts().any())
        if self._moments:
            self._moments.restore(arrays, has_draws=self._lacks_earlier_draws)
        self.draws.skip_to(self.common_count())
        self._instruct()


def signed(seed: int) -> int:
    """The same 64 bits, as a kernel takes them."""
    return (seed + 2**63) % 2**64 - 2**63

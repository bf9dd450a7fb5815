"""The fused engine's host side: builds the kernel, and launches chunks of steps."""

from collections.abc import Sequence

from torch import Tensor

from cobnut._compiler.program import Program
from cobnut._density.traced import TracedModel
from cobnut._inference.engines.chains import Arrays
from cobnut._inference.engines.draw_buffer import KeptValues, computed_names
from cobnut._inference.engines.engine import Engine
from cobnut._inference.engines.sampler import Sampler
from cobnut._inference.engines.settings import Settings
from cobnut._model.layout import Layout
from cobnut._runtime import Target, defines, load_fitting, prelude

_SAMPLER_WORK = 30  # Operations that a sampler's step typically spends on each coordinate.


def sampler_program(traced: TracedModel, names: Sequence[str], target: Target) -> Program:
    graph, log_density, values = traced.for_sampler(computed_names(traced, names), _end_to_end(traced), "GLOBAL")
    return traced.program({"log_density": log_density, "keep_values": values}, target, graph)


def _end_to_end(traced: TracedModel) -> Layout:
    return Layout(traced.free_shapes, traced.dtype, traced.dtype.itemsize)


class FusedEngine(Engine):
    name, chunk_seconds = "fused", 0.1

    def __init__(
        self,
        traced: TracedModel,
        target: Target,
        settings: Settings,
        sampler: Sampler,
        names: Sequence[str],
        starts: Tensor | None = None,
    ) -> None:
        super().__init__(target, settings, sampler, _end_to_end(traced), KeptValues.of(traced, names))
        self._build(sampler_program(traced, names, target), starts)

    def _build(self, program: Program, starts: Tensor | None, chains_a_fit: int = 0) -> None:
        """With `chains_a_fit`, the chains belong to many fits, and the program's last table describes those."""
        target, chains, layout = self._target, self.settings.chains, self.chains.layout
        dim, real = layout.dim, layout.dtype
        work_size = len(self.chains.work_vectors) * self.chains.stride + program.scratch_size
        is_shared = work_size * real.itemsize <= target.shared_bytes
        sizes: dict[str, int | str] = {
            "KEPT_SIZE": self.draws.kept.size,
            "SCRATCH_SIZE": program.scratch_size,
            "WORK_IS_SHARED": int(is_shared),
            "WORK": "SHARED" if is_shared else "GLOBAL",
            "CHAINS_A_FIT": chains_a_fit,
            "TUNING_STRIDE": self.chains.stride,
        }
        body = (
            defines(sizes) + program.source + (self._moments.source if self._moments else "") + self._source("fused.h")
        )
        width, work = max(program.width, dim), program.work + _SAMPLER_WORK * dim
        # Every warp of a team repeats the scalar work. So once the chains fill half of the device, a team gets more
        # warps only if it has eight times the usual work for them.
        lanes = max(target.lanes(2 * chains, width, work), target.lanes(chains, width, work // 8))
        self._workers = target.workers(chains, lanes)
        own: Arrays = {"spilled": ((self._workers, 0 if is_shared else work_size), real)}
        if self._moments:
            own["rows"] = (self._workers, self.draws.kept.row_size), real
        arguments = [*self._allocate(own, 0, starts), self.draws.values]
        if self._moments:
            arguments += [self._memory["rows"], *self._moments.arguments]
        self._kernel, self.lanes = load_fitting(
            target, lambda lanes: prelude(target.dialect, real, lanes) + body, "run_chains", lanes
        )
        self._arguments = [*arguments, self._memory["spilled"], *map(target.upload, program.tables)]

    def advance(self, steps: int) -> None:
        self._kernel(self._workers, steps, *self._arguments)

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
from cobnut._inference.engines.teams import Team, fused_team
from cobnut._model.layout import Layout
from cobnut._runtime import Target, defines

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
        target, chains, real = self._target, self.settings.chains, self.chains.layout.dtype
        team = self._team(program)
        places, shared_bytes, spilled = self._places(program, team)
        sizes = {"KEPT_SIZE": self.draws.kept.size, "CHAINS_A_FIT": chains_a_fit, "TUNING_STRIDE": self.chains.stride}
        moments = self._moments.source if self._moments else ""
        body = defines(sizes | places) + program.source + moments + self._source("fused.h")
        workers = target.workers(chains, team.lanes)
        own: Arrays = {"spilled": ((workers, spilled), real)}
        if self._moments:
            own["rows"] = (workers, self.draws.kept.row_size), real
        arguments = [*self._allocate(own, 0, starts), self.draws.values]
        if self._moments:
            arguments += [self._memory["rows"], *self._moments.arguments]
        self._kernel, self.lanes = team.load(target, real, body, "run_chains", workers, shared_bytes)
        self._arguments = [*arguments, self._memory["spilled"], *map(target.upload, program.tables)]

    def _team(self, program: Program) -> Team:
        dim = self.chains.layout.dim
        return fused_team(
            self._target, self.settings.chains, max(program.width, dim), program.work + _SAMPLER_WORK * dim
        )

    def _places(self, program: Program, team: Team) -> tuple[dict[str, int | str], int, int]:
        """Where the working vectors and the scratch lie: in C, as the launch's shared bytes, and as spilled numbers."""
        target, stride, count = self._target, self.chains.stride, len(self.chains.work_vectors)
        item, size = self.chains.layout.dtype.itemsize, count * stride + program.scratch_size
        is_shared = size * item <= target.shared_bytes
        room = 0 if is_shared else team.room(target) // item
        vectors, has_scratch = min(count, room // stride), size <= room
        places: dict[str, int | str] = {
            "SCRATCH_SIZE": program.scratch_size,
            "WORK_IS_SHARED": int(is_shared),
            "WORK": "SHARED" if is_shared else "GLOBAL",
            "SHARED_VECTORS": vectors,
            "SCRATCH_IS_SHARED": int(has_scratch),
        }
        return places, (size if has_scratch else vectors * stride) * item, 0 if is_shared or has_scratch else size

    def advance(self, steps: int) -> None:
        self._kernel(steps, *self._arguments)

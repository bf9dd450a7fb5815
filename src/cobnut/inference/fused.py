"""The fused engine's host side: builds the kernel, owns the chains' memory, and launches chunks of steps."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cobnut.compiler.program import Program
from cobnut.inference.settings import Settings
from cobnut.model.traced import TracedModel
from cobnut.runtime import Target, defines, kernel_source, prelude

STAT_TYPES = {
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
_CHAIN_BYTES, _WORK_VECTORS, _FIXED_VECTORS = 320, 4, 21
_FINISHED, _FAILED = 4, 5


class Progress(NamedTuple):
    slowest: int  # Iterations of the chain that has fewest, warm-up included.
    total: int
    divergences: int
    finished: bool
    failed: list[int]  # Chains that found no starting point.


def sampler_program(traced: TracedModel, names: Sequence[str], simd: bool) -> Program:
    return traced.program({"log_density": traced.log_density, "keep_values": traced.values(names, "GLOBAL")}, simd)


class Plan(NamedTuple):
    """The sizes that a sampler's kernel is compiled for."""

    dim: int
    kept_size: int
    scratch_size: int
    lanes: int
    simd: bool
    dtype: torch.dtype
    shared_bytes: int

    @property
    def stride(self) -> int:
        return -(-self.dim // 8) * 8

    @property
    def work_size(self) -> int:
        return _WORK_VECTORS * self.stride + self.scratch_size

    @property
    def work_is_shared(self) -> bool:
        return self.work_size * self.dtype.itemsize <= self.shared_bytes

    def source(self, program: Program, dialect: tuple[str, ...]) -> str:
        sizes = {
            "DIM": self.dim,
            "STRIDE": self.stride,
            "SPAN": self.stride if self.simd else self.dim,  # SIMD loops are quicker without a remainder.
            "KEPT_SIZE": self.kept_size,
            "SCRATCH_SIZE": self.scratch_size,
            "WORK_IS_SHARED": int(self.work_is_shared),
            "WORK": "SHARED" if self.work_is_shared else "GLOBAL",
            "CHAIN_BYTES": _CHAIN_BYTES,
            "FIXED_VECTORS": _FIXED_VECTORS,
            "STAT_COUNT": len(STAT_TYPES),
        }
        return "\n".join(
            [
                prelude(dialect, self.dtype, self.lanes) + defines(sizes),
                program.source,
                kernel_source("cobnut.random", "philox.h"),
                kernel_source("cobnut.inference", "chain.h", "tree.h", "adaptation.h", "nuts.h", "fused.h"),
            ]
        )


class FusedEngine:
    def __init__(
        self,
        traced: TracedModel,
        target: Target,
        settings: Settings,
        names: Sequence[str],
        starts: Tensor | None = None,
    ) -> None:
        """`starts` broadcasts to `(chains, dim)`; where it is NaN, a chain picks its own start."""
        self._traced, self._settings, self._names = traced, settings, names
        program = sampler_program(traced, names, target.simd)
        lanes = target.lanes(settings.chains, max(program.width, traced.dim), program.work + 30 * traced.dim)
        kept_size = sum(math.prod(traced.shapes[name]) for name in names)
        plan = Plan(traced.dim, kept_size, program.scratch_size, lanes, target.simd, traced.dtype, target.shared_bytes)
        self._workers = target.workers(settings.chains, lanes)
        self._memory = self._allocate(plan, target)
        self._memory["starts"].copy_(torch.tensor(math.nan) if starts is None else starts)
        self._kernel = target.load(plan.source(program, target.dialect), "run_chains", lanes)
        tuning = torch.tensor([settings.target_accept, settings.fixed_step], dtype=torch.float64, device=target.device)
        signed_seed = (settings.seed + 2**63) % 2**64 - 2**63
        self._arguments = [
            *(signed_seed, settings.warmup, settings.draws, settings.thin, settings.max_depth, tuning),
            *self._memory.values(),
            *(table.to(target.device) for table in program.tables),
        ]

    def _allocate(self, plan: Plan, target: Target) -> dict[str, Tensor]:
        """In the order of the kernel's parameters."""
        chains, kept, real = self._settings.chains, self._settings.kept, plan.dtype
        arrays = {
            "states": ((chains, _CHAIN_BYTES // 8), torch.int64),
            "vectors": ((chains, _FIXED_VECTORS + 3 * self._settings.max_depth, plan.stride), real),
            "starts": ((chains, plan.dim), real),
            "values": ((chains, kept, plan.kept_size), real),
            "stats": ((chains, kept, len(STAT_TYPES)), torch.float64),
            "spilled": ((self._workers, 0 if plan.work_is_shared else plan.work_size), real),
        }
        sizes = {name: math.prod(shape) * dtype.itemsize for name, (shape, dtype) in arrays.items()}
        # Statistics are converted to their own types at the end, and diagnostics need room to sort.
        needed, free = sum(sizes.values()) + sizes["stats"] + 200 * chains * kept, target.free_bytes()
        if needed > 0.95 * free:
            raise MemoryError(
                f"{chains:,} chains of {kept:,} kept draws of {plan.kept_size:,} values need "
                f"{needed / 2**30:,.1f} GiB of memory, and {target.device} has {free / 2**30:,.1f} GiB free. Ask for "
                "fewer chains or draws, keep every n-th draw with thin=, or name the variables to store in keep=."
            )
        return {
            name: (torch.zeros if name in ("states", "vectors") else torch.empty)(
                shape, dtype=dtype, device=target.device
            )
            for name, (shape, dtype) in arrays.items()
        }

    def advance(self, steps: int) -> None:
        """Starts up to `steps` more leapfrog steps of each chain. Results do not depend on how steps are divided."""
        self._kernel(self._workers, self._settings.chains, steps, *self._arguments)

    def progress(self) -> Progress:
        """Waits for the steps under way."""
        phase, iteration, divergences = self._memory["states"].cpu().numpy()[:, :3].T
        failed = (phase == _FAILED).nonzero()[0].tolist()
        return Progress(
            int(iteration.min()),
            int(iteration.sum()),
            int(divergences.sum()),
            bool((phase == _FINISHED).all()),
            failed,
        )

    def position(self, chain: int) -> Tensor:
        return self._memory["vectors"][chain, 0, : self._traced.dim]

    def results(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Values and statistics of the draws that every chain has reached."""
        count = max(0, self.progress().slowest - self._settings.warmup) // self._settings.thin
        columns = self._memory["stats"][:, :count].unbind(-1)
        stats = {
            name: column.to(dtype, copy=True) for (name, dtype), column in zip(STAT_TYPES.items(), columns, strict=True)
        }
        return self._traced.split(self._memory["values"][:, :count], self._names), stats

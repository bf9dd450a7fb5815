"""A generated function, compiled to run on every row of a batch."""

import math
from typing import Any

import torch

from cobnut._compiler.ir.graph import Graph
from cobnut._compiler.program import Signature
from cobnut._density.traced import TracedModel
from cobnut._runtime import Memory, Target, defines, kernel_source, load_fitting, prelude

_TYPICAL_BATCH = 256  # The team's size is fixed for this many rows, so that no batch size compiles anything.
_MAX_SCRATCH_BYTES = 2**30
WORK_PER_THREAD = 10**6  # Starting a thread costs about as much as this many instructions.


class RowKernel:
    def __init__(self, traced: TracedModel, signature: Signature, target: Target, graph: Graph | None = None) -> None:
        self._program = program = traced.program({"compute": signature}, target, graph)
        self._target, self._dtype = target, traced.dtype
        inputs, outputs = signature.blocks(graph or traced.graph)
        self._outputs, self._padded = outputs.size, signature.output_blocks is not None
        sizes: dict[str, Any] = {
            "INPUT_SIZE": inputs.size,
            "OUTPUT_SIZE": outputs.size,
            "SCRATCH_SIZE": program.scratch_size,
        }
        body = defines({"WORK": "GLOBAL", **sizes}) + program.source + kernel_source("cobnut._density", "rows.h")

        def source(lanes: int) -> str:
            return prelude(target.dialect, traced.dtype, lanes) + body

        lanes = target.lanes(_TYPICAL_BATCH, program.width, program.work)
        self._kernel, self._lanes = load_fitting(target, source, "compute_rows", lanes)
        self.source, self._tables = source(self._lanes), list(map(target.upload, program.tables))

    def __call__(self, inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """What the function returns and what it writes, for inputs `(..., n)`. Never waits for a CUDA device."""
        results, outputs = self.on_device(self._target.upload(inputs.detach().contiguous()))
        return self._target.download(results), self._target.download(outputs)

    def on_device(self, inputs: Memory) -> tuple[Memory, Memory]:
        target, batch = self._target, tuple(inputs.shape[:-1])
        rows, scratch_size = math.prod(batch), self._program.scratch_size
        results = target.allocate(batch, self._dtype)
        outputs = target.allocate((*batch, self._outputs), self._dtype, zeroed=self._padded)
        if rows:
            tasks = min(rows, rows * self._program.work // WORK_PER_THREAD) if target.simd else rows
            affordable = _MAX_SCRATCH_BYTES // (scratch_size * self._dtype.itemsize + 1)
            workers = target.workers(max(1, min(tasks, affordable)), self._lanes)
            scratch = target.allocate((workers * scratch_size,), self._dtype)
            self._kernel(workers, rows, inputs, outputs, results, scratch, *self._tables)
        return results, outputs

"""A generated function, compiled to run on every row of a batch."""

import math

import torch
from torch import Tensor

from cobnut.compiler.program import Program
from cobnut.runtime import Target, defines, kernel_source, prelude

_TYPICAL_BATCH = 256  # The team's size is fixed for this many rows, so that no batch size compiles anything.
_MAX_SCRATCH_BYTES = 2**30
_WORK_PER_THREAD = 10**6  # Starting a thread costs about as much as this many instructions.


def row_source(
    program: Program, dialect: tuple[str, ...], dtype: torch.dtype, lanes: int, inputs: int, outputs: int
) -> str:
    sizes: dict[str, int | str] = {
        "WORK": "GLOBAL",
        "INPUT_SIZE": inputs,
        "OUTPUT_SIZE": outputs,
        "SCRATCH_SIZE": program.scratch_size,
    }
    return prelude(dialect, dtype, lanes) + defines(sizes) + program.source + kernel_source("cobnut.model", "rows.h")


class RowKernel:
    """`program` must hold one function, named `compute`."""

    def __init__(self, program: Program, target: Target, dtype: torch.dtype, inputs: int, outputs: int) -> None:
        self._program, self._target, self._outputs = program, target, outputs
        self._lanes = target.lanes(_TYPICAL_BATCH, program.width, program.work)
        self.source = row_source(program, target.dialect, dtype, self._lanes, inputs, outputs)
        self._kernel = target.load(self.source, "compute_rows", self._lanes)
        self._tables = [table.to(target.device) for table in program.tables]

    def __call__(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """What the function returns and what it writes, for inputs `(..., n)`. Never waits for a GPU."""
        batch = inputs.shape[:-1]
        rows, scratch_size = math.prod(batch), self._program.scratch_size
        results, outputs = inputs.new_empty(batch), inputs.new_empty((*batch, self._outputs))
        if rows:
            tasks = rows if inputs.is_cuda else min(rows, rows * self._program.work // _WORK_PER_THREAD)
            affordable = _MAX_SCRATCH_BYTES // (scratch_size * inputs.element_size() + 1)
            workers = self._target.workers(max(1, min(tasks, affordable)), self._lanes)
            scratch = inputs.new_empty(workers * scratch_size)
            self._kernel(workers, rows, inputs.detach().contiguous(), outputs, results, scratch, *self._tables)
        return results, outputs

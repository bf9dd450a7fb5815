"""A generated function in stages, run for a whole batch at once: our kernels, with torch's operations between them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cobnut._compiler.build.externals import PRODUCT
from cobnut._compiler.ir.graph import Graph, leaves, map_leaves
from cobnut._compiler.program import Signature
from cobnut._compiler.staged_program import USUAL_ROWS, KernelCall, Operand, TorchCall
from cobnut._density.compilable import Compilable
from cobnut._density.rows import WORK_PER_THREAD
from cobnut._density.torch_calls import Rows, any_operation, exact_arithmetic, product
from cobnut._runtime import Target, prelude
from cobnut._runtime.cuda import Cuda
from cobnut._runtime.target import Kernel

_MAX_SCRATCH_BYTES = 2**32
_MOST_IDLE_BYTES = 2**24  # Of scratch, that is held from one call to the next.


class BoundCalls(NamedTuple):
    """The function on fixed buffers, so that a CUDA graph can replay it."""

    calls: list[Callable[[], Any]]
    torch_calls: list[tuple[str, Callable[[], Any]]]
    totals: Tensor  # A row starts with the function's scalar, and whether a solver failed.

    def __call__(self) -> None:
        for call in self.calls:
            call()


def _load(target: Target, source: str, call: KernelCall) -> Kernel:
    threads = call.team.lanes * call.team.together
    if call.shared_bytes and isinstance(target, Cuda):
        return target.load(source, call.name, threads, shared_bytes=call.shared_bytes)
    return target.load(source, call.name, threads)


class BatchFunction:
    def __init__(
        self,
        traced: Compilable,
        signature: Signature,
        target: Target,
        graph: Graph | None = None,
        rows: int = USUAL_ROWS,
    ) -> None:
        """It takes any number of rows, and is quickest with about `rows`."""
        self._program = program = traced.stages(signature, target, graph, rows)
        self._target, self._idle = target, dict[int, tuple[Tensor, Tensor, BoundCalls]]()
        self.row_bytes = program.scratch_size * traced.dtype.itemsize + program.totals_size * 8
        kernels = [call for call in program.calls if isinstance(call, KernelCall)]
        sources = {
            team.lanes: prelude(target.dialect, traced.dtype, team.lanes) + program.source for _, _, team, *_ in kernels
        }
        self.source = sources[kernels[-1].team.lanes]
        self._tables = list(map(target.upload, program.tables))
        self._kernels = {call.name: _load(target, sources[call.team.lanes], call) for call in kernels}
        operands = leaves([[call.args, call.kwargs] for call in program.calls if isinstance(call, TorchCall)])
        constants = [each for each in operands if isinstance(each, Operand) and isinstance(each.source, Tensor)]
        on_device = functools.cache(lambda source, dtype: source.to(target.device, dtype.to_real()).contiguous())
        self._constants = {each: on_device(each.source, each.dtype) for each in constants}

    def bind(self, inputs: Tensor, outputs: Tensor, tuning: Tensor | None = None) -> BoundCalls:
        """Binds the stages to contiguous buffers of shape `(rows, size)`. Call the result under `exact_arithmetic`.

        The rows share those of `tuning` evenly, in order.
        """
        program, rows = self._program, len(inputs)
        scratch = inputs.new_empty(rows, program.scratch_size)
        totals = inputs.new_empty(rows, program.totals_size, dtype=torch.float64)

        tuned = (inputs, 0, 1) if tuning is None else (tuning, tuning.stride(0), rows // len(tuning))

        def view(operand: Operand) -> Rows:
            if isinstance(operand.source, Tensor):
                return Rows(
                    self._constants[operand].as_strided(operand.shape, operand.strides, operand.offset),
                    operand.dtype,
                    True,
                )
            memory = inputs if operand.source == "input" else scratch
            strides, start = (memory.stride(0), *operand.strides), int(memory.storage_offset()) + operand.offset
            return Rows(memory.as_strided((rows, *operand.shape), strides, start), operand.dtype, False)

        bound = BoundCalls([], [], totals)
        for call in program.calls:
            if isinstance(call, KernelCall):
                kernel, workers = self._kernels[call.name], self._workers(rows, call)
                bound.calls.append(
                    functools.partial(kernel, workers, rows, inputs, outputs, scratch, totals, *tuned, *self._tables)
                )
            else:
                args, kwargs, results = map_leaves(Operand, view, (call.args, call.kwargs, call.results))
                run = (
                    product(args[0], args[1], results[0])
                    if call.name == PRODUCT
                    else any_operation(call.name, args, kwargs, results)
                )
                bound.calls.append(run)
                bound.torch_calls.append((call.name, run))
        return bound

    def _workers(self, rows: int, call: KernelCall) -> int:
        tasks = rows * call.parts
        if self._target.simd:
            return self._target.workers(max(1, min(tasks, rows * call.work // WORK_PER_THREAD)), 1)
        return self._target.streaming_workers(-(-tasks // call.team.together))

    def __call__(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """What the function returns and what it writes, for inputs `(..., n)`."""
        batch = inputs.shape[:-1]
        rows = inputs.detach().reshape(batch.numel(), inputs.shape[-1]).contiguous()
        is_small = self._target.simd and 0 < len(rows) * self.row_bytes <= _MOST_IDLE_BYTES
        results, outputs = self._in_held_buffers(rows) if is_small else self._in_pieces(rows)
        return results.view(batch), outputs.view(*batch, outputs.shape[1])

    def _in_held_buffers(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Binding would be much of a small call. Buffers are taken while in use, so no two threads share them."""
        if not (held := self._idle.pop(len(rows), None)):
            with torch.inference_mode(False):
                buffers = rows.new_empty(rows.shape), rows.new_zeros(len(rows), self._program.output_size)
                held = *buffers, self.bind(*buffers)
        inputs, outputs, bound = held
        with exact_arithmetic():
            inputs.copy_(rows)
            bound()
        found, self._idle = (bound.totals[:, 0].to(rows.dtype, copy=True), outputs.clone()), {len(rows): held}
        return found

    def _in_pieces(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        results, outputs = rows.new_empty(len(rows)), rows.new_zeros(len(rows), self._program.output_size)
        most = max(1, _MAX_SCRATCH_BYTES // self.row_bytes)
        with exact_arithmetic():
            for start in range(0, len(rows), most):
                bound = self.bind(rows[start : start + most], outputs[start : start + most])
                bound()
                results[start : start + most] = bound.totals[:, 0]
        return results, outputs

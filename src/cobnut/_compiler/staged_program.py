"""The compiler's other entry point: a function for a whole batch, as kernels with torch's operations between them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from cobnut._compiler.build.externals import Window, allow_externals, external_of
from cobnut._compiler.emit.emit import Emitter
from cobnut._compiler.emit.emit_values import Memory
from cobnut._compiler.emit.tables import Tables
from cobnut._compiler.emit.template import Template
from cobnut._compiler.ir.expr import Expr, contents, expression_scope
from cobnut._compiler.ir.graph import Graph, map_leaves
from cobnut._compiler.ir.passes import after_pass
from cobnut._compiler.ir.positions import row_major
from cobnut._compiler.program import Signature, c_function, check_addressable, memory_for, plan, support
from cobnut._compiler.schedule.parts import Team
from cobnut._compiler.schedule.stages import Stage, into_stages, kernels_of, scalar_work_last
from cobnut._compiler.schedule.steps import CallTorch
from cobnut._compiler.schedule.tile_memory import capacities
from cobnut._compiler.schedule.tiles import with_tiles
from cobnut._runtime import Target, defines, kernel_source
from cobnut._runtime.cuda import Cuda

USUAL_ROWS = 128
_FULL_DEVICE = 2**16  # The lanes that occupy a large GPU.
_ROW_ALIGNMENT = 32  # Elements. BLAS has quicker kernels for aligned rows.


@dataclass(frozen=True, eq=False)
class Operand:
    """A strided view of each row of "input" or "scratch", or of a constant that all rows share."""

    source: str | torch.Tensor
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype


class TorchCall(NamedTuple):
    name: str
    args: tuple[Any, ...]  # Tensors have become operands.
    kwargs: dict[str, Any]
    results: list[Operand]


class KernelCall(NamedTuple):
    name: str
    parts: int
    team: Team
    work: int  # Rough instructions for one row.
    shared_bytes: int  # That the launch must provide.


@dataclass(frozen=True)
class StagedProgram:
    """A row of `totals` ends with the function's scalar in place 0, and whether a solver failed in place 1.

    `source` is compiled for each size of team among its kernels.
    """

    source: str
    calls: list[KernelCall | TorchCall]
    tables: tuple[torch.Tensor, ...]
    input_size: int
    output_size: int
    scratch_size: int
    totals_size: int


def generate_stages(graph: Graph, signature: Signature, dtype: torch.dtype, target: Target, rows: int) -> StagedProgram:
    """The program takes any number of rows, and is quickest with about `rows`."""
    room = None if target.simd else max(1, _FULL_DEVICE // 2 ** (rows - 1).bit_length())
    with expression_scope():
        allow_externals()
        memory = memory_for(graph, signature, Tables(dtype))
        steps, scalars = plan(graph, signature, target.simd, room)
        shared_bytes = target.block_shared_bytes if isinstance(target, Cuda) else 0
        steps = with_tiles(steps, scalars, capacities(target.simd, dtype.itemsize, shared_bytes))
        stages = into_stages(steps, scalars, room)
        after_pass("stages", stages, scalars)
        calls: list[KernelCall | TorchCall] = []
        kernels = []
        for number, kernel in enumerate(kernels_of(stages)):
            if isinstance(kernel, CallTorch):
                calls.append(_torch_call(kernel.node, memory, dtype))
                continue
            own = [_emit(stage, memory, scalars if stage is stages[-1] else None, target.simd) for stage in kernel]
            parts, work = sum(stage.parts for stage in kernel), sum(emitter.work for emitter in own)
            shared = max(emitter.shared_numbers for emitter in own) * dtype.itemsize
            calls.append(KernelCall(f"run_stage{number}", parts, kernel[0].team, work, shared))
            kernels.append((f"stage{number}", kernel, own))
            for emitter in own:
                emitter.offer_scalars()
        texts = [_kernel_text(*each) for each in kernels]
        tables = memory.tables.packed()
    scratch_size = -(-memory.scratch_size // _ROW_ALIGNMENT) * _ROW_ALIGNMENT
    check_addressable(scratch_size, tables)
    sizes = (*(blocks.size for blocks in signature.blocks(graph)), scratch_size, memory.totals_size)
    names = ("INPUT_SIZE", "OUTPUT_SIZE", "SCRATCH_SIZE", "TOTALS_SIZE")
    start = defines(
        {"WORK": "GLOBAL", "TUNING_STRIDE": "INPUT_SIZE", **dict(zip(names, sizes, strict=True))}
    ) + support(emitter for _, _, own in kernels for emitter in own)
    source = "\n".join([start, kernel_source("cobnut._compiler.emit", "stage.h"), *texts])
    return StagedProgram(Template.of(source).source, calls, tables, *sizes)


def _kernel_text(name: str, stages: Sequence[Stage], emitters: Sequence[Emitter]) -> str:
    """Each stage takes a range of the kernel's parts. Those of one team come first, since they take the longest."""
    pairs = sorted(zip(stages, emitters, strict=True), key=lambda pair: pair[0].parts)
    *starts, parts = [0, *itertools.accumulate(stage.parts for stage, _ in pairs)]
    functions, calls, (lanes, together, roomy) = [], [], stages[0].team
    for number, (start, (stage, emitter)) in enumerate(zip(starts, pairs, strict=True)):
        own = f"{name}_{number}" if len(stages) > 1 else name
        functions.append(c_function(f"FUNCTION void {own}(STAGE_PARAMETERS)", [*emitter.lines_that_hand_over()]))
        calls.append(
            f"{'else ' * (number > 0)}if (part < {start + stage.parts}) {own}(STAGE_ARGUMENTS, part - {start});"
        )
    if len(stages) > 1:
        functions.append(c_function(f"FUNCTION void {name}(STAGE_PARAMETERS)", calls))
    kernel = (
        f"STAGE_KERNEL(run_{name}, {name}, {parts}, {together}, {int(roomy)}, {max(each.shared for each in emitters)})"
    )
    return "\n".join([f"#if LANES == {lanes}", *functions, kernel, "#endif", ""])


def _emit(stage: Stage, memory: Memory, scalars: list[Expr] | None, simd: bool) -> Emitter:
    emitter = Emitter(memory, stage.parts, simd=simd)
    shared, scalar = scalar_work_last(stage.steps)
    emitter.emit(shared)
    with emitter.on_one_lane():
        emitter.emit(scalar)
        if scalars is None:
            emitter.save_registers()
        else:
            returned, failed = emitter.scalars(scalars)
            emitter.lines.append(f"totals[0] = {returned}, totals[1] = {failed};")
    return emitter


def _torch_call(node: Expr, memory: Memory, dtype: torch.dtype) -> TorchCall:
    def operand(window: Window) -> Operand:
        source, start = memory.start(window.source) if window.source.varies else (contents(window.source), 0)
        return Operand(source, window.shape, window.strides, start + window.offset, window.dtype)

    name, args, kwargs, results = external_of(node)
    written = [operand(Window(each, each.shape, row_major(each.shape), 0, dtype)) for each in results]
    return TorchCall(name, map_leaves(Window, operand, args), map_leaves(Window, operand, kwargs), written)

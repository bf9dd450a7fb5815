"""The compiler's entry point: traced outputs in, C functions and their constants out."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from cobnut._compiler.build.matrices import note_host
from cobnut._compiler.build.parallel_scans import allow_parallel_scans
from cobnut._compiler.emit.emit import Emitter
from cobnut._compiler.emit.emit_values import Memory
from cobnut._compiler.emit.tables import Tables
from cobnut._compiler.emit.template import Template
from cobnut._compiler.ir.algebra import as_real
from cobnut._compiler.ir.expr import Expr, buffer, expression_scope, literal, walk
from cobnut._compiler.ir.graph import Graph, View
from cobnut._compiler.ir.positions import variables
from cobnut._compiler.lowering.lower import lower
from cobnut._compiler.rewrites.least_squares import condensed_lengths, skip_arithmetic
from cobnut._compiler.schedule.schedule import schedule
from cobnut._compiler.schedule.segments import LONG_SEGMENT
from cobnut._compiler.schedule.steps import Step
from cobnut._compiler.schedule.tile_memory import capacities
from cobnut._compiler.schedule.tiles import with_tiles
from cobnut._compiler.schedule.writes import stores
from cobnut._compiler.tracing.sizes import MAX_ELEMENTS
from cobnut._runtime import Target, defines, kernel_source


class Blocks(NamedTuple):
    """Where tensors start in one vector, and its length."""

    starts: Sequence[int]
    size: int
    tuning_row: int = 0
    """If not 0, starts from n times this lie in row n - 1 of another array: `tuning` for inputs, `reports` for outputs.

    Their rows are TUNING_STRIDE apart. A team of several lanes skips the reports if that pointer is null.
    """

    @classmethod
    def end_to_end(cls, shapes: Iterable[tuple[int, ...]]) -> "Blocks":
        *starts, size = [0, *itertools.accumulate(map(math.prod, shapes))]
        return cls(starts, size)


@dataclass(frozen=True)
class Signature:
    """What one C function computes from the graph's inputs. It reads one vector and writes another."""

    outputs: Sequence[View]
    returns: View | None = None  # A scalar.
    failed: View | None = None  # Whether a solver gave up.
    output_space: str = "WORK"
    input_blocks: Blocks | None = None  # End to end by default.
    output_blocks: Blocks | None = None
    capacity: int | None = None  # The extent of an axis that ends in masked padding. Sums over it can stop early.

    @property
    def views(self) -> list[View]:
        return [*self.outputs, *filter(None, [self.returns, self.failed])]

    def blocks(self, graph: Graph) -> tuple[Blocks, Blocks]:
        return (
            self.input_blocks or Blocks.end_to_end(value.shape for value in graph.inputs),
            self.output_blocks or Blocks.end_to_end(view.shape for view in self.outputs),
        )


@dataclass(frozen=True)
class Program:
    template: Template
    tables: tuple[torch.Tensor, ...]  # What TABLE_PARAMETERS stands for.
    scratch_size: int
    work: int  # Rough instructions of the first function, with the body of a sequential loop counted once.
    width: int  # Its longest loop over lanes.

    @property
    def source(self) -> str:
        return self.template.source


def generate(graph: Graph, functions: Mapping[str, Signature], dtype: torch.dtype, target: Target) -> Program:
    """C for `functions`, each `wide name(input, output, scratch, tuning, reports, TABLES, exchange, &failed)`.

    A whole team calls it. The caller defines WORK, the address space of `input` and `scratch`, and puts a barrier
    on each side of a call.
    """
    with expression_scope():
        tables = Tables(dtype, target.wide)
        memories = {name: memory_for(graph, each, tables) for name, each in functions.items()}
        bodies = [
            _function(name, graph, signature, memories[name], target.simd) for name, signature in functions.items()
        ]
        scratch_size, packed = max(memory.scratch_size for memory in memories.values()), tables.packed()
    check_addressable(scratch_size, packed)
    first = bodies[0][1]
    source = "\n".join([support(emitter for _, emitter in bodies), *(text for text, _ in bodies)])
    return Program(Template.of(source), packed, scratch_size, first.work, first.width)


def memory_for(graph: Graph, signature: Signature, tables: Tables) -> Memory:
    inputs, outputs = signature.blocks(graph)
    return Memory(tables, {"input": inputs.tuning_row, "output": outputs.tuning_row})


def check_addressable(scratch_size: int, tables: Sequence[torch.Tensor]) -> None:
    if (largest := max(scratch_size, *map(len, tables))) > MAX_ELEMENTS:
        raise ValueError(
            f"The model needs an array of {largest:,} numbers, and a kernel can address {MAX_ELEMENTS:,}. "
            "Use fewer rows or columns."
        )


def support(emitters: Iterable[Emitter]) -> str:
    """What generated functions call."""
    outlined = {op: text for emitter in emitters for op, text in emitter.outlined.items()}
    headers = kernel_source("cobnut._compiler.emit", "special.h", "team.h", "affine_scan.h", "matrices.h")
    return "\n".join([defines({"LONG_SEGMENT": LONG_SEGMENT}) + headers, *outlined.values()])


def plan(graph: Graph, signature: Signature, simd: bool, room: int | None = None) -> tuple[list[Step], list[Expr]]:
    """The steps that write the outputs; then the scalar to return, and whether a solver failed."""
    inputs, outputs = signature.blocks(graph)
    allow_parallel_scans(not simd)
    note_host(simd)
    arrays = iter(lower(graph, inputs.starts, signature.views))
    writes = [
        write
        for start, array in zip(outputs.starts, arrays, strict=False)
        if all(array.shape)
        for write in stores(buffer("output", (), start, array.shape), variables(array.shape), as_real(array.element))
    ]
    scalars = [as_real(next(arrays).element) if view else literal(0) for view in (signature.returns, signature.failed)]
    return schedule(writes, scalars, simd, room), scalars


def shortened_lengths(graph: Graph, signature: Signature) -> dict[int, int]:
    """The numbers of rows over which the fused function has no loop left, and how many stand for each."""
    with expression_scope():
        skip_arithmetic()
        arrays = lower(graph, signature.blocks(graph)[0].starts, signature.views)
        nodes = walk((array.element for array in arrays), lambda node: node.varies)
        left = {axis.extent for node in nodes if node.varies for axis in node.axes}
        return {rows: count for rows, count in condensed_lengths().items() if rows not in left}


def c_function(head: str, lines: Sequence[str]) -> str:
    return "\n".join([head + " {", *("    " + line for line in lines), "}", ""])


def _function(name: str, graph: Graph, signature: Signature, memory: Memory, simd: bool) -> tuple[str, Emitter]:
    steps, scalars = plan(graph, signature, simd)
    steps = with_tiles(steps, scalars, capacities(simd, memory.tables.itemsize))
    emitter = Emitter(memory, capacity=signature.capacity, simd=simd)
    emitter.emit(steps)
    returned, failed = emitter.scalars(scalars)
    head = (
        f"FUNCTION wide {name}(WORK const real *restrict input, {signature.output_space} real *restrict output,\n"
        "        WORK real *restrict scratch, GLOBAL const real *restrict tuning, GLOBAL real *restrict reports,\n"
        "        TABLE_PARAMETERS, SHARED wide *exchange, int *failed)"
    )
    return c_function(head, [*emitter.lines, f"*failed = {failed} != 0;", f"return {returned};"]), emitter

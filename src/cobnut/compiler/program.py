"""The compiler's entrance: traced outputs in, C functions and their constants out."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from cobnut.compiler.algebra import as_real
from cobnut.compiler.emit import Emitter
from cobnut.compiler.emit_values import Memory
from cobnut.compiler.expr import buffer, expression_scope, literal
from cobnut.compiler.graph import Graph, View
from cobnut.compiler.lower import lower
from cobnut.compiler.positions import variables
from cobnut.compiler.schedule import schedule
from cobnut.compiler.segments import LONG_SEGMENT
from cobnut.compiler.tables import Tables
from cobnut.compiler.writes import stores
from cobnut.runtime import defines, kernel_source

MAX_ELEMENTS = 2**31 - 1  # Positions are 32-bit in a kernel.


@dataclass(frozen=True)
class Signature:
    """What one C function computes from the graph's inputs, which it reads from one vector."""

    outputs: Sequence[View]  # Written one after another.
    returns: View | None = None  # A scalar.
    output_space: str = "WORK"


@dataclass(frozen=True)
class Program:
    source: str
    tables: tuple[torch.Tensor, ...]  # What TABLE_PARAMETERS stands for.
    scratch_size: int
    work: int  # Rough instructions of the first function.
    width: int  # Its longest loop over lanes.


def generate(graph: Graph, functions: Mapping[str, Signature], dtype: torch.dtype, simd: bool) -> Program:
    """C for `functions`, each `wide name(input, output, scratch, TABLES, exchange)`, called by a whole team.

    The caller defines WORK, the address space of `input` and `scratch`, and puts a barrier on each side of a call.
    """
    with expression_scope():
        tables = Tables(dtype)
        emitters = {name: (Memory(tables), signature) for name, signature in functions.items()}
        bodies = [_function(name, graph, signature, memory, simd) for name, (memory, signature) in emitters.items()]
        scratch_size, packed = max(memory.scratch_size for memory, _ in emitters.values()), tables.packed()
    if (largest := max(scratch_size, *map(len, packed))) > MAX_ELEMENTS:
        raise ValueError(
            f"The model needs an array of {largest:,} numbers, and a kernel can address {MAX_ELEMENTS:,}. "
            "Use fewer rows or columns."
        )
    support = defines({"LONG_SEGMENT": LONG_SEGMENT}) + kernel_source("cobnut.compiler", "special.h", "team.h")
    outlined = {op: text for _, emitter in bodies for op, text in emitter.outlined.items()}
    first = bodies[0][1]
    return Program(
        "\n".join([support, *outlined.values(), *(text for text, _ in bodies)]),
        packed,
        scratch_size,
        first.work,
        first.width,
    )


def _starts(shapes: Sequence[tuple[int, ...]]) -> list[int]:
    return [0, *itertools.accumulate(map(math.prod, shapes))][:-1]


def _function(name: str, graph: Graph, signature: Signature, memory: Memory, simd: bool) -> tuple[str, Emitter]:
    views = [*signature.outputs, *filter(None, [signature.returns])]
    arrays = lower(graph, _starts([value.shape for value in graph.inputs]), views)
    returned = as_real(arrays.pop().element) if signature.returns else literal(0)
    writes = [
        write
        for array, start in zip(arrays, _starts([array.shape for array in arrays]), strict=True)
        if all(array.shape)
        for write in stores(buffer("output", (), start, array.shape), variables(array.shape), as_real(array.element))
    ]
    emitter = Emitter(memory)
    emitter.emit(schedule(writes, returned, simd))
    emitter.finish(returned)
    head = (
        f"FUNCTION wide {name}(WORK const real *restrict input, {signature.output_space} real *restrict output,\n"
        "        WORK real *restrict scratch, TABLE_PARAMETERS, SHARED wide *exchange) {"
    )
    return "\n".join([head, *("    " + line for line in emitter.lines), "}", ""]), emitter

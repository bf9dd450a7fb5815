"""How a kernel inverts a positive definite matrix: by the symmetric sweep (Goodnight, 1979), in blocks of pivots.

Sweeping a block moves its rows into a panel, with the identity in place of their diagonal block. The panel is solved by
that block's Cholesky factor, and its Gram matrix is subtracted from the whole. What is not yet swept is then Cholesky's
own Schur complement, and what is swept gathers inv(L)ᵀ inv(L). So one kind of update does the work of the
factorisation, the triangular inverse and their product, in n³ / 2 multiplications and with their accuracy.

A pivot that is not positive becomes NaN, and so does the whole inverse of that matrix.
"""

import math
from typing import NamedTuple

import torch

from cobnut._compiler.build.array import Array
from cobnut._compiler.build.buffers import dense, reduce, routine
from cobnut._compiler.build.externals import Window, can_be_external, external
from cobnut._compiler.build.matrices import ROUTINE_SOURCES, is_for_host
from cobnut._compiler.ir.algebra import apply
from cobnut._compiler.ir.expr import Axis, Expr, literal, scoped_dict
from cobnut._compiler.ir.positions import flatten, row_major, variable
from cobnut._compiler.ir.substitute import load
from cobnut._runtime import kernel_source
from cobnut.linalg._blocked_sweep import Record, host_block, triangle

SWEEP = "sweep"
"""The name of the routine, and of the external call."""
_WARP = 32
_LARGEST_ON_ONE_CORE = 2048  # Beyond this, BLAS and its threads take over in the batched engine.

_VECTORS, _TILES = (kernel_source("cobnut.linalg", f"sweep_{kind}.h") for kind in ("vectors", "tiles"))
ROUTINE_SOURCES[SWEEP] = f"#ifdef SIMD_BYTES\n{_VECTORS}#else\n{_TILES}#endif"


class Swept(NamedTuple):
    inverse: Array
    log_determinant: Array
    asymmetry: Array


def swept(matrix: Array) -> Swept:
    """Copies of one matrix are swept once, however many operations ask."""
    *batch, row, column = matrix.axes
    own = [axis for axis in batch if axis in matrix.element.axes]
    distinct, known = Array.over([*own, row, column], matrix.element), scoped_dict("sweeps")
    if distinct not in known:
        known[distinct] = _records(distinct)
    record, records = known[distinct]
    member = flatten(list(map(variable, own)), row_major(distinct.shape[:-2]))

    def entry(start: int, *steps: tuple[Axis, int]) -> Expr:
        return load(records, [member, flatten([variable(axis) for axis, _ in steps], [n for _, n in steps], start)])

    piece = Axis(record.asymmetries, len(matrix.shape))
    logs = apply("log", entry(record.pivots_at, (column, 1)))
    return Swept(
        Array(matrix.shape, entry(0, (row, record.pitch), (column, 1))),
        Array.over(batch, reduce("SUM", logs, [column])),
        Array.over(batch, reduce("MAXIMUM", entry(record.asymmetries_at, (piece, 1)), [piece])),
    )


def _records(matrix: Array) -> tuple[Record, Expr]:
    n, count, dtype = matrix.shape[-1], math.prod(matrix.shape[:-2]), torch.get_default_dtype()
    stored = dense(matrix.shape, matrix.element)
    if can_be_external(matrix) and (n > _LARGEST_ON_ONE_CORE if is_for_host() else count * triangle(n, 4) > _WARP):
        record, shape = Record.in_blocks(n, dtype), (count, n, n)
        (records,) = external(SWEEP, (Window(stored, shape, row_major(shape), 0, dtype),), {}, [(count, record.size)])
        return record, records.element.args[0]
    if is_for_host():
        block = host_block(n, dtype)
        record = Record.of(n, dtype, 1, lambda pitch: block * (pitch + block))
    else:
        block, record = 4, Record.of(n, dtype, triangle(n, 4), lambda pitch: 8 * pitch)
    sizes = (count, n, record.pitch, record.size, record.work, block)
    return record, routine(SWEEP, (count, record.size), literal(0), [stored], sizes)

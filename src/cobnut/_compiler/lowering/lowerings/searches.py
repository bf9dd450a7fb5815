"""Where a value falls among sorted edges."""

from typing import Any

from cobnut._compiler.build.array import Array
from cobnut._compiler.ir.algebra import add, apply, as_index, select
from cobnut._compiler.ir.expr import literal
from cobnut._compiler.ir.graph import Value
from cobnut._compiler.ir.positions import variables
from cobnut._compiler.lowering.lowerings.pointwise import element
from cobnut._compiler.lowering.lowerings.registry import Unsupported, lowers


@lowers("searchsorted")
def _search(
    result: Value, edges: Array, x: Any, right: bool = False, side: str | None = None, sorter: Any = None, **_: Any
) -> Array:
    """A bisection, which finds the count of edges below x one binary digit at a time."""
    if sorter:
        raise Unsupported("searchsorted with a sorter")
    value, count = element(result, x), edges.shape[-1]
    rows, found = variables(result.shape)[: len(edges.shape) - 1], literal(0)
    for digit in reversed(range(count.bit_length())):
        further = add(found, 2**digit)
        edge = edges.in_memory().at([*rows, as_index(add(further, -1), count)])
        beyond = apply("not", apply("lt" if right or side == "right" else "le", value, edge))  # NaN sorts last.
        found = select(apply("and", beyond, apply("le", further, count)), further, found)
    return Array(result.shape, found)


@lowers("bucketize")
def _bucketize(result: Value, x: Array, edges: Array, **options: Any) -> Array:
    return _search(result, edges, x, **options)

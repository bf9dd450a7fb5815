"""Where a value falls among sorted edges."""

from typing import Any

from cobnut._compiler.algebra import add, apply, as_index, select
from cobnut._compiler.array import Array
from cobnut._compiler.expr import literal
from cobnut._compiler.graph import Value
from cobnut._compiler.lowerings.pointwise import element
from cobnut._compiler.lowerings.registry import Unsupported, lowers
from cobnut._compiler.positions import variables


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

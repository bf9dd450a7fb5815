"""Operations whose elements are not independent: reductions, scatters, prefix sums and assemblies.

Short axes are unrolled here. A sum over mixture components or predictors then becomes part of the expression
for one row, and the density and its gradient come from one pass over the rows, with nothing stored.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from cobnut._compiler.ir import algebra
from cobnut._compiler.ir.evaluate import evaluate
from cobnut._compiler.ir.expr import (
    EXPENSIVE,
    Axis,
    Expr,
    buffer,
    constant,
    is_literal,
    literal,
    scoped_dict,
    size,
    walk,
)
from cobnut._compiler.ir.functions import FUNCTIONS
from cobnut._compiler.ir.passes import after_pass
from cobnut._compiler.ir.positions import affine, axes_of, in_loop_order, variable
from cobnut._compiler.ir.substitute import Piece, load, pieces_of, replace, substitute
from cobnut._compiler.rewrites.least_squares import condensed
from cobnut._compiler.rewrites.logarithms import FEWEST_TERMS, split_logarithms

_TINY, _SHORT, _SHORT_IF_CHEAP = 4, 8, 32
_LARGE_COPY = 2**14

_COMBINE: dict[str, Callable[[Expr, Expr], Expr]] = {
    "SUM": algebra.add,
    "PRODUCT": algebra.mul,
    "MAXIMUM": algebra.larger,
}
_ON_HOST: dict[str, Callable[..., torch.Tensor]] = {
    "SUM": torch.sum,
    "PRODUCT": torch.prod,
    "MAXIMUM": torch.amax,
}


def is_tiny(shape: Sequence[int]) -> bool:
    """Whether a tensor is written out element by element."""
    return max(shape, default=0) <= _TINY and math.prod(shape) <= _SHORT_IF_CHEAP


def axes_to_unroll(value: Expr, domain: Iterable[Axis]) -> tuple[Axis, ...]:
    """The axes to write out: all those of a tiny domain, or else all but the longest if they are short, or none."""
    axes = in_loop_order(domain)
    if is_tiny(_extents(axes)):
        return axes
    return axes[:-1] if _worth_unrolling(value, axes[:-1]) else ()


def _worth_unrolling(value: Expr, axes: Sequence[Axis]) -> bool:
    def repeated(node: Expr) -> bool:
        """Whether it would be written out more often than a short axis's elements are."""
        return node.varies and size(node.axes.intersection(axes)) > _SHORT

    if not _SHORT < size(axes) <= _SHORT_IF_CHEAP:
        return size(axes) <= _SHORT
    nodes = list(filter(repeated, walk([value], repeated)))
    if not blocked_products().keys().isdisjoint(node.args[0] for node in nodes if node.op == "load"):
        return False
    return sum(FUNCTIONS[node.op].cost for node in nodes if node.op in FUNCTIONS) < EXPENSIVE


def blocked_products() -> dict[Expr, None]:
    """The set of buffers that hold large matrix products. A tile's lanes divide the columns of what reads one."""
    return scoped_dict("blocked products")


def points(axes: Sequence[Axis]) -> Iterator[dict[Axis, int]]:
    for point in itertools.product(*(range(axis.extent) for axis in axes)):
        yield dict(zip(axes, point, strict=True))


def renaming(axes: Iterable[Axis]) -> dict[Axis, Axis]:
    """Standard names for a loop's axes, so that loops of one shape share their expressions."""
    ordered = in_loop_order(axes)
    return dict(zip(ordered, axes_of([axis.extent for axis in ordered]), strict=True))


def _rename(value: Expr, names: dict[Axis, Axis]) -> Expr:
    return substitute(value, {old: variable(new) for old, new in names.items()})


def _extents(axes: Iterable[Axis]) -> tuple[int, ...]:
    return tuple(axis.extent for axis in axes)


def stored(value: Expr) -> Expr:
    """The same value, computed once for each point of its axes and then read from memory."""
    if not value.varies or not value.axes or (value.op == "load" and not value.cost > 1):
        return value
    if mask := algebra.mask_of(value):
        return algebra.select(mask, stored(value.args[1]), 0)
    names = renaming(value.axes)
    memory = buffer("stored", (_rename(algebra.as_real(value), names),), None, _extents(names))
    return load(memory, [variable(axis) for axis in names])


def dense(shape: tuple[int, ...], value: Expr) -> Expr:
    """Memory of exactly this shape that holds `value`, an expression in the shape's axes."""
    return buffer("stored", (algebra.as_real(value),), None, shape)


def routine(name: str, shape: tuple[int, ...], value: Expr, operands: Sequence[Expr], sizes: tuple[int, ...]) -> Expr:
    """`dense(shape, value)`, after the C function `name(it, *operands, *sizes)` has changed it in place."""
    return buffer("routine", (algebra.as_real(value), *operands), (name, tuple(map(int, sizes))), shape)


def outcome(node: Expr, place: int, shape: tuple[int, ...], register: bool = False) -> Expr:
    """One of the buffers that `node` fills."""
    return buffer("final" if register else "outcome", (node,), place, shape)


def assemble(shape: Sequence[int], pieces: Iterable[Piece]) -> Expr:
    """A buffer made of pieces that do not overlap, and zero elsewhere."""
    kept = [piece for piece in pieces if all(piece.box) and not is_literal(piece.value, 0)]
    values = tuple(algebra.as_real(piece.value) for piece in kept)
    return buffer("assembly", values, tuple(piece.box for piece in kept), tuple(shape))


def unrolled(axes: Sequence[Axis], element: Callable[[dict[Axis, int]], Expr], *tail: Axis) -> Expr:
    """An expression in `axes` and `tail`, from an expression in `tail` for each point of `axes`."""
    names = dict(zip(tail, axes_of(_extents(tail)), strict=True))
    pieces = [
        Piece(
            (*(range(at, at + 1) for at in point.values()), *(range(axis.extent) for axis in tail)),
            _rename(element(point), names),
        )
        for point in points(axes)
    ]
    return load(assemble(_extents([*axes, *tail]), pieces), [variable(axis) for axis in (*axes, *tail)])


def reduce(operation: str, value: Expr, axes: Iterable[Axis]) -> Expr:
    """The SUM, PRODUCT or MAXIMUM of `value` over `axes`."""
    value, axes = algebra.as_real(value), frozenset(axes)
    over = axes & value.axes
    if (repeats := size(axes - over)) > 1 and operation != "MAXIMUM":
        return algebra.apply("mul" if operation == "SUM" else "pow", reduce(operation, value, over), repeats)
    if not over:
        return value
    return _sum(value, over) if operation == "SUM" else _plain_reduction(operation, value, over)


def _sum(value: Expr, over: frozenset[Axis]) -> Expr:
    """Moves out of the sum the factors and masks that are the same in all its terms."""
    if value.op == "mul":
        for core, factor in (value.args, value.args[::-1]):
            if over.isdisjoint(factor.axes):
                return algebra.mul(reduce("SUM", core, over), factor)
    mask = algebra.mask_of(value)
    if mask is None:
        return _plain_reduction("SUM", value, over)
    if over.isdisjoint(mask.axes):
        return algebra.select(mask, reduce("SUM", value.args[1], over), 0)
    core, scale = algebra.split_scale(value.args[1])
    if scale and not scale.axes:
        total = algebra.mul(reduce("SUM", algebra.select(mask, core, 0), over), scale)
    else:
        total = _plain_reduction("SUM", value, over)
    # A sum with every term masked is itself masked, for what multiplies it later.
    return algebra.select(reduce("MAXIMUM", mask, over), total, 0)


def _plain_reduction(operation: str, value: Expr, over: frozenset[Axis]) -> Expr:
    """The first that applies: a constant from the host, unrolling, least squares, a product of logarithms, a loop."""
    kept = in_loop_order(value.axes - over)
    if not value.varies:
        table = evaluate(value, [*kept, *in_loop_order(over)]).reshape(*_extents(kept), -1)
        return load(constant(_ON_HOST[operation](table, dim=-1)), [variable(axis) for axis in kept])
    short = axes_to_unroll(value, value.axes)
    if not short and kept and kept[-1].extent > size(over) and _worth_unrolling(value, tuple(over)):
        short = in_loop_order(over)
    if inline := [axis for axis in short if axis in over]:
        terms = (substitute(value, point) for point in points(inline))
        return reduce(operation, functools.reduce(_COMBINE[operation], terms), over - set(inline))
    if short:
        return unrolled(kept, lambda point: reduce(operation, substitute(value, point), over))
    if operation == "SUM" and len(value.axes) == 1 and (fewer := condensed(value, min(over))):
        return functools.reduce(algebra.add, (reduce("SUM", term, term.axes) for term in fewer))
    if operation == "SUM" and (stretches := _by_stretches(value, over)):
        return functools.reduce(algebra.add, (reduce("SUM", *each) for each in stretches))
    if operation == "SUM" and not kept and size(over) >= FEWEST_TERMS:
        rest, logarithms = split_logarithms(value)
        if logarithms:
            sums = (algebra.mul(reduce("SUM", each.term, over), each.factor) for each in logarithms)
            total = functools.reduce(algebra.add, sums, reduce("SUM", rest, over))
            after_pass("logarithms", [value], [total])
            return total
    return looped(operation, value, over)


def looped(operation: str, value: Expr, over: frozenset[Axis]) -> Expr:
    """The reduction as a loop of its own, with nothing rewritten or unrolled."""
    kept, names = in_loop_order(value.axes - over), renaming(value.axes)
    attr = (operation, tuple(names[axis] for axis in kept))
    return load(buffer("reduction", (_rename(value, names),), attr, _extents(kept)), list(map(variable, kept)))


def _by_stretches(value: Expr, over: frozenset[Axis]) -> list[tuple[Expr, frozenset[Axis]]]:
    """The sum as a few sums, if it reads a large concatenation of buffers, which then need not be copied."""
    nodes = walk([value], lambda node: node.varies and not over.isdisjoint(node.axes) and node.op != "load")
    for node in (node for node in nodes if node.op == "load" and node.args[0].op == "assembly"):
        pieces, indices = pieces_of(node.args[0]), node.args[1:]
        if not any(piece.value.op == "load" and size(piece.axes) >= _LARGE_COPY for piece in pieces):
            continue
        for dim, index in enumerate(indices):
            spans = sorted({piece.box[dim] for piece in pieces}, key=lambda span: span.start)
            is_own = index.op == "axis" and index.attr in over and sum(index.attr in each.axes for each in indices) == 1
            is_whole = is_own and [at for span in spans[:4] for at in span] == list(range(index.attr.extent))
            if is_whole and 1 < len(spans) <= 3:
                return [_stretch(value, over, node, dim, span) for span in spans]
    return []


def _stretch(value: Expr, over: frozenset[Axis], read: Expr, dim: int, span: range) -> tuple[Expr, frozenset[Axis]]:
    source, *indices = read.args
    axis = Axis(len(span), 1 + max(each.ordinal for each in value.axes | over))  # A name that is not in use.
    old, indices[dim] = indices[dim], variable(axis)
    pieces = [
        Piece((*box[:dim], range(len(span)), *box[dim + 1 :]), piece)
        for box, piece in pieces_of(source)
        if box[dim] == span
    ]
    part = assemble((*source.shape[:dim], len(span), *source.shape[dim + 1 :]), pieces)
    changes = {old: affine([(indices[dim], 1)], span.start), read: load(part, indices)}
    return replace(value, changes, old.axes), over - old.axes | {axis}


def scatter_add(value: Expr, key: Expr, rows: Axis, groups: Axis) -> Expr:
    """An expression in `groups`: the sum of `value` over the `rows` whose `key`, a constant, is that group."""
    value = algebra.as_real(value)
    if is_literal(value, 0):
        return literal(0)
    core, scale = algebra.split_scale(value)
    if scale and not scale.axes:
        return algebra.mul(scatter_add(core, key, rows, groups), scale)
    rest = in_loop_order(value.axes - {rows})
    if rest and _worth_unrolling(value, rest):
        return unrolled(rest, lambda point: scatter_add(substitute(value, point), key, rows, groups), groups)
    if not rest and (terms := condensed(value, rows, (key, groups))):
        return functools.reduce(algebra.add, terms)
    names = renaming([rows, *rest])
    attr = (names[rows], tuple(names[axis] for axis in rest))
    args = (_rename(value, names), _rename(key, names))
    return load(buffer("scatter", args, attr, _extents([*rest, groups])), list(map(variable, [*rest, groups])))


def prefix_sum(operation: str, value: Expr, axis: Axis, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    """The running `operation` of `value` along `axis`; `combine` is the same operation on two values."""
    if operation not in ("SUM", "PRODUCT", "LOG_SUM_EXP"):  # Those of `fold`, in emit/team.h.
        raise ValueError(f"A prefix sum cannot fold by {operation!r}. Choose from SUM, PRODUCT and LOG_SUM_EXP.")
    value = algebra.as_real(value)
    rest = in_loop_order(value.axes - {axis})
    if axis.extent <= (_SHORT if rest else _TINY):
        running = list(itertools.accumulate((substitute(value, point) for point in points([axis])), combine))
        return unrolled([axis], lambda point: running[point[axis]], *rest)
    names = renaming([axis, *rest])
    memory = buffer("prefix_sum", (_rename(value, names),), (operation, list(names).index(axis)), _extents(names))
    return load(memory, [variable(each) for each in names])

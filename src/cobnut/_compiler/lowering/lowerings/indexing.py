"""Gathers by tensors of indices, and the scatters that are their gradients."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from cobnut._compiler.build.array import Array
from cobnut._compiler.build.buffers import assemble, reduce, scatter_add
from cobnut._compiler.ir.algebra import add, apply, argument, as_index, as_real, div, mul, same_position, select
from cobnut._compiler.ir.evaluate import evaluate
from cobnut._compiler.ir.expr import Axis, Expr, Kind, constant, literal, size
from cobnut._compiler.ir.graph import Value
from cobnut._compiler.ir.positions import axes_of, flatten, row_major, unflatten, variable, variables
from cobnut._compiler.ir.substitute import Piece, substitute
from cobnut._compiler.lowering.lowerings.registry import Unsupported, lowers

_FEW = 8  # Up to this many candidates, comparing with each is cheaper than sorting or storing.


def _spare_axis(extent: int, number: int) -> Axis:
    """An axis that no tensor has."""
    return Axis(extent, 100 + number)


def _take(source: Array, indices: Sequence[Expr]) -> Expr:
    # What changes in a loop would be stored at every iteration, for the few elements that are read.
    is_few = source.element.loops and size(frozenset().union(*(index.axes for index in indices))) <= _FEW
    value = (source if is_few else source.in_memory()).at(indices)
    for index in indices:
        if index.varies:  # torch would raise; a kernel rejects the proposal.
            raw, extent = index.args[0], index.attr
            value = select(apply("and", apply("le", -extent, raw), apply("lt", raw, extent)), value, math.nan)
    return value


def _sum_into(shape: Sequence[int], domain: Sequence[Axis], indices: Sequence[Expr], value: Expr) -> Array:
    """Zeros of `shape`, plus `value` at `indices` for every point of `domain`."""
    if not size(domain):
        return Array(tuple(shape), literal(0))
    direct = {
        dim: index.attr for dim, index in enumerate(indices) if index.op == "axis" and index.attr.extent == shape[dim]
    }
    compares = size(set(domain) - set(direct.values())) <= _FEW or any(index.varies for index in indices)
    if not compares:
        looked_up = frozenset().union(*(index.axes for dim, index in enumerate(indices) if dim not in direct))
        direct = {dim: axis for dim, axis in direct.items() if axis not in looked_up}
    rows = [axis for axis in domain if axis not in direct.values()]
    target = [direct.get(dim) or _spare_axis(extent, dim) for dim, extent in enumerate(shape)]
    keyed = [dim for dim in range(len(shape)) if dim not in direct]
    strides = row_major([shape[dim] for dim in keyed])
    key = flatten([indices[dim] for dim in keyed], strides)
    place = flatten([variable(target[dim]) for dim in keyed], strides)
    if compares or not key.axes:
        return Array.over(target, reduce("SUM", select(same_position(key, place), value, 0), rows))
    row, group = _spare_axis(size(rows), -1), _spare_axis(math.prod(shape[dim] for dim in keyed), -2)
    extents = [axis.extent for axis in rows]
    by_row = dict(zip(rows, unflatten(variable(row), extents, row_major(extents)), strict=True))
    total = scatter_add(substitute(value, by_row), substitute(key, by_row), row, group)
    return Array.over(target, substitute(total, {group: place}))


def put(old: Array, domain: Sequence[Axis], indices: Sequence[Expr], new: Array) -> Array:
    """`old`, with `new` written at `indices` for every point of `domain`."""
    extents = [axis.extent for axis in domain]
    new = Array(tuple(extents), new.broadcast(extents))
    if any(index.varies for index in indices):
        hits = _sum_into(old.shape, domain, indices, literal(1)).element
        mean = div(_sum_into(old.shape, domain, indices, new.element).element, hits)
        return Array(old.shape, select(hits, mean, old.element))
    if not size(domain):
        return old
    places = evaluate(flatten(indices, row_major(old.shape)), domain).flatten()
    last_writer = torch.full([math.prod(old.shape)], -1).scatter_reduce(0, places, torch.arange(len(places)), "amax")
    writer = Array.of_buffer(constant(last_writer.reshape(old.shape))).element
    written = _take(new, unflatten(as_index(writer, len(places)), extents, row_major(extents)))
    return Array(old.shape, select(apply("le", 0, writer), written, old.element))


def _write(old: Array, domain: Sequence[Axis], indices: Sequence[Expr], new: Array, accumulate: bool) -> Array:
    if not accumulate:
        return put(old, domain, indices, new)
    return Array(old.shape, add(old.element, _sum_into(old.shape, domain, indices, as_real(new.along(domain))).element))


def _advanced(shape: Sequence[int], selectors: Sequence[Array | None]) -> tuple[tuple[Axis, ...], list[Expr]]:
    """The axes of x[selectors], and the index into each dimension of x, by NumPy's rules."""
    arrays: list[Array | None] = []
    for selector in selectors:
        if selector and selector.element.kind is Kind.BOOL:
            places = evaluate(selector.element, selector.axes).nonzero()
            arrays += [Array.of_buffer(constant(column)) for column in places.T]
        else:
            arrays.append(selector)
    given = {dim: array for dim, array in enumerate(arrays) if array}
    common = np.broadcast_shapes(*(array.shape for array in given.values()))
    sliced = [extent for dim, extent in enumerate(shape) if dim not in given]
    start = min(given) if max(given) - min(given) == len(given) - 1 else 0
    axes = axes_of([*sliced[:start], *common, *sliced[start:]])
    inner, outer = axes[start : start + len(common)], iter(axes[:start] + axes[start + len(common) :])
    indices = [
        as_index(given[dim].along(inner), extent) if dim in given else variable(next(outer))
        for dim, extent in enumerate(shape)
    ]
    return axes, _with_plain_rows(indices, shape) if any(index.loops for index in indices) else indices


def _with_plain_rows(indices: Sequence[Expr], shape: Sequence[int]) -> list[Expr]:
    """Puts an axis for each `torch.arange`, as in x[torch.arange(n), choice], which shows that no rows are mixed."""
    plain = list(indices)
    for dim, index in enumerate(indices):
        if not index.varies and [axis.extent for axis in index.axes] == [shape[dim]]:
            (axis,) = index.axes
            if variable(axis) not in plain and (evaluate(index, [axis]) == torch.arange(axis.extent)).all():
                plain[dim] = variable(axis)
    return plain


@lowers("index", "_unsafe_index")
def _index(result: Value, x: Array, selectors: list[Array | None]) -> Array:
    return Array(result.shape, _take(x, _advanced(x.shape, selectors)[1]))


@lowers("index_put", "_index_put_impl", "_unsafe_index_put")
def _index_put(
    result: Value,
    old: Array,
    selectors: list[Array | None],
    new: Array,
    accumulate: bool = False,
    unsafe: bool = False,
) -> Array:
    masks = [each for each in selectors if each and each.element.kind is Kind.BOOL and each.element.varies]
    if not masks:
        return _write(old, *_advanced(old.shape, selectors), new, accumulate)
    if len(selectors) > 1 or new.element.axes:
        raise Unsupported("an assignment under a mask that depends on parameters (use torch.where)")
    value = add(old.element, new.element) if accumulate else new.element
    return Array(old.shape, select(masks[0].along(old.axes[: len(masks[0].shape)]), value, old.element))


def _fixed_mask(mask: Array, shape: Sequence[int]) -> Array:
    if mask.element.varies:
        raise Unsupported("a selection by a mask that depends on parameters (use torch.where)")
    common = np.broadcast_shapes(mask.shape, tuple(shape)) or (1,)
    return Array(common, mask.broadcast(common))


def _count(mask: Array) -> int:
    return int(evaluate(mask.element, mask.axes).sum())


@lowers("masked_select")
def _masked_select(result: Value, x: Array, mask: Array) -> Array:
    mask = _fixed_mask(mask, x.shape)
    return Array((_count(mask),), _take(Array(mask.shape, x.broadcast(mask.shape)), _advanced(mask.shape, [mask])[1]))


@lowers("masked_scatter")
def _masked_scatter(result: Value, old: Array, mask: Array, source: Array) -> Array:
    mask = _fixed_mask(mask, old.shape)
    used = Array((_count(mask),), source.reshape([math.prod(source.shape)]).at(variables([_count(mask)])))
    return Array(result.shape, _index_put(result, Array(mask.shape, old.broadcast(mask.shape)), [mask], used).element)


@lowers("masked_scatter_backward")
def _masked_scatter_backward(result: Value, grad: Array, mask: Array, shape: list[int]) -> Array:
    used = _masked_select(result, grad, mask)
    return Array.of_buffer(assemble([math.prod(shape)], [Piece((range(used.shape[0]),), used.element)])).reshape(shape)


def _along(shape: Sequence[int], dim: int, index: Array) -> tuple[tuple[Axis, ...], list[Expr]]:
    return _advanced(shape, [*[None] * (dim % len(shape)), Array((math.prod(index.shape),), index.element)])


@lowers("index_select")
def _index_select(result: Value, x: Array, dim: int, index: Array) -> Array:
    return Array(result.shape, _take(x, _along(x.shape, dim, index)[1]) if x.shape else x.element)


@lowers("index_add")
def _index_add(result: Value, old: Array, dim: int, index: Array, new: Array, alpha: float = 1) -> Array:
    return _write(
        old, *_along(old.shape or (1,), dim, index), Array(new.shape, mul(new.element, argument(alpha))), True
    )


@lowers("embedding")
def _embedding(result: Value, table: Array, index: Array, *options: Any) -> Array:
    return _index(result, table, [index])


@lowers("take")
def _take_flat(result: Value, x: Array, index: Array) -> Array:
    return _index(result, x.reshape([math.prod(x.shape)]), [index])


@lowers("put")
def _put_flat(result: Value, old: Array, index: Array, new: Array, accumulate: bool = False) -> Array:
    flat = old.reshape([math.prod(old.shape)])
    return _index_put(result, flat, [index], new.reshape(index.shape), accumulate).reshape(old.shape)


def _replace_dim(shape: Sequence[int], dim: int, index: Array) -> list[Expr]:
    indices = variables(index.shape or (1,))
    indices[dim] = as_index(index.element, (shape or (1,))[dim])
    return indices


@lowers("gather")
def _gather(result: Value, x: Array, dim: int, index: Array, sparse_grad: bool = False) -> Array:
    indices = _replace_dim(x.shape, dim, index)
    if len(x.element.axes) < 2 or x.shape[dim] > _FEW or indices[dim].varies:
        return Array(result.shape, _take(x, indices))
    # Picking one of a few classes in each row stays inside that row's expression.
    chosen, candidate = indices[dim], _spare_axis(x.shape[dim], 0)
    indices[dim] = variable(candidate)
    return Array(
        result.shape,
        reduce("SUM", select(same_position(chosen, indices[dim]), x.at(indices), 0), [candidate]),
    )


@lowers("scatter")
def _scatter(result: Value, old: Array, dim: int, index: Array, new: Any, reduce: str | None = None) -> Array:
    if reduce not in (None, "add"):
        raise Unsupported(f"scatter with reduce={reduce!r}")
    value = new.at(variables(index.shape)) if isinstance(new, Array) else argument(new)
    target = Array(old.shape or (1,), old.element)
    written = _write(target, index.axes, _replace_dim(old.shape, dim, index), Array(index.shape, value), bool(reduce))
    return Array(old.shape, written.element)


lowers("scatter_add")(functools.partial(_scatter, reduce="add"))

"""Operations that rearrange elements by their positions alone."""

import functools
from collections.abc import Sequence

import torch

from cobnut._compiler.build.array import Array
from cobnut._compiler.build.buffers import assemble
from cobnut._compiler.ir.algebra import add, apply, argument, same_position, select, within
from cobnut._compiler.ir.expr import Expr, literal, truth
from cobnut._compiler.ir.graph import Value
from cobnut._compiler.ir.positions import affine, flatten, quotient, row_major, terms_of, unflatten, variables
from cobnut._compiler.ir.substitute import Box, Piece, pieces_of
from cobnut._compiler.lowering.lowerings.indexing import put
from cobnut._compiler.lowering.lowerings.registry import lowers


def _pieces(x: Array) -> list[Piece] | None:
    """The pieces of `x`, if it is a whole assembly with its dimensions in their own order."""
    node = x.element
    if node.op == "load" and node.args[0].op == "assembly" and node is Array.of_buffer(node.args[0]).element:
        return pieces_of(node.args[0]) if node.args[0].shape == x.shape else None
    return None


def _assembled(shape: Sequence[int], pieces: Sequence[Piece]) -> Array:
    return Array.of_buffer(assemble(shape, pieces))


def _box(shape: Sequence[int], dim: int, span: range) -> Box:
    return tuple(span if each == dim % len(shape) else range(extent) for each, extent in enumerate(shape))


def _may_overlap(first: Box, second: Box) -> bool:
    return all(a[0] <= b[-1] and b[0] <= a[-1] for a, b in zip(first, second, strict=True))


def merge_assemblies(a: Array, b: Array) -> Array | None:
    """a + b as one assembly. The gradients of x[0], x[1], ... then fill one vector rather than one each."""
    first, second = _pieces(a), _pieces(b)
    if first is None or second is None or a.shape != b.shape:
        return None
    values = dict(first)
    for box, value in second:
        if box not in values and any(_may_overlap(box, other.box) for other in first):
            return None
        values[box] = add(values.get(box, 0), value)
    return _assembled(a.shape, [Piece(*pair) for pair in values.items()])


def _inside(shape: Sequence[int], box: Box) -> Expr:
    conditions = [truth(True)]
    for index, span in zip(variables(shape), box, strict=True):
        step_count = quotient(affine([(index, 1)], -span.start), span.step)
        conditions += [
            within(index, span[0], span[-1]),
            same_position(index, affine([(step_count, span.step)], span.start)),
        ]
    return functools.reduce(functools.partial(apply, "and"), conditions)


def _patched(old: Array, box: Box, new: Expr) -> Array:
    """`old`, with the box replaced by `new`, an expression in the box's own axes."""
    if not all(box):
        return old
    pieces = [] if old.element is literal(0) else _pieces(old)
    if pieces is not None and not any(piece.box != box and _may_overlap(piece.box, box) for piece in pieces):
        return _assembled(old.shape, [*(piece for piece in pieces if piece.box != box), Piece(box, new)])
    placed = _assembled(old.shape, [Piece(box, new)]).element if new.axes else new
    return Array(old.shape, select(_inside(old.shape, box), placed, old.element))


@lowers("cat")
def _concatenate(result: Value, parts: list[Array], dim: int = 0) -> Array:
    dim, start, pieces = dim % len(result.shape), 0, []
    for part in (part for part in parts if all(part.shape)):
        inner = _pieces(part)
        for box, value in [Piece(tuple(map(range, part.shape)), part.element)] if inner is None else inner:
            moved = range(box[dim].start + start, box[dim].stop + start, box[dim].step)
            pieces.append(Piece((*box[:dim], moved, *box[dim + 1 :]), value))
        start += part.shape[dim]
    return _assembled(result.shape, pieces)


@lowers("stack")
def _stack(result: Value, parts: list[Array], dim: int = 0) -> Array:
    boxes = (_box(result.shape, dim, range(place, place + 1)) for place in range(len(parts)))
    return _assembled(result.shape, [Piece(box, part.element) for box, part in zip(boxes, parts, strict=True)])


@lowers("slice_scatter")
def _slice_scatter(
    result: Value,
    old: Array,
    new: Array,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Array:
    return _patched(old, _box(old.shape, dim, range(old.shape[dim])[start:end:step]), new.element)


@lowers("select_scatter")
def _select_scatter(result: Value, old: Array, new: Array, dim: int, index: int) -> Array:
    place = index % old.shape[dim]
    return _slice_scatter(result, old, new, dim, place, place + 1)


@lowers("slice_backward")
def _slice_backward(result: Value, grad: Array, shape: list[int], *where: int) -> Array:
    return _slice_scatter(result, Array(result.shape, literal(0)), grad, *where)


@lowers("select_backward")
def _select_backward(result: Value, grad: Array, shape: list[int], dim: int, index: int) -> Array:
    return _select_scatter(result, Array(result.shape, literal(0)), grad, dim, index)


@lowers("constant_pad_nd")
def _pad(result: Value, x: Array, padding: list[int], value: float = 0) -> Array:
    before = [0] * (len(x.shape) - len(padding) // 2) + padding[::2][::-1]
    box = tuple(
        range(max(0, shift), min(extent + shift, total))
        for shift, extent, total in zip(before, x.shape, result.shape, strict=True)
    )
    inner = variables([len(span) for span in box])
    kept = x.at([affine([(index, 1)], max(0, -shift)) for index, shift in zip(inner, before, strict=True)])
    return _patched(Array(result.shape, argument(value)), box, kept)


@lowers("overwrite")
def _overwrite(
    result: Value, old: Array, new: Array, old_strides: Sequence[int], strides: Sequence[int], offset: int
) -> Array:
    """The tracer's record of a write through a view."""
    indices = unflatten(flatten(variables(new.shape), strides, offset), old.shape, old_strides)
    spans, axes = [], []
    for terms, start in map(terms_of, indices):
        if len(terms) > 1 or any(atom.op != "axis" or step < 0 or atom.attr in axes for atom, step in terms):
            return put(old, new.axes, indices, new)
        count, step = (terms[0][0].attr.extent, terms[0][1]) if terms else (1, 1)
        spans.append(range(start, start + (count - 1) * step + 1, step))
        axes += [atom.attr for atom, _ in terms]
    return _patched(old, tuple(spans), Array.over(axes, new.element).element)


@lowers("diagonal_scatter")
def _diagonal_scatter(result: Value, old: Array, new: Array, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Array:
    strides = row_major(old.shape)
    window = torch.empty(old.shape, device="meta").diagonal(offset, dim1, dim2)
    return _overwrite(result, old, new, strides, window.stride(), int(window.storage_offset()))


@lowers("flip")
def _flip(result: Value, x: Array, dims: list[int]) -> Array:
    indices = variables(x.shape)
    for dim in dims if x.shape else []:
        indices[dim] = affine([(indices[dim], -1)], x.shape[dim] - 1)
    return Array(x.shape, x.at(indices))


@lowers("repeat")
def _repeat(result: Value, x: Array, repeats: list[int]) -> Array:
    indices = variables(result.shape)[len(result.shape) - len(x.shape) :]
    wrapped = [unflatten(index, [extent], [1])[0] for index, extent in zip(indices, x.shape, strict=True)]
    return Array(result.shape, x.at(wrapped))


def _triangle(upper: bool, result: Value, x: Array, diagonal: int = 0) -> Array:
    *_, row, column = variables(x.shape)
    low, high = (diagonal, x.shape[-1]) if upper else (-x.shape[-2], diagonal)
    return Array(x.shape, select(within(affine([(column, 1), (row, -1)]), low, high), x.element, 0))


lowers("triu")(functools.partial(_triangle, True))
lowers("tril")(functools.partial(_triangle, False))

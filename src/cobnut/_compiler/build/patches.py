"""Lets a loop change a few elements of a large carry in place, so that an indexed write costs one element.

The reverse pass then needs no history of the whole carry either. It starts from the last state and undoes each write.
"""

from cobnut._compiler.build.array import Array
from cobnut._compiler.build.buffers import dense
from cobnut._compiler.build.recurrences import Carried, Patch, Recurrence
from cobnut._compiler.ir.algebra import as_index, as_real
from cobnut._compiler.ir.expr import Axis, Expr, truth, walk
from cobnut._compiler.ir.positions import affine, axes_of, row_major, terms_of, unflatten, variables
from cobnut._compiler.ir.substitute import load, replace, substitute

_MOST_PATCHES = 16


def in_place(recurrence: Recurrence) -> Recurrence:
    carried = tuple(each._replace(patches=_patches(each)) for each in recurrence.carried)
    log = [item for each in carried for patch in each.patches or () for item in _log_of(each.cell, patch)]
    undone = {cell: found for cell, value in recurrence.restored if (found := _undoing(cell, value, recurrence))}
    return recurrence._replace(
        carried=carried,
        series=tuple(dict.fromkeys([*recurrence.series, *log])),
        restored=tuple(pair for pair in recurrence.restored if pair[0] not in undone),
        undone=tuple(undone.values()),
    )


def _patches(carried: Carried) -> tuple[Patch, ...] | None:
    """None unless the next value is the present one, but where some axes equal a position."""
    if not carried.cell.shape:
        return None
    axes, following = axes_of(carried.cell.shape), carried.next.args[0].args[0]
    nodes = walk([following], lambda node: bool(node.axes) and node.op != "load")
    tests = {node: place for node in nodes if (place := _place_tested(node, axes))}
    unchanged = replace(following, dict.fromkeys(tests, truth(False)), frozenset(axes))
    if len(tests) > _MOST_PATCHES or unchanged is not Array.of_buffer(carried.cell).element:
        return None
    patches = []
    for place in tests.values():
        value = Array.over([axis for axis in axes if axis not in place], substitute(following, place))
        rest = iter(variables(value.shape))
        indices = tuple(place[axis] if axis in place else next(rest) for axis in axes)
        # From a copy, since it may read what another patch writes.
        patches.append(Patch(indices, Array.of_buffer(dense(*value))))
    return tuple(dict.fromkeys(patches))


def _place_tested(node: Expr, axes: tuple[Axis, ...]) -> dict[Axis, Expr] | None:
    """If `node` asks whether some of the axes are at one position, their indices there."""
    if node.op != "within" or node.attr != (0, 0) or not node.axes:
        return None
    terms, offset = terms_of(node.args[0])
    keyed = [axis for axis in axes if axis in node.axes]
    extents = [axis.extent for axis in keyed]
    own = {atom.attr: -factor for atom, factor in terms if atom.op == "axis"}
    key = affine([term for term in terms if term[0].op != "axis"], offset)
    reads_memory = any(each.op == "cell" and each.shape for each in walk([key], lambda each: bool(each.loops)))
    if key.axes or reads_memory or own != dict(zip(keyed, row_major(extents), strict=True)):
        return None
    if key.bounds[0] < 0 or key.bounds[1] >= row_major(extents)[0] * extents[0]:
        return None
    return dict(zip(keyed, unflatten(key, extents, row_major(extents)), strict=True))


def _log_of(cell: Expr, patch: Patch) -> list[Array]:
    """What is needed to undo the patch: its indices, and then what it overwrites."""
    places = [Array((), as_real(index)) for index in patch.indices if not index.axes]
    return [*places, Array(patch.value.shape, load(cell, patch.indices))]


def _undoing(cell: Expr, value: Expr, recurrence: Recurrence) -> Carried | None:
    """The cell as the reverse pass carries it, if `value` is its history in a forward pass that patched it."""
    if not cell.shape or value.op != "load" or value.args[0].op != "outcome" or recurrence.member:
        return None
    node = value.args[0].args[0]
    forward = node.attr[1] if node.op == "recurrence" else None
    number = next((at for at, each in enumerate(forward.carried) if each.cell is cell), None) if forward else None
    if not forward or number is None or forward.member or forward.carried[number].patches is None:
        return None

    def logged(item: Array) -> Expr:
        return load(*forward.kept(node, forward.series.index(item), recurrence.iteration, variables(item.shape)))

    patches = []
    for patch in forward.carried[number].patches:
        *places, old = map(logged, _log_of(cell, patch))
        rest, spans = iter(places), zip(patch.indices, cell.shape, strict=True)
        indices = tuple(index if index.axes else as_index(next(rest), extent) for index, extent in spans)
        patches.append(Patch(indices, Array(patch.value.shape, old)))
    last = Array.of_buffer(forward.finals(node)[number]).element
    return Carried(cell, last, last, tuple(patches))

"""Integer arithmetic on positions, kept as sums of multiples so that views of views cancel."""

from collections.abc import Iterable, Sequence

from cobnut._compiler.ir.expr import Axis, Expr, Kind, make

Position = Expr | int


def variable(axis: Axis) -> Expr:
    if axis.extent == 1:
        return affine([], 0)
    return make("axis", (), axis, Kind.INDEX, axes=frozenset([axis]), bounds=(0, axis.extent - 1))


def position(value: Position) -> Expr:
    return affine([], value) if isinstance(value, int) else value


def fixed_value(index: Expr) -> int | None:
    """The index's value, if it has only one."""
    return index.attr[1] if index.op == "affine" and not index.args else None


def terms_of(index: Expr) -> tuple[list[tuple[Expr, int]], int]:
    if index.op == "affine":
        return list(zip(index.args, index.attr[0], strict=True)), index.attr[1]
    return [(index, 1)], 0


def affine(terms: Iterable[tuple[Expr, int]], offset: int = 0) -> Expr:
    """offset + the sum of factor * index."""
    factors: dict[Expr, int] = {}
    for index, factor in terms:
        inner, inner_offset = terms_of(index)
        offset += factor * inner_offset
        for atom, inner_factor in inner:
            factors[atom] = factors.get(atom, 0) + factor * inner_factor
    kept = sorted(((atom, factor) for atom, factor in factors.items() if factor), key=lambda term: -term[1])
    if len(kept) == 1 and kept[0][1] == 1 and offset == 0:
        return kept[0][0]
    ends = [sorted(factor * bound for bound in atom.bounds) for atom, factor in kept]
    bounds = (offset + sum(low for low, _ in ends), offset + sum(high for _, high in ends))
    attr = (tuple(factor for _, factor in kept), offset)
    return make("affine", tuple(atom for atom, _ in kept), attr, Kind.INDEX, bounds=bounds)


def quotient(index: Expr, divisor: int) -> Expr:
    """index // divisor, rounded down."""
    terms, offset = terms_of(index)
    whole = [(atom, factor // divisor) for atom, factor in terms if factor % divisor == 0]
    rest = affine([term for term in terms if term[1] % divisor], offset)
    # Shifting the rest to start within [0, divisor) makes C's division, which rounds to zero, round down.
    shift = rest.bounds[0] // divisor
    rest = affine([(rest, 1)], -shift * divisor)
    if rest.bounds[1] >= divisor:
        whole.append((make("quotient", (rest,), divisor, Kind.INDEX, bounds=(0, rest.bounds[1] // divisor)), 1))
    return affine(whole, shift)


def flatten(indices: Sequence[Expr], strides: Sequence[int], offset: int = 0) -> Expr:
    return affine(zip(indices, strides, strict=True), offset)


def unflatten(flat: Expr, shape: Sequence[int], strides: Sequence[int]) -> list[Expr]:
    """The indices of element `flat` of a tensor that lies densely in memory."""
    return [
        affine([(quotient(flat, stride), 1), (quotient(flat, stride * extent), -extent)]) if extent > 1 else position(0)
        for extent, stride in zip(shape, strides, strict=True)
    ]


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for dim in reversed(range(len(shape) - 1)):
        strides[dim] = strides[dim + 1] * shape[dim + 1]
    return tuple(strides)


def axes_of(shape: Sequence[int]) -> tuple[Axis, ...]:
    """The axis of each dimension. Ordinals count from the right, as broadcasting does."""
    return tuple(Axis(extent, list(shape[dim + 1 :]).count(extent)) for dim, extent in enumerate(shape))


def variables(shape: Sequence[int]) -> list[Expr]:
    return [variable(axis) for axis in axes_of(shape)]


def in_loop_order(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """Shortest first. The last axis is the one that lanes divide among themselves."""
    return tuple(sorted(axes, key=lambda axis: (axis.extent, -axis.ordinal)))

"""Sums of squared residuals, and their gradients, in time that does not grow with the rows.

A *residual* is Σₖ coefficientₖ · columnₖ(row), where each column is data, and each coefficient is the same for all
rows, or for all rows of a group. With the columns A = QR, its sum of squares is |R coefficients|², and its sum against
any data d is (R coefficients) · (Qᵀ d). The host factorises, so K rows stand for all those of a group. Unlike the
normal equations this squares no condition number: it errs as if each column had been rounded once more.
"""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from cobnut._compiler.ir.algebra import add, finite_part, mask_of, mul, neg, select
from cobnut._compiler.ir.evaluate import evaluate
from cobnut._compiler.ir.expr import Axis, Expr, Kind, constant, literal, scoped_dict, walk
from cobnut._compiler.ir.passes import after_pass
from cobnut._compiler.ir.positions import axes_of, variable
from cobnut._compiler.ir.substitute import load, rebuild, replace, substitute
from cobnut._compiler.rewrites.grouped_qr import GroupedQR

MOST_COLUMNS = 40
FEWEST_ROWS = 16

_MOST_UNROLLED = 8  # Columns. With more, and no groups, lanes share the rows of R.
_MOST_STEPS = 1000  # In taking one expression apart.

Residual = dict[Expr, Expr]
"""Each column's coefficient."""


class _NotApplicable(Exception):
    """The sum is not one of least squares, or condensing it would not pay, so it keeps its loop over the rows."""


def condensed(value: Expr, rows: Axis, scatter: tuple[Expr, Axis] | None = None) -> list[Expr] | None:
    """Terms whose sums, each over its own axes, add up to the sum of `value` over `rows`; or None.

    With `scatter`, a key and an axis of groups, the terms themselves add up to each group's sum.
    """
    if rows.extent < FEWEST_ROWS or not value.varies:
        return None
    standard = {rows: variable(Axis(rows.extent))}
    value, rows = substitute(value, standard), Axis(rows.extent)
    try:
        value, was_guarded = _unguarded(value)
        key = _only_key(value, scatter and substitute(scatter[0], standard))
        mask, known = mask_of(value), scoped_dict("groupings")
        if (rows, key, mask) not in known:
            known[rows, key, mask] = _Grouping(rows, key, mask)
        terms = known[rows, key, mask].condense(value.args[1] if mask else value, was_guarded)
    except _NotApplicable:
        return None
    after_pass("least_squares", [value], terms)
    return [substitute(term, {_groups_of(key): variable(scatter[1])}) for term in terms] if scatter else terms


def skip_arithmetic() -> None:
    """Leaves out the factorisations, for a lowering whose cost is to be estimated but which will never run."""
    scoped_dict("options")["skips arithmetic"] = True


def condensed_lengths() -> dict[int, int]:
    """For each number of rows whose squares have been condensed in this scope, how many rows stand for them."""
    return scoped_dict("condensed lengths")


def _groups_of(key: Expr | None) -> Axis:
    return Axis(key.attr if key else 1, -3)


def _unguarded(value: Expr) -> tuple[Expr, bool]:
    """`value` without the guards of its rows, and whether it had any.

    The rows of a condensed sum differ only in their data, so a guard would act on a whole group. It moves to the sum.
    """
    done: dict[Expr, Expr] = {}
    for count, node in enumerate(walk([value], lambda node: node.varies and bool(node.axes))):
        if count > _MOST_STEPS:
            raise _NotApplicable
        if node.op == "guard" and node.varies and node.axes:
            done[node] = done.get(node.args[1], node.args[1])
        elif node.axes and any(arg in done for arg in node.args):
            done[node] = rebuild(node, [done.get(arg, arg) for arg in node.args])
    return done.get(value, value), bool(done)


def _only_key(value: Expr, given: Expr | None) -> Expr | None:
    """The one index from the data through which `value` reads parameters, if there is any."""
    keys = {given} if given else set()
    for count, node in enumerate(walk([value], lambda node: node.varies and bool(node.axes))):
        if count > _MOST_STEPS:
            raise _NotApplicable
        if node.op == "load" and node.varies:
            inner = walk(node.args[1:], lambda index: index.op == "affine")
            keys |= {index for index in inner if index.axes and index.op != "affine"}
    if len(keys) > 1 or any(key.op != "to_index" or key.varies or key.attr < 2 for key in keys):
        raise _NotApplicable
    return next(iter(keys), None)


def _product(factors: Iterable[Expr]) -> Expr:
    return functools.reduce(mul, factors, literal(1))


def _total(terms: Iterable[Expr]) -> Expr:
    return functools.reduce(add, terms, literal(0))


class _Term(NamedTuple):
    """The product of a coefficient, some columns, and a residual to the power of 0, 1 or 2."""

    coefficient: Expr
    columns: Counter[Expr]
    residual: Expr | None
    power: int


class _Grouping:
    """The rows that `mask` leaves, divided by `key`. Its expressions have the group's axis in place of the key."""

    def __init__(self, rows: Axis, key: Expr | None, mask: Expr | None) -> None:
        self.rows, self.groups, self._key, self._mask = rows, _groups_of(key), key, mask
        self._replaced = {key: variable(self.groups)} if key else {}
        self._squares: dict[Expr, list[_Square]] = {}  # By residual.
        self._totals: dict[Expr, Expr] = {}  # By column.
        self._has_values = not scoped_dict("options").get("skips arithmetic")

    def condense(self, value: Expr, was_guarded: bool) -> list[Expr]:
        if 2 * self.groups.extent > self.rows.extent:
            raise _NotApplicable
        terms = list(self._terms(self._by_group(value)))
        if not (self._key or any(term.power for term in terms)):
            raise _NotApplicable
        by_axes: dict[frozenset[Axis], Expr] = {}
        for term in terms:
            piece = mul(self._sum(term), term.coefficient)
            piece = finite_part(piece) if was_guarded else piece
            by_axes[piece.axes] = add(by_axes.get(piece.axes, 0), piece)
        # A group without rows adds nothing, whatever its coefficients are.
        occupied = self._total_of(literal(1)) if self._key or self._mask else 1
        return [select(occupied, piece, 0) for piece in by_axes.values()]

    def _by_group(self, value: Expr) -> Expr:
        """`value` with the group's axis for the key. A buffer that was stored only to be gathered is inlined."""
        value = replace(value, self._replaced, frozenset([self.rows]))
        inlined = {
            node: substitute(node.args[0].args[0], dict(zip(axes_of(node.args[0].shape), node.args[1:], strict=True)))
            for node in walk([value], lambda node: node.varies and bool(node.axes))
            if node.op == "load" and node.args[0].op == "stored" and node.axes == {self.groups}
        }
        return replace(value, inlined, frozenset([self.groups]))

    def _sum(self, term: _Term) -> Expr:
        if term.residual is None:
            return self._total_of(_product(term.columns.elements()))
        square = self._square_for(term.residual, term.columns, exactly=term.power == 2)
        if square is None:
            square = _Square(self, self._residual(term.residual), term.columns)
            self._squares.setdefault(term.residual, []).append(square)
        return square.itself() if term.power == 2 else square.against(term.columns - square.weights)

    def _square_for(self, residual: Expr, columns: Counter[Expr], exactly: bool) -> "_Square | None":
        known = self._squares.get(residual, [])
        return next((each for each in known if (each.weights == columns if exactly else each.weights <= columns)), None)

    def _terms(self, value: Expr) -> Iterator[_Term]:
        stack = [[value]]
        for _ in range(_MOST_STEPS):
            if not stack:
                return
            factors = list(self._factors(stack.pop()))
            columns = Counter(each for each in factors if self.rows in each.axes and not each.varies)
            coefficients = [each for each in factors if self.rows not in each.axes]
            varying = [each for each in factors if self.rows in each.axes and each.varies]
            known = [each for each in varying if self._square_for(each, columns, exactly=False)]
            if len(varying) == 2 and varying[0] is varying[1]:
                yield _Term(_product(coefficients), columns, varying[0], 2)
            elif len(varying) <= 1 and known == varying:
                yield _Term(_product(coefficients), columns, next(iter(known), None), len(known))
            else:
                # A factor that is a sum is multiplied out, if the only other is a residual that has been factorised.
                others = [each for each in varying if each not in known[:1]]
                if len(others) != 1 or len(varying) > 2 or (parted := others[0]).op not in ("add", "sub"):
                    break
                rest = [*coefficients, *columns.elements(), *known[:1]]
                stack += [[*rest, literal(1 if parted.op == "add" else -1), parted.args[1]], [*rest, parted.args[0]]]
        raise _NotApplicable

    def _factors(self, stack: list[Expr]) -> Iterator[Expr]:
        for _ in range(_MOST_STEPS):
            if not stack:
                return
            node = self._unmasked(stack.pop())
            if node.op == "mul" and self.rows in node.axes:
                stack += node.args
            else:
                yield node
        raise _NotApplicable

    def _unmasked(self, node: Expr) -> Expr:
        """`node` without its selections by the mask, which are idle since only the rows inside the mask are summed."""
        while self._mask and node.op == "select":
            if node.args[0] is not replace(self._mask, self._replaced, frozenset([self.rows])):
                break
            node = node.args[1]
        return node

    def _residual(self, root: Expr) -> Residual:
        def is_composite(node: Expr) -> bool:
            return node.varies and self.rows in node.axes

        found: dict[Expr, Residual] = {}
        for node in walk([root], is_composite):
            if self._unmasked(node) is not node and node.args[1] in found:
                found[node] = found[node.args[1]]
            elif not is_composite(node) and node.kind is Kind.REAL:
                found[node] = {node: literal(1)} if self.rows in node.axes else {literal(1): node}
            elif node.op in ("add", "sub", "mul") and all(arg in found for arg in node.args):
                found[node] = _combined(node.op, found[node.args[0]], found[node.args[1]])
        if root not in found:
            raise _NotApplicable
        return found[root]

    def values(self, column: Expr) -> Tensor:
        """Zero outside the mask."""
        if not self._has_values:
            return torch.zeros(1, dtype=torch.float64)
        column = substitute(column, {self.groups: self._key}) if self._key else column
        values = evaluate(select(self._mask, column, 0) if self._mask else column, [self.rows])
        if not values.sum().isfinite():  # Whether such a row counts may depend on the parameters.
            raise _NotApplicable
        return values

    def new_qr(self) -> GroupedQR:
        return GroupedQR(self._group_of_row, self.groups.extent)

    @functools.cached_property
    def _group_of_row(self) -> Tensor | None:
        if self._key is None:
            return None
        return evaluate(self._key, [self.rows]) if self._has_values else torch.zeros(1, dtype=torch.int64)

    def _total_of(self, column: Expr) -> Expr:
        if column not in self._totals:
            self._totals[column] = self.table([self.new_qr().totals(self.values(column))])
        return self._totals[column]

    def table(self, entries: list[Tensor], axis: Axis | None = None) -> Expr:
        """One entry; or, where there are no groups, one for each point of `axis`."""
        return load(constant(torch.cat(entries)), [variable(axis or self.groups)])


def _combined(op: str, first: Residual, second: Residual) -> Residual:
    if op != "mul":
        pairs = [*first.items(), *((column, neg(each) if op == "sub" else each) for column, each in second.items())]
    elif min(len(first), len(second)) == 1:
        pairs = [(mul(a, b), mul(first[a], second[b])) for a in first for b in second]
    else:  # Multiplying out two differences would square their cancellation.
        raise _NotApplicable
    found: Residual = {}
    for column, coefficient in pairs:
        found[column] = add(found.get(column, 0), coefficient)
    if len(found) > MOST_COLUMNS:
        raise _NotApplicable
    return found


class _Square:
    """The weighted sum of a residual's squares, as |R coefficients|². A row's weight is the product of `weights`."""

    def __init__(self, grouping: _Grouping, residual: Residual, weights: Counter[Expr]) -> None:
        # What holds no parameter is one column. It comes last, so that the last row of R is a constant.
        fixed = _total(mul(column, each) for column, each in residual.items() if not each.varies)
        columns = {column: each for column, each in residual.items() if each.varies} | {fixed: literal(1)}
        count = len(columns)
        if max(2, grouping.groups.extent) * count > grouping.rows.extent:
            raise _NotApplicable
        squared = grouping.values(_product(weights.elements()))
        if weights and bool((squared < 0).any()):
            raise _NotApplicable
        self.weights, self._grouping = weights, grouping
        self._root_weights, self._qr = squared.sqrt(), grouping.new_qr()
        self._axis = Axis(count) if count > _MOST_UNROLLED and grouping.groups.extent == 1 else None
        self._count = count
        condensed_lengths()[grouping.rows.extent] = grouping.groups.extent * count
        self._coordinates = {column: self._as_rows(self._qr.extend(self._weighted(column))) for column in columns}
        self._rows = [
            _total(
                mul(self._coordinates[column][row], each)
                for column, each in columns.items()
                if row < len(self._coordinates[column])
            )
            for row in range(1 if self._axis else count)
        ]

    def itself(self) -> Expr:
        return _total(mul(row, row) for row in self._rows)

    def against(self, columns: Counter[Expr]) -> Expr:
        """The weighted sum of the residual times the product of `columns`, as a gradient needs."""
        column = _product(columns.elements())
        if column not in self._coordinates:
            self._coordinates[column] = self._as_rows(self._qr.coordinates(self._weighted(column)))
        return _total(map(mul, self._rows, self._coordinates[column]))

    def _weighted(self, column: Expr) -> Tensor:
        return self._root_weights * self._grouping.values(column)

    def _as_rows(self, entries: list[Tensor]) -> list[Expr]:
        """Rows past the last entry are zero."""
        if self._axis is None:
            return [self._grouping.table([entry]) for entry in entries]
        zeros = [torch.zeros(1, dtype=torch.float64)] * (self._count - len(entries))
        return [self._grouping.table(entries + zeros, self._axis)]

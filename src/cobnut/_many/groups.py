"""Sorts data sets into groups that share a trace."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cobnut._compiler.ir.graph import Constant, map_leaves, needed_calls, views_of
from cobnut._compiler.program import Program
from cobnut._density.traced import TracedModel
from cobnut._inference.run.options import Options, starts_of
from cobnut._many.batched_values import BatchedValues
from cobnut._many.data_sets import DataSets
from cobnut._many.padding import PaddingRule, length_class, noting_extents, with_padding
from cobnut._many.row_count import Lengths, Unpaddable
from cobnut._model.data_usage import DataUsage
from cobnut._model.running import torch_settings

_MOST_ROWS = 2**21  # In one trace.
_FAULTS_OF_THE_DATA = (
    ValueError,
    RuntimeError,
    IndexError,
    KeyError,
    TypeError,
    AttributeError,
    ArithmeticError,
    AssertionError,
)

Compile = Callable[[TracedModel], Program | None]
PADDING = PaddingRule()


@dataclasses.dataclass
class Group:
    """Each tensor of `tables` and `usage` starts with an axis for the members."""

    traced: TracedModel  # Of the first member, the leader.
    members: np.ndarray
    capacity: int | None  # The extent to which the rows are padded, if they are.
    program: Program | None
    tables: list[Tensor]
    usage: DataUsage
    starts: Tensor | None  # The same for all.

    def only(self, which: np.ndarray) -> "Group":
        def chosen(stack: Tensor) -> Tensor:
            return stack[torch.from_numpy(which)]

        tables, usage = list(map(chosen, self.tables)), _mapped(chosen, self.usage)
        return dataclasses.replace(self, members=self.members[which], tables=tables, usage=usage)


class Grouping(NamedTuple):
    groups: list[Group]
    failures: dict[int, Exception]


def into_groups(
    sets: DataSets, compile: Compile | None, options: Options, rule: PaddingRule | None = PADDING
) -> Grouping:
    """Without `compile`, each data set is a group. Without `rule`, none is padded."""
    while True:
        try:
            return _Grouper(sets, compile, options).run(rule if compile and sets.columns else None)
        except _SharedLevels as error:
            sets.table.keep_codes(error.args[0])


class _SharedLevels(Exception):
    """A factor that each data set would code for itself indexes something that has the levels of all."""


class _Grouper:
    """Traces a leader with the others batched beneath it. Those that drop out wait for another leader."""

    def __init__(self, sets: DataSets, compile: Compile | None, options: Options) -> None:
        self._sets, self._compile, self._options = sets, compile, options
        self._groups: list[Group] = []
        self._failures: dict[int, Exception] = {}
        self._is_left = np.ones(len(sets.labels), bool)
        self._may_pad = np.ones(len(sets.labels), bool)
        self._can_share, self._is_proven = compile is not None, False
        self._most = len(sets.labels)  # Data sets in the next trace.

    def run(self, rule: PaddingRule | None) -> Grouping:
        """First those that can share a capacity, and then the rest by their own lengths."""
        counts = self._sets.counts
        distinct = np.unique(counts)
        classes = np.array([length_class(rows) for rows in distinct.tolist()])
        for longest in np.unique(classes).tolist() if rule else ():
            self._take(np.flatnonzero(np.isin(counts, distinct[classes == longest])), longest, rule)
        for rows in distinct.tolist():
            self._take(np.flatnonzero(counts == rows), rows, None)
        return Grouping(self._groups, self._failures)

    def _take(self, numbers: np.ndarray, longest: int, rule: PaddingRule | None) -> None:
        # The shortest leads, since it has the most padding with which to test the rewriting.
        numbers = numbers[self._sets.counts[numbers].argsort(kind="stable")]
        rows = (rule and rule.capacity(longest, ())) or longest
        while len(numbers := numbers[self._is_left[numbers] & (self._may_pad[numbers] | (rule is None))]):
            some = numbers[: max(1, min(self._most, _MOST_ROWS // rows)) if self._can_share else 1]
            try:
                group = self._padded(some, rule) if rule else self._unpadded(some)
            except _FAULTS_OF_THE_DATA as error:
                self._failures[int(some[0])], self._is_left[some[0]] = error.with_traceback(None), False
                continue
            if group and self._passes_trial(group, rule):
                self._groups.append(group)
                self._is_left[group.members] = False
                # Where each goes its own way, following them all would take quadratic time.
                self._most = 4 * len(group.members) if 4 * len(group.members) < len(some) else 4 * self._most

    def _unpadded(self, numbers: np.ndarray) -> Group:
        try:
            return self._group(numbers, None)
        except _FAULTS_OF_THE_DATA:
            alone = self._group(numbers[:1], None)  # Raises if the fault is that data set's, and not the batch's.
        self._can_share = False
        return alone

    def _padded(self, numbers: np.ndarray, rule: PaddingRule) -> Group | None:
        """None if the leader cannot be padded. Those that cannot are noted in `_may_pad`."""
        sets, extents = self._sets, set[int]()
        plain = TracedModel(sets.bound(numbers[0], function=noting_extents(sets.function, extents)), None, sets.dtype)
        starts_of(plain, self._options.settings.chains, self._options.init)
        if capacity := rule.capacity(int(sets.counts[numbers[0]]), extents):
            lengths = rule.lengths(sets.counts[numbers], capacity)
            # A fault of the data would have shown without padding.
            with contextlib.suppress(Unpaddable, *_FAULTS_OF_THE_DATA), warnings.catch_warnings(action="ignore"):
                group = self._group(numbers, lengths)
                self._may_pad[numbers[~lengths.alike]] = False
                if not lengths.alike[0]:
                    return None
                if group.program and _is_same_density(plain, group.traced):
                    return group
        self._may_pad[:] = False
        return None

    def _group(self, numbers: np.ndarray, lengths: Lengths | None) -> Group:
        """Of those that go the way of the first. Given `lengths`, they are padded."""
        sets, batched, function = self._sets, BatchedValues(len(numbers)), self._sets.function
        capacity = lengths.capacity if lengths else None
        if lengths:
            real = torch.arange(lengths.capacity) < torch.from_numpy(sets.counts[numbers, None])
            batched.attach(own := real[0].clone(), real)
            function = with_padding(function, own, lengths)
        bound, rows = sets.bound(numbers[0], capacity, function), sets.rows(numbers, capacity)
        for name in sets.columns:
            batched.attach(torch.as_tensor(bound.entries[name].value), sets.stack(name, rows))
        with torch_settings(sets.dtype), batched.following() if len(numbers) > 1 else contextlib.nullcontext():
            traced = TracedModel(bound, None, sets.dtype, may_centre=self._options.reparameterize)
            traced.require_parameters()
            traced.log_density = dataclasses.replace(traced.log_density, capacity=capacity)
            program = self._compile(traced) if self._compile else None
        alike = batched.alike.numpy() & self._have_same_levels(numbers, traced)
        starts = starts_of(traced, self._options.settings.chains, self._options.init)
        alike[1:] &= program is not None and (starts is None or not _bounds_use_data(traced))
        alike &= lengths.alike if lengths else True
        self._can_share &= program is not None
        tables, usage = list(map(batched.of, program.tables if program else ())), _mapped(batched.of, traced.usage)
        return Group(traced, numbers, capacity, program, tables, usage, starts).only(alike)

    def _have_same_levels(self, numbers: np.ndarray, traced: TracedModel) -> np.ndarray:
        """Which have as many levels as the first. Batching cannot tell, since labels are in no tensor."""
        alike = np.ones(len(numbers), bool)
        for name, extent in traced.indexed:
            if (counts := self._sets.level_counts(name)) is not None and counts[numbers[0]] != extent:
                raise _SharedLevels(self._sets.columns[name])
        for dim in (*traced.coords, *traced.compared, *(name for name, _ in traced.indexed)):
            if (counts := self._sets.level_counts(dim)) is not None:
                alike &= (numbers == numbers[0]) if dim in traced.compared else counts[numbers] == counts[numbers[0]]
        return alike

    def _passes_trial(self, group: Group, rule: PaddingRule | None) -> bool:
        """Once, a follower is traced by itself, in case the model reads its data in some way that batching misses."""
        if self._is_proven or len(group.members) == 1:
            return True
        self._is_proven, alone, last = True, None, group.members[-1:]
        lengths = rule.lengths(self._sets.counts[last], group.capacity) if rule and group.capacity else None
        with contextlib.suppress(Unpaddable, *_FAULTS_OF_THE_DATA), warnings.catch_warnings(action="ignore"):
            alone = self._group(last, lengths)
        self._can_share = bool(
            alone
            and alone.program
            and group.program
            and alone.program.template == group.program.template
            and all(_are_close(ours[-1], its[0]) for ours, its in zip(group.tables, alone.tables, strict=True))
        )
        return self._can_share


def _bounds_use_data(traced: TracedModel) -> bool:
    """If so, the same `init` is another unconstrained point in each data set."""
    signature, graph = traced.inverse()
    views = (view for call in needed_calls(graph, signature.views) for view in views_of(call))
    return any(isinstance(view.base, Constant) and view.base.from_data for view in views)


def _mapped(change: Callable[[Tensor], Tensor], usage: DataUsage) -> DataUsage:
    return usage._replace(
        observed={name: each._replace(value=change(each.value)) for name, each in usage.observed.items()},
        constants=map_leaves(Tensor, change, usage.constants),
    )


def _are_close(ours: Tensor, theirs: Tensor, dtype: torch.dtype = torch.float32) -> bool:
    tolerance = torch.finfo(dtype).eps ** 0.5 / 4
    return ours.shape == theirs.shape and ours.allclose(theirs, tolerance, tolerance, equal_nan=True)


def _is_same_density(plain: TracedModel, padded: TracedModel) -> bool:
    def sums(traced: TracedModel) -> Iterator[float]:
        return (term.value.double().sum().item() for term in traced.terms)

    ours, theirs = (torch.tensor(list(sums(each)), dtype=torch.float64) for each in (plain, padded))
    if plain.free_shapes != padded.free_shapes or not _are_close(ours, theirs, plain.dtype):
        return False
    pairs = zip(plain.recorded.values(), padded.recorded.values(), strict=True)
    return all(_are_close(a.double(), b[tuple(map(slice, a.shape))].double(), plain.dtype) for a, b in pairs)

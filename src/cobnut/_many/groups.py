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
from cobnut._many.batched_values import Shadows
from cobnut._many.data_sets import DataSets
from cobnut._many.padding import Unpaddable, padded_length, with_padding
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


@dataclasses.dataclass
class Group:
    """Each tensor of `tables` and `usage` starts with an axis for the members."""

    traced: TracedModel  # Of the first.
    members: np.ndarray
    padding: int | None  # The length of the rows, if they are padded.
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


def into_groups(sets: DataSets, compile: Compile | None, options: Options) -> Grouping:
    """Without `compile`, each data set is a group."""
    while True:
        try:
            return _into_groups(sets, compile, options)
        except _SharedLevels as error:
            sets.table.keep_codes(error.args[0])


class _SharedLevels(Exception):
    """A factor that each data set would code for itself indexes something that has the levels of all."""


def _into_groups(sets: DataSets, compile: Compile | None, options: Options) -> Grouping:
    """First those that can share a padded length, and then the rest by their own."""
    grouper, distinct = _Grouper(sets, compile, options), np.unique(sets.counts)
    for pads in (True, False) if compile else (False,):
        lengths = np.vectorize(padded_length, [int])(distinct) if pads else distinct
        for length in np.unique(lengths).tolist():
            grouper.take(np.flatnonzero(np.isin(sets.counts, distinct[lengths == length])), length, pads)
    return Grouping(grouper.groups, grouper.failures)


class _Grouper:
    def __init__(self, sets: DataSets, compile: Compile | None, options: Options) -> None:
        self._sets, self._compile, self._options = sets, compile, options
        self.groups: list[Group] = []
        self.failures: dict[int, Exception] = {}
        self._is_left = np.ones(len(sets.labels), bool)
        self._can_pad, self._can_share, self._is_proven = bool(sets.columns), compile is not None, False
        self._most = len(sets.labels)

    def take(self, numbers: np.ndarray, length: int, pads: bool) -> None:
        # The shortest leads, since it has the most padding with which to test the rewriting.
        numbers = numbers[self._sets.counts[numbers].argsort(kind="stable")]
        while len(numbers := numbers[self._is_left[numbers]]) and (self._can_pad or not pads):
            some = numbers[: max(1, min(self._most, _MOST_ROWS // length)) if self._can_share else 1]
            try:
                group = self._padded(some, length) if pads else self._unpadded(some)
            except _FAULTS_OF_THE_DATA as error:
                self.failures[int(some[0])], self._is_left[some[0]] = error.with_traceback(None), False
                continue
            if group and self._passes_trial(group):
                self.groups.append(group)
                self._is_left[group.members] = False
                # Where each goes its own way, following them all would take quadratic time.
                self._most = 4 * len(group.members) if 4 * len(group.members) < len(some) else 4 * self._most

    def _unpadded(self, numbers: np.ndarray) -> Group:
        try:
            return self._group(numbers, None)
        except _FAULTS_OF_THE_DATA:
            alone = self._group(numbers[:1], None)  # Raises if the fault is that data set's, and not the shadows'.
        self._can_share = False
        return alone

    def _padded(self, numbers: np.ndarray, length: int) -> Group | None:
        plain = TracedModel(self._sets.bound(numbers[0]), None, self._sets.dtype)
        starts_of(plain, self._options.settings.chains, self._options.init)
        shapes = [*plain.shapes.values(), *(view.shape for call in plain.graph.calls for view in views_of(call))]
        shapes += [getattr(entry.value, "shape", ()) for entry in plain.bound.entries.values()]
        # A fault of the data would have shown without padding.
        with (
            contextlib.suppress(Unpaddable, *_FAULTS_OF_THE_DATA),
            warnings.catch_warnings(action="ignore"),
        ):
            if not any(length in shape for shape in shapes):
                group = self._group(numbers, length)
                if group.program and _is_same_density(plain, group.traced):
                    return group
        self._can_pad = False
        return None

    def _group(self, numbers: np.ndarray, padding: int | None) -> Group:
        sets, shadows = self._sets, Shadows(len(numbers))
        real = torch.arange(padding or 0) < torch.from_numpy(sets.counts[numbers, None])
        own = real[0].clone()
        bound = sets.bound(numbers[0], padding, with_padding(sets.function, own) if padding else None)
        shadows.attach(own, real)
        rows = sets.rows(numbers, padding)
        for name in sets.columns:
            shadows.attach(torch.as_tensor(bound.entries[name].value), sets.stack(name, rows))
        with torch_settings(sets.dtype), shadows.following() if len(numbers) > 1 else contextlib.nullcontext():
            traced = TracedModel(bound, None, sets.dtype)
            traced.require_parameters()
            program = self._compile(traced) if self._compile else None
        alike = shadows.alike.numpy() & self._have_same_levels(numbers, traced)
        starts = starts_of(traced, self._options.settings.chains, self._options.init)
        alike[1:] &= program is not None and (starts is None or not _bounds_use_data(traced))
        self._can_share &= program is not None
        tables = list(map(shadows.of, program.tables if program else ()))
        return Group(traced, numbers, padding, program, tables, _mapped(shadows.of, traced.usage), starts).only(alike)

    def _have_same_levels(self, numbers: np.ndarray, traced: TracedModel) -> np.ndarray:
        """Labels reach a model through no tensor."""
        alike = np.ones(len(numbers), bool)
        for name, extent in traced.indexed:
            if (counts := self._sets.level_counts(name)) is not None and counts[numbers[0]] != extent:
                raise _SharedLevels(self._sets.columns[name])
        for dim in (*traced.coords, *traced.compared, *(name for name, _ in traced.indexed)):
            if (counts := self._sets.level_counts(dim)) is not None:
                alike &= (numbers == numbers[0]) if dim in traced.compared else counts[numbers] == counts[numbers[0]]
        return alike

    def _passes_trial(self, group: Group) -> bool:
        """Once, a follower is traced by itself, in case the model reads its data in some way that shadows miss."""
        if self._is_proven or len(group.members) == 1:
            return True
        self._is_proven, alone = True, None
        with contextlib.suppress(Unpaddable, *_FAULTS_OF_THE_DATA), warnings.catch_warnings(action="ignore"):
            alone = self._group(group.members[-1:], group.padding)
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

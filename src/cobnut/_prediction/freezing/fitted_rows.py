"""Finds which of a fit's data are columns of its rows, and binds the model to any selection of those rows."""

import contextlib
import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from cobnut._compiler.ir.graph import same_bits
from cobnut._data.data import Entry, listed_labels
from cobnut._model.dimensions import Shape
from cobnut._model.model import Model, run_of
from cobnut._model.running import BoundModel, ModelFunction
from cobnut._prediction.replay.dry_run import CANNOT_RUN, DryRun
from cobnut._prediction.replay.replay import Replay
from cobnut._results.fit import Fit, inputs_of, observed_data

RowChoice = Callable[[int], Tensor]
"""Given the number of rows, returns the indices of those to take."""


def twice(rows: int) -> Tensor:
    return torch.arange(rows).repeat_interleave(2)  # Times stay in order.


def level_growth(new: BoundModel, fit: Fit) -> set[tuple[int, int]]:
    """The old and new numbers of levels, for each dimension that has new ones."""
    if not (inputs := inputs_of(fit)):
        return set()
    before = {dim: labels for dim, labels in inputs.levels.items() if dim not in inputs.outcomes}
    before |= {dim: labels for dim, labels in fit.coords.items() if dim in inputs.parameter_dims}
    sizes = ((len(labels), len(listed_labels(new.data, dim) or ())) for dim, labels in before.items())
    return {(old, now) for old, now in sizes if now > old}


class FittedRows:
    """The rows are those of the outcomes, and of any other table that the new data replace.

    Attributes:
        fitted, new: the model on the fitted data, and on the new data.
        axes: the row axis of each entry that has one.
        lengths, observed: the numbers of fitted rows in all the tables, and in those of the outcomes.
        columns: the widths of matrix outcomes whose columns have new values of a predictor, such as other times.
        counts: the entries that give a number of rows, such as `N`.
    """

    def __init__(self, fit: Fit, fitted_data: BoundModel, new: BoundModel, panel: Shape = ()) -> None:
        """The rows of an entry whose shape begins with `panel` lie along its second axis."""
        self._fitted_data, self.new, self._panel = fitted_data, new, panel
        # The model must take the path that it takes on the new data, which may lack their outcomes.
        absent = {name: entry for name, entry in new.entries.items() if entry.value is None}
        self.fitted = with_entries(fitted_data, absent)
        self.fitted.function = _knowing_outcomes(fitted_data.function, fit)
        inputs = inputs_of(fit)
        self.outcomes = set(inputs.outcomes if inputs else ())
        self.level_growth = level_growth(new, fit)
        self.columns = self._replaced_columns()
        self._lay_out({})
        for layout in list(self._transposed_layouts()):
            self._lay_out(layout)
            if self._takes_more_rows():
                break
            self._lay_out({})

    def _lay_out(self, known_axes: dict[str, int]) -> None:
        self.axes = self._row_axes(known_axes)
        self.lengths = {self._tensor(self._fitted_data, name).shape[axis] for name, axis in self.axes.items()}
        self.counts = self._counts()

    @functools.cached_property
    def widths(self) -> set[int]:
        """The lengths of the outcomes' later axes."""
        return {extent for name in self.outcomes for extent in self._tensor(self._fitted_data, name).shape[1:]} - {1}

    def _replaced_columns(self) -> set[int]:
        """An array runs along an outcome's columns if the outcome's distribution grows when both do."""
        fitted, found = self._fitted_data, set()
        pairs = [
            (self._tensor(fitted, name), self._tensor(self.new, name)) for name in fitted.entries.keys() - self.outcomes
        ]
        changed = {len(old) for old, new in pairs if old.dim() and old.shape == new.shape and not same_bits(old, new)}
        heights = {extent for name in self.outcomes for extent in self._tensor(fitted, name).shape[:1]}
        for width in (self.widths - heights) & changed:
            entries = {}
            for name, entry in fitted.entries.items():
                if isinstance(value := entry.value, Tensor) and width in value.shape:
                    axis = value.shape.index(width)
                    entries[name] = dataclasses.replace(entry, value=value.index_select(axis, twice(width)))
                elif type(value) is int and value == width:
                    entries[name] = dataclasses.replace(entry, value=2 * width)
            wider = DryRun(with_entries(fitted, entries))
            if wider.succeeded and any(2 * width in each.shape for each in wider.statements.values()):
                found.add(width)
        return found

    def _takes_more_rows(self) -> bool:
        return DryRun(self._with_rows(self._fitted_data, twice, self.counts)).succeeded

    def _transposed_layouts(self) -> Iterator[dict[str, int]]:
        """Row axes to try for matrices such as (features, N), whose new values have the fitted shape.

        Their rows are as many as an outcome's. A matrix that begins with an outcome's two axes is a panel instead.
        """
        old = {name: self._tensor(self._fitted_data, name) for name in self._fitted_data.entries}
        new = {name: self._tensor(self.new, name) for name in old}
        predictors = {name: each.shape for name, each in old.items() if name not in self.outcomes and each.dim()}
        for shape in sorted({old[name].shape for name in self.outcomes & old.keys()}):
            is_first_shared = any(each[:1] == shape[:1] for each in predictors.values())
            for rows in shape[:1] if is_first_shared else shape:
                alike = {name: each.shape for name, each in old.items() if rows in each.shape}
                axes = {name: len(each) - 1 - each[::-1].index(rows) for name, each in alike.items()}
                changed = [
                    predictors[name]
                    for name in predictors.keys() & axes.keys()
                    if axes[name] and predictors[name][:2] != shape[:2] and not same_bits(old[name], new[name])
                ]
                if rows < 2 or not changed or any(new[name].shape not in ((), each) for name, each in alike.items()):
                    continue
                if not (all(each[0] == shape[0] for each in changed) and self._takes_more_rows()):
                    yield axes

    def are_unchanged(self, name: str, rows: slice) -> bool:
        """Whether the new data have the fitted values in those rows of an entry."""
        old, new = (torch.atleast_1d(self._tensor(each, name))[rows] for each in (self._fitted_data, self.new))
        return old.shape == new.shape and same_bits(old, new)

    @staticmethod
    def _tensor(bound: BoundModel, name: str) -> Tensor:
        value = bound.entries[name].value if name in bound.entries else None
        return value if isinstance(value, Tensor) else torch.zeros(())

    def _row_axes(self, known_axes: dict[str, int]) -> dict[str, int]:
        old = {
            name: each for name in self._fitted_data.entries if (each := self._tensor(self._fitted_data, name)).dim()
        }
        old = {name: each for name, each in old.items() if each.numel()}
        new = {name: each for name in old if (each := self._tensor(self.new, name)).dim() == old[name].dim()}
        axes = {name: _changed_axis(old[name], new.get(name, old[name])) for name in old}
        # An outcome that is absent has its rows where a predictor of its shape has them.
        by_shape = {old[name].shape: axes[name] for name in new if axes[name]}
        axes |= {name: by_shape.get(old[name].shape, 0) for name in old.keys() - new.keys()}
        axes |= {name: axis for name, axis in known_axes.items() if name in old}
        axes |= {name: 1 for name in old if old[name].shape[:2] == self._panel}
        sizes = {name: old[name].shape[axis] for name, axis in axes.items()}
        now = {name: each.shape[axes[name]] for name, each in new.items()}
        self.observed = observed = {sizes[name] for name in self.outcomes & old.keys()} or {
            max(sizes.values(), default=0)
        }
        replaced = {
            sizes[name]
            for name in new
            if (sizes[name], now[name]) not in self.level_growth
            and (sizes[name] != now[name] or (sizes[name] > max(observed) and not same_bits(old[name], new[name])))
        }
        replaced |= self.columns
        # An array that is as long as the rows only by chance shows it when they change and it does not.
        resized = {sizes[name] for name in new if now[name] != sizes[name]}
        coincidences = {name for name in new if sizes[name] in resized and now[name] == sizes[name]}
        return {name: axes[name] for name in old if sizes[name] in observed | replaced and name not in coincidences}

    def _counts(self) -> list[str]:
        """The entries that are whole numbers and count the rows, such as `N`."""
        lengths = {
            (self._tensor(self._fitted_data, name).shape[axis], self._tensor(self.new, name).shape[axis])
            for name, axis in self.axes.items()
            if self._tensor(self.new, name).dim() > axis
        }
        sure: list[str] = []
        doubtful: list[str] = []
        factors: list[str] = []
        for name, entry in self._fitted_data.entries.items():
            old, new = entry.value, self.new.entries.get(name, entry).value
            if type(old) is int and old in self.lengths and ((old, new) in lengths or old not in dict(lengths)):
                (doubtful if old == new else sure).append(name)
            elif type(old) is int and type(new) is int and any(_is_a_factor(old, new, *each) for each in lengths):
                factors.append(name)
        # A number of groups may equal that of the rows. It counts them if the model fails unless it grows with them.
        # Likewise, another number may change in proportion to the rows by chance.
        for size in range(min(len(doubtful + factors), 2) + 1 if doubtful or factors else 0):
            for some in itertools.combinations(doubtful + factors, size):
                if DryRun(self._with_rows(self._fitted_data, twice, [*sure, *some])).succeeded:
                    return [*sure, *some]
        return sure + doubtful

    def unidentified_series(self) -> list[int]:
        """The number of series in each outcome whose rows lie along a later axis, unless they are the fitted series.

        They are if the new rows begin with the fitted ones, or if the model's parameters or labels belong to them.
        """
        matrices = [name for name, axis in self.axes.items() if axis]
        lengths = {len(self._tensor(self._fitted_data, name)) for name in matrices}
        outcomes = [self._tensor(self._fitted_data, name) for name in self.outcomes]
        lengths &= {extent for each in outcomes if each.dim() > 1 for extent in each.shape}
        if not lengths or self.start_with_fitted_rows(with_outcomes=False):
            return []
        return [length for length in lengths if self._takes_other_series(length)]

    def panel_of_fitted_series(self) -> Shape:
        """The shape of a matrix outcome that the new data keep, if the model ties it to the fitted series. Else ()."""
        pairs = [(self._tensor(self._fitted_data, name), self._tensor(self.new, name)) for name in self.axes]
        if any(new.dim() and new.shape != old.shape for old, new in pairs) or self.start_with_fitted_rows(False):
            return ()
        shapes = (tuple(self._tensor(self._fitted_data, name).shape[:2]) for name in sorted(self.outcomes))
        return next((each for each in shapes if each[1:] > (1,) and not self._takes_other_series(each[0])), ())

    def _takes_other_series(self, length: int) -> bool:
        """Whether the model runs on twice as many series with the same parameters, or their labels have changed."""
        entries = {}
        for name, entry in self._fitted_data.entries.items():
            if isinstance(value := entry.value, Tensor) and value.shape[:1] == (length,):
                if self._tensor(self.new, name).shape[:1] not in ((), (length,)):
                    continue  # It runs along the rows, which were as many as the series.
                if entry.is_codes and name in self.changed_context:
                    return True
                entries[name] = dataclasses.replace(entry, value=torch.cat([value, value]))
            elif type(value) is int and value == length and name not in self.counts:
                entries[name] = dataclasses.replace(entry, value=2 * length)
        try:
            return Replay(with_entries(self._fitted_data, entries)).shapes == Replay(self._fitted_data).shapes
        except CANNOT_RUN:
            return False

    @property
    def real_predictors(self) -> list[str]:
        """The real-valued predictors. Labels and whole numbers are left out, since they may be indices."""
        columns = {name: self.fitted.entries[name].value for name in self.axes.keys() - self.outcomes}
        return [name for name, each in columns.items() if isinstance(each, Tensor) and each.is_floating_point()]

    def varies(self, name: str) -> bool:
        column = self._tensor(self.fitted, name)
        return bool((column != column.narrow(self.axes[name], 0, 1)).any())

    def with_rows(self, choice: RowChoice) -> BoundModel:
        """The model on the chosen rows of every table."""
        return self._with_rows(self.fitted, choice, self.counts)

    def with_outcome_rows(self, choice: RowChoice) -> BoundModel:
        """As `with_rows`, but any other table stays whole, since the outcomes' rows may index it or summarise it."""
        return self.with_rows(lambda count: choice(count) if count in self.observed else torch.arange(count))

    def _with_rows(self, bound: BoundModel, choice: RowChoice, counts: Collection[str]) -> BoundModel:
        entries = {}
        for name, entry in bound.entries.items():
            if name in self.axes and isinstance(value := entry.value, Tensor):
                rows = choice(value.shape[self.axes[name]])
                entries[name] = dataclasses.replace(entry, value=value.index_select(self.axes[name], rows))
            elif name in counts and isinstance(entry.value, int):
                entries[name] = dataclasses.replace(entry, value=len(choice(entry.value)))
        return with_entries(bound, entries)

    @functools.cached_property
    def in_new_context(self) -> BoundModel:
        """The fitted rows, with the levels and the other entries of the new data."""
        bound = with_entries(self.new, {name: self.fitted.entries[name] for name in (*self.axes, *self.counts)})
        bound.function = self.fitted.function
        return bound

    def joined(self, first: BoundModel, second: BoundModel) -> BoundModel:
        """The rows of one, and then those of the other."""
        entries = {}
        for name in (name for name in (*self.axes, *self.counts) if name in first.entries and name in second.entries):
            a, b = first.entries[name].value, second.entries[name].value
            if isinstance(a, int) and isinstance(b, int):
                entries[name] = dataclasses.replace(first.entries[name], value=a + b)
            elif isinstance(a, Tensor) and isinstance(b, Tensor):
                with contextlib.suppress(RuntimeError):  # Their other axes differ, so the model will fail on them.
                    entries[name] = dataclasses.replace(first.entries[name], value=torch.cat([a, b], self.axes[name]))
        bound = with_entries(first, entries)
        bound.function = self.fitted.function
        return bound

    @functools.cached_property
    def changed_context(self) -> list[str]:
        """The entries without rows that differ from the fit's, other than by growing with the levels."""

        def is_same(old: Entry | None, new: Entry) -> bool:
            if not old or type(old.value) is not type(new.value):
                return False
            if not (isinstance(old.value, Tensor) and isinstance(new.value, Tensor)):
                return old.value == new.value or (old.value, new.value) in self.level_growth
            by_level = (*old.value.shape[:1], *new.value.shape[:1]) in self.level_growth
            return same_bits(old.value, new.value[: len(old.value)] if by_level else new.value)

        entries = self.in_new_context.entries
        return [name for name, entry in entries.items() if not is_same(self.fitted.entries.get(name), entry)]

    @functools.cached_property
    def level_counts(self) -> dict[str, int]:
        """For each column of codes, how many levels they need. A flag is no such column."""
        columns = {name: self._tensor(self.fitted, name) for name in self.axes.keys() - self.outcomes}
        return {
            name: int(each.max()) + 1
            for name, each in columns.items()
            if each.dtype == torch.int64 and (self.fitted.entries[name].is_codes or each.max() > 1)
        }

    def new_predictors_of_levels(self, indexed: Collection[int]) -> list[str]:
        """The changed or grown arrays that are as long as a table that the rows index, or as their codes need."""
        lengths = {*indexed, *(old for old, _ in self.level_growth), *self.level_counts.values()}
        names = (name for name in self.new.entries if name not in self.axes)
        pairs = {name: (self._tensor(self.fitted, name), self._tensor(self.new, name)) for name in names}
        return [
            name
            for name, (old, new) in pairs.items()
            if old.dim() and new.dim() and old.shape[1:] == new.shape[1:] and len(old) in lengths
            if not same_bits(old, new)
        ]

    def two_versions(self, name: str) -> tuple[Tensor, Tensor]:
        """The fitted and the new values of such an array. Where they agree, the second has one of its extremes."""
        new = self._tensor(self.new, name)
        fitted = self._tensor(self.fitted, name).to(new.dtype)
        old, both = torch.cat([fitted, new[len(fitted) :]])[: len(new)], torch.cat([fitted, new])
        return old, new.where(new != old, both.amin(0).where(old == both.amax(0), both.amax(0)))

    def in_context_with(self, name: str, value: Tensor) -> BoundModel:
        return with_entries(self.in_new_context, {name: dataclasses.replace(self.new.entries[name], value=value)})

    def with_new_repeated_values(self) -> Iterator[tuple[str, BoundModel]]:
        """For each predictor that had one value, or one in each group, and now has another: the fitted rows with it."""
        columns = {
            name: (old, new)
            for name in self.axes
            if name not in self.outcomes
            and (old := self._tensor(self.fitted, name)).dim() == (new := self._tensor(self.new, name)).dim() == 1
        }
        for name, (old, new) in columns.items():
            groupings = [(torch.zeros(len(old)).long(), torch.zeros(len(new)).long())]
            groupings += [pair for key, pair in columns.items() if key != name and not pair[0].is_floating_point()]
            changed = (_with_new_values(old, new, *groups) for groups in groupings)
            if (value := next((each for each in changed if each is not None), None)) is not None:
                yield (
                    name,
                    with_entries(self.fitted, {name: dataclasses.replace(self.fitted.entries[name], value=value)}),
                )

    def start_with_fitted_rows(self, with_outcomes: bool) -> bool:
        """Whether the new rows begin with the fitted ones. Unless `with_outcomes`, their outcomes may be missing."""
        for name, axis in self.axes.items():
            old, new = self._tensor(self._fitted_data, name), self._tensor(self.new, name)
            may_lack = name in self.outcomes and not with_outcomes
            if may_lack and not new.dim():
                continue
            if new.dim() != old.dim() or new.shape[axis] < old.shape[axis]:
                return False
            start = new.narrow(axis, 0, old.shape[axis])
            if start.shape != old.shape or not ((start == old) | (start.isnan() & (old.isnan() | may_lack))).all():
                return False
        # Blank rows alone may as well be meant to follow the fitted ones.
        given = [self._tensor(self.new, name) for name in self.axes]
        return any(each.dim() and not each.isnan().all() for each in given)


def _with_new_values(old: Tensor, new: Tensor, old_groups: Tensor, new_groups: Tensor) -> Tensor | None:
    """`old` with each group's new value. None unless each fitted group repeats one value, and some value is new."""
    if len(old_groups) != len(old) or len(new_groups) != len(new):
        return None
    if ((old_groups[1:] == old_groups[:-1]) & (old[1:] != old[:-1])).any():  # Spares most columns the sorting.
        return None
    groups, inverse = old_groups.unique(return_inverse=True)
    values = old.new_zeros(len(groups)).index_copy(0, inverse, old)
    if len(groups) == len(old) or not torch.equal(values[inverse], old):
        return None
    places = torch.searchsorted(groups.double(), new_groups.double()).clamp(max=len(groups) - 1)
    differs = (groups[places] == new_groups) & (values[places] != new) & ~new.isnan()
    return values.index_copy(0, places[differs], new[differs].to(old.dtype))[inverse] if differs.any() else None


def _is_a_factor(old: int, new: int, old_rows: int, new_rows: int) -> bool:
    """Whether a number counts blocks of rows, as `J` does in `x.view(J, T)`."""
    return 0 < old != new and old_rows % old == 0 and new * (old_rows // old) == new_rows


def _changed_axis(old: Tensor, new: Tensor) -> int:
    return next((axis for axis in range(old.dim()) if old.shape[axis] != new.shape[axis]), 0)


def with_entries(bound: BoundModel, entries: dict[str, Entry]) -> BoundModel:
    copied = copy.copy(bound)
    copied.entries = bound.entries | entries
    return copied


def _knowing_outcomes(function: ModelFunction, fit: Fit) -> ModelFunction:
    """Tells the model the shapes of the fit's outcomes. A Pyro model would take an absent one for a parameter."""

    @functools.wraps(function)
    def model(m: Model, /, **data: Any) -> None:
        run_of(m).known_outcomes = {name: tuple(each.shape) for name, each in observed_data(fit).items()}
        function(m, **data)

    return model

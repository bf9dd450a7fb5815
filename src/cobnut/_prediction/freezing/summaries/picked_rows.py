"""Decides what a row that is picked by position, such as `x[0]`, means for new rows.

It may be a baseline, as in `t - t[0]`, which keeps its fitted value. It may be a repeated value, as `dose[0]` is, or
the start of a recurrence, as in `y[0] + steps.cumsum(0)`. Those two are taken from the new rows.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from cobnut._compiler.tracing.trace import Tracer
from cobnut._model.origins import Origin, data_names
from cobnut._prediction.freezing.calls import Axes, Call, CallSite
from cobnut._prediction.freezing.fitted_calls import Ambiguity, FittedCall, FittedCalls, FittedValue, RepeatedValue
from cobnut._prediction.freezing.repeated_values import picks_alike
from cobnut._support.source_lines import Line, current_line
from cobnut._support.torch_internals import untraced

CUMULATIVE = Origin("call", "running total")
"""Marks every tensor that is computed from a cumulative sum or product over the rows."""
SCANNED = Origin("call", "scan")
"""Marks every tensor that is computed in a `cn.scan`."""

_CUMULATIVE_FUNCTIONS = {"cumsum", "cumprod", "logcumsumexp", "cumulative_trapezoid"}
_SUMS, _PRODUCTS = {"add", "radd", "iadd", "sub", "isub"}, {"mul", "rmul", "imul", "div", "truediv", "itruediv"}
_INVERSES = {"sub", "isub", "div", "truediv", "itruediv"}
_REPEATS = {"expand", "expand_as", "broadcast_to", "repeat", "full", "full_like"}
_MAY_START = (
    "The model combines a first row's value with a recurrence over the rows, and that value may be the fitted one or "
    "the new one. For the fitted one, put it in m.constant. For the new one, make it the start of the recurrence, as "
    "in x[0] + steps.cumsum(0) or as the carry of cn.scan, or give it as an entry of the data."
)
_IN_A_LOOP = (
    "A step of cn.scan or cn.odeint uses a value that is made from parameters and from a row taken by position, such "
    "as x[0], and the new rows have another there. For the fitted row, put it in m.constant. For the new one, give it "
    "as an entry of the data."
)
_ONLY_PICKED = (
    "The model uses {} only for the value in certain rows, and the new rows have another there. That may be meant, or "
    "they may continue the fitted ones. For the fitted value, put it in m.constant. For the new one, give it as a "
    "column of the data that repeats it in every row."
)


class _Pick(NamedTuple):
    call_key: tuple[CallSite, int]
    repeated_value: RepeatedValue  # Used only if the pick proves to be one.
    is_first: bool
    columns: list[str]


class UnsavedPick(NamedTuple):
    """A row that a loop's step takes from a function of parameters, whose fitted value cannot be saved there."""

    columns: list[str]
    rows: slice  # Those of the columns that it may come from.
    refusal: Ambiguity


@dataclass
class _Use:
    """An operand that comes from picks and is broadcast over the rows. It is frozen unless `finish` frees it."""

    call_key: tuple[CallSite, int]
    operand: int
    picks: list[_Pick]
    line: Line | None
    is_product: bool | None  # None if it is only repeated.
    starts: bool = False  # Whether it is the start of a recurrence.
    may_start: bool = False  # Whether it meets a recurrence at all.


def is_cumulative(call: Call, axes: Axes) -> bool:
    """Whether the call is a cumulative sum or product over the rows, or a lower triangular matrix that acts as one."""
    if call.name in ("matmul", "mv", "mm") and axes[0] == [0, 1] and call.operands[0].dim() == 2:
        with untraced():
            return bool(call.operands[0].tril(-1).any() and not call.operands[0].triu(1).any())
    if call.name not in _CUMULATIVE_FUNCTIONS or not axes[0]:
        return False
    dim = call.kwargs.get("dim", -1) if call.name == "cumulative_trapezoid" else call.argument(1, "dim", -1)
    return dim % call.operands[0].dim() in axes[0]


class Picks:
    def __init__(self, save: Callable[[Tensor], FittedValue]) -> None:
        self._save = save
        self._picks = WeakIdKeyDictionary()  # For a tensor without rows, the picks that it comes from.
        self._numbers: dict[float, list[_Pick]] = {}  # The same, for a number that has left torch.
        self._terms = WeakIdKeyDictionary()  # For a tensor with rows, the uses that are its terms or factors.
        self._totals = WeakIdKeyDictionary()  # The running totals themselves.
        self._varying: set[CallSite] = set()  # Those that pick from a column whose rows differ.
        self._from_several_rows: set[CallSite] = set()  # A single row agrees with itself, which shows nothing.
        self._uses: list[_Use] = []
        self._left_torch: list[_Pick] = []
        self._in_loops: dict[tuple[CallSite, int], tuple[_Pick, Line | None]] = {}
        self.unsaved: list[UnsavedPick] = []

    def _picks_behind(self, *operands: Any) -> list[_Pick]:
        found = [pick for each in operands if isinstance(each, Tensor) for pick in self._picks.get(each, ())]
        found += [pick for each in operands if isinstance(each, float) for pick in self._numbers.get(each, ())]
        return list({pick.call_key: pick for pick in found}.values())

    def _is_repeated_value(self, call_site: CallSite) -> bool:
        return call_site in self._from_several_rows and call_site not in self._varying

    def are_repeated_values(self, operand: Any) -> bool:
        picks = self._picks_behind(operand)
        return bool(picks) and all(self._is_repeated_value(pick.call_key[0]) for pick in picks)

    def add(self, tracer: Tracer, call: Call, result: Tensor, axes: Axes) -> None:
        if not picks_alike(call, axes):
            self._varying.add(call.site)
        repeated_value = RepeatedValue(self._save(result), axes, call.operands[0].shape[axes[0][0]])
        if repeated_value.extent > 1:
            self._from_several_rows.add(call.site)
        pick = _Pick(call.key, repeated_value, _is_first(call, axes), data_names(tracer, result))
        self._picks[result] = [pick]

    def add_unsaved(self, tracer: Tracer, call: Call, axes: Axes) -> None:
        rows = slice(2) if axes[0] == [0] and _is_first(call, axes) else slice(None)
        columns = data_names(tracer, call.operands[0])
        self.unsaved.append(UnsavedPick(columns, rows, Ambiguity(_IN_A_LOOP, current_line())))

    def pass_on(self, call: Call, results: list[Tensor]) -> None:
        """Records that the results come from the same picks as the operands do."""
        if picks := self._picks_behind(*call.operands):
            self._picks.update((each, picks) for each in results)

    def accumulates(self, call: Call) -> bool:
        """Whether it joins rows that were picked in different iterations of a Python loop."""
        if call.name not in _SUMS | _PRODUCTS:
            return False
        first, second = (dict(pick.call_key for pick in self._picks_behind(each)) for each in call.operands[:2])
        return any(first[call_site] != second[call_site] for call_site in first.keys() & second.keys())

    def follow_out_of_torch(self, call: Call, result: Any) -> None:
        self._left_torch += (picks := self._picks_behind(*call.operands))
        if picks and isinstance(result, float):
            self._numbers[result] = picks

    def follow_into_a_loop(self, of_parameters: list[Tensor]) -> None:
        """A step cannot freeze an operand that depends on parameters, so the picks behind it are in doubt."""
        for pick in self._picks_behind(*of_parameters):
            self._in_loops.setdefault(pick.call_key, (pick, current_line()))

    def follow(self, tracer: Tracer, call: Call, result: Tensor, axes: Axes, fixed: Collection[int]) -> None:
        """Records the uses of picks among the `fixed` operands, and whether each starts a recurrence."""
        operands = call.operands
        is_product = None if call.name in _REPEATS else call.name in _PRODUCTS
        uses = {
            number: _Use(call.key, number, picks, current_line(), is_product)
            for number in fixed
            if (picks := self._picks_behind(operands[number]))
        }
        self._uses += uses.values()
        if is_cumulative(call, axes):
            self._totals[result] = True
        if call.name in _REPEATS:
            self._terms[result] = list(uses.values())
        if call.name not in _SUMS | _PRODUCTS:
            return
        terms = []
        for number, (own, other) in enumerate([operands[:2], operands[1::-1]]):
            earlier = self._terms.get(own, []) if isinstance(own, Tensor) else []
            is_inverse = number == 1 and call.name in _INVERSES
            origins = tracer.origins(other) if axes[1 - number] else frozenset()
            for use in [uses[number]] if number in uses else earlier:
                if not all(pick.is_first for pick in use.picks):
                    continue
                if CUMULATIVE in origins:
                    cancels = CUMULATIVE in tracer.origins(own) or (other in self._totals and not is_product)
                    is_same_operation = use.is_product in (is_product, None)
                    use.starts |= is_same_operation and (not is_inverse or (number in uses and cancels))
                use.may_start |= CUMULATIVE in origins or SCANNED in origins
                terms += [] if is_inverse else [use]
        self._terms[result] = terms

    def finish(self, fitted_calls: FittedCalls) -> None:
        """Unfreezes the repeated values and the starts of recurrences, which are known only after the whole run."""
        for use in self._uses:
            if not (saved := _saved_at(fitted_calls, use.call_key)) or use.operand not in saved.operands:
                continue
            repeated_values = [pick for pick in use.picks if self._is_repeated_value(pick.call_key[0])]
            if use.starts or repeated_values:
                del saved.operands[use.operand]
            elif use.may_start:
                saved.ambiguity = Ambiguity(_MAY_START, use.line)
            if repeated_values and not use.starts:
                for pick in use.picks:
                    self._save_pick(fitted_calls, pick)
        for pick in (pick for pick in self._left_torch if self._is_repeated_value(pick.call_key[0])):
            self._save_pick(fitted_calls, pick)
        for (call_site, visit), (pick, line) in self._in_loops.items():
            self._save_pick(fitted_calls, pick)
            if not self._is_repeated_value(call_site):
                fitted_calls[call_site][visit].ambiguity = Ambiguity(_IN_A_LOOP, line)

    def _save_pick(self, fitted_calls: FittedCalls, pick: _Pick) -> None:
        """Saves the pick itself, since its use is not frozen: as a repeated value, or else at its fitted value."""
        call_site, visit = pick.call_key
        saved = fitted_calls[call_site].setdefault(visit, FittedCall())
        if not self._is_repeated_value(call_site):
            saved.result = [pick.repeated_value.fitted]
        else:
            saved.repeated_value = pick.repeated_value

    def flag_unused_predictors(
        self, fitted_calls: FittedCalls, predictors: Collection[str], unused: Callable[[], Collection[str]]
    ) -> None:
        """If a predictor gives only each group's first value, its new values would have no effect at all."""
        for use in self._uses:
            columns = {name for pick in use.picks if pick.columns[1:] for name in pick.columns if name in predictors}
            saved = _saved_at(fitted_calls, use.call_key)
            if saved and use.operand in saved.operands and columns and columns <= set(unused()):
                saved.ambiguity = only_picked(columns, use.line)


def only_picked(columns: Collection[str], line: Line | None) -> Ambiguity:
    return Ambiguity(_ONLY_PICKED.format(", ".join(map(repr, sorted(columns)))), line)


def _saved_at(fitted_calls: FittedCalls, key: tuple[CallSite, int]) -> FittedCall | None:
    return fitted_calls.get(key[0], {}).get(key[1])


def _is_first(call: Call, axes: Axes) -> bool:
    """Whether it picks the first row, or the second, as a recurrence of second order does."""
    with untraced():
        shape, axis = call.operands[0].shape, axes[0][0]
        is_early = torch.arange(shape[axis]) < min(2, max(1, shape[axis] - 1))
        spread = is_early.view(-1, *[1] * (len(shape) - axis - 1)).expand(shape)
        return bool(call.with_operands({0: spread}).run().all())

"""Decides what a picked row, such as `x[0]`, stands for: an origin, a setting, or the start of a recurrence."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from cobnut._compiler.tracing.trace import Tracer
from cobnut._model.origins import Origin, data_names
from cobnut._prediction.freezing.calls import Call, Place
from cobnut._prediction.freezing.notes import Doubt, Kept, Note, Notes, Setting
from cobnut._prediction.freezing.settings import Axes, picks_alike
from cobnut._support.source_lines import Line, current_line
from cobnut._support.torch_internals import untraced

RUNNING = Origin("call", "running total")
"""Is among the origins of whatever has been computed from a sum or a product that runs down the rows."""
SCANNED = Origin("call", "scan")

_RUNS = {"cumsum", "cumprod", "logcumsumexp", "cumulative_trapezoid"}
_SUMS, _PRODUCTS = {"add", "radd", "iadd", "sub", "isub"}, {"mul", "rmul", "imul", "div", "truediv", "itruediv"}
_INVERSES = {"sub", "isub", "div", "truediv", "itruediv"}
_REPEATS = {"expand", "expand_as", "broadcast_to", "repeat", "full", "full_like"}
_MAY_START = (
    "The model combines a first row's value with a recurrence over the rows, and that value may be the fitted one or "
    "the new one. For the fitted one, put it in m.constant. For the new one, make it the start of the recurrence, as "
    "in x[0] + steps.cumsum(0) or as the carry of cn.scan, or give it as an entry of the data."
)
_ONLY_PICKED = (
    "The model uses {} only for the value in certain rows, and the new rows have another there. That may be meant, or "
    "they may continue the fitted ones. For the fitted value, put it in m.constant. For the new one, give it as a "
    "column of the data that repeats it in every row."
)


class _Pick(NamedTuple):
    call_key: tuple[Place, int]
    setting: Setting  # If it proves to be one.
    is_first: bool
    columns: list[str]


@dataclass
class _Use:
    """An operand that comes from picks and is spread over the rows, where it has its fitted value unless released."""

    call_key: tuple[Place, int]
    operand: int
    picks: list[_Pick]
    line: Line | None
    is_product: bool | None  # None if it is only repeated.
    starts: bool = False
    may_start: bool = False


def runs_down_the_rows(call: Call, axes: Axes) -> bool:
    if call.name in ("matmul", "mv", "mm") and axes[0] == [0, 1] and call.operands[0].dim() == 2:
        with untraced():
            return bool(call.operands[0].tril(-1).any() and not call.operands[0].triu(1).any())
    if call.name not in _RUNS or not axes[0]:
        return False
    dim = call.kwargs.get("dim", -1) if call.name == "cumulative_trapezoid" else call.argument(1, "dim", -1)
    return dim % call.operands[0].dim() in axes[0]


class Picks:
    def __init__(self, keep: Callable[[Tensor], Kept]) -> None:
        self._keep = keep
        self._picks = WeakIdKeyDictionary()  # Behind each tensor without rows.
        self._numbers: dict[float, list[_Pick]] = {}  # Behind each that has been read out.
        self._terms = WeakIdKeyDictionary()  # The uses of which a tensor with rows is still a plain sum or product.
        self._totals = WeakIdKeyDictionary()  # The running totals themselves.
        self._varying: set[Place] = set()
        self._repeated: set[Place] = set()  # A single row agrees with itself, which shows nothing.
        self._uses: list[_Use] = []
        self._read_out: list[_Pick] = []

    def _behind(self, *operands: Any) -> list[_Pick]:
        found = [pick for each in operands if isinstance(each, Tensor) for pick in self._picks.get(each, ())]
        found += [pick for each in operands if isinstance(each, float) for pick in self._numbers.get(each, ())]
        return list({pick.call_key: pick for pick in found}.values())

    def _is_a_setting(self, place: Place) -> bool:
        return place in self._repeated and place not in self._varying

    def are_settings(self, operand: Any) -> bool:
        picks = self._behind(operand)
        return bool(picks) and all(self._is_a_setting(pick.call_key[0]) for pick in picks)

    def add(self, tracer: Tracer, call: Call, result: Tensor, axes: Axes) -> None:
        if not picks_alike(call, axes):
            self._varying.add(call.place)
        setting = Setting(self._keep(result), axes, call.operands[0].shape[axes[0][0]])
        if setting.extent > 1:
            self._repeated.add(call.place)
        pick = _Pick(call.key, setting, _is_first(call, axes), data_names(tracer, result))
        self._picks[result] = [pick]

    def add_others(self, call: Call, results: list[Tensor]) -> None:
        """For results that are as much picks as an operand is."""
        if picks := self._behind(*call.operands):
            self._picks.update((each, picks) for each in results)

    def accumulates(self, call: Call) -> bool:
        """Whether it joins rows that were picked at different turns of a Python loop."""
        if call.name not in _SUMS | _PRODUCTS:
            return False
        first, second = (dict(pick.call_key for pick in self._behind(each)) for each in call.operands[:2])
        return any(first[place] != second[place] for place in first.keys() & second.keys())

    def read_out(self, call: Call, result: Any) -> None:
        self._read_out += (picks := self._behind(*call.operands))
        if picks and isinstance(result, float):
            self._numbers[result] = picks

    def follow(self, tracer: Tracer, call: Call, result: Tensor, axes: Axes, fixed: Collection[int]) -> None:
        """For a call whose result has rows, or that has `fixed` operands."""
        operands, is_product = call.operands, None if call.name in _REPEATS else call.name in _PRODUCTS
        uses = {
            number: _Use(call.key, number, picks, current_line(), is_product)
            for number in fixed
            if (picks := self._behind(operands[number]))
        }
        self._uses += uses.values()
        if runs_down_the_rows(call, axes):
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
                if RUNNING in origins:
                    cancels = RUNNING in tracer.origins(own) or (other in self._totals and not is_product)
                    use.starts |= use.is_product in (is_product, None) and (
                        not is_inverse or (number in uses and cancels)
                    )
                use.may_start |= RUNNING in origins or SCANNED in origins
                terms += [] if is_inverse else [use]
        self._terms[result] = terms

    def settle(self, notes: Notes) -> None:
        """Only now is it known whether a place picks a setting at every turn, and whether a recurrence follows."""
        for use in self._uses:
            if not (note := _note(notes, use.call_key)) or use.operand not in note.operands:
                continue
            settings = [pick for pick in use.picks if self._is_a_setting(pick.call_key[0])]
            if use.starts or settings:
                del note.operands[use.operand]
            elif use.may_start:
                note.doubt = Doubt(_MAY_START, use.line)
            for pick in use.picks if settings and not use.starts else ():
                self._hold(notes, pick)
        for pick in (pick for pick in self._read_out if self._is_a_setting(pick.call_key[0])):
            self._hold(notes, pick)

    def _hold(self, notes: Notes, pick: _Pick) -> None:
        place, turn = pick.call_key
        note = notes[place].setdefault(turn, Note())
        if not self._is_a_setting(place):
            note.result = [pick.setting.fitted]
        else:
            note.setting = pick.setting

    def doubt_unused(self, notes: Notes, amounts: Collection[str], unused: Callable[[], Collection[str]]) -> None:
        """If a predictor gives only each group's first value, its new values would have no effect at all."""
        for use in self._uses:
            columns = {name for pick in use.picks if pick.columns[1:] for name in pick.columns if name in amounts}
            note = _note(notes, use.call_key)
            if note and use.operand in note.operands and columns and columns <= set(unused()):
                note.doubt = only_picked(columns, use.line)


def only_picked(columns: Collection[str], line: Line | None) -> Doubt:
    return Doubt(_ONLY_PICKED.format(", ".join(map(repr, sorted(columns)))), line)


def _note(notes: Notes, key: tuple[Place, int]) -> Note | None:
    return notes.get(key[0], {}).get(key[1])


def _is_first(call: Call, axes: Axes) -> bool:
    """Whether it picks the first row, or the second, as a recurrence of second order does."""
    with untraced():
        shape, axis = call.operands[0].shape, axes[0][0]
        is_early = torch.arange(shape[axis]) < min(2, max(1, shape[axis] - 1))
        spread = is_early.view(-1, *[1] * (len(shape) - axis - 1)).expand(shape)
        return bool(call.with_operands({0: spread}).run().all())

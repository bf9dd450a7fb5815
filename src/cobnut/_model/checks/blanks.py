"""Keeps a blank (a missing value) from silently joining a class.

`sex == "f"` is false for a blank label, and `x > 0` for a NaN, so the row would count with the others that are false.
Such a comparison is harmless until its answer is used, so the model is refused only where the answer reaches a term of
the density, a prediction, or Python, in a row that counts. A blank itself may not leave torch, since no comparison
can be seen there.
"""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode

from cobnut._compiler.ir.graph import tensors_in
from cobnut._compiler.tracing.escapes import PRINTERS, READERS
from cobnut._compiler.tracing.trace import Tracer
from cobnut._model.checks.blank_marks import BLANK, Marks, anywhere, decided, highest
from cobnut._model.checks.callers import caller, is_called_by_model
from cobnut._model.checks.label_codes import LabelCodes
from cobnut._model.origins import data_names, first_place, where_in
from cobnut._model.terms import Term, TermKind, describe_term
from cobnut._support.source_lines import Line, current_line, error_here, is_users, located
from cobnut._support.torch_internals import transforms_are_active, untraced

_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
_TESTS = {"isnan", "isinf", "isposinf", "isneginf"}
_CLASSIFIERS = _COMPARISONS | {"sign", "sgn", "heaviside", "histc", "bucketize", "searchsorted"}  # In any dtype.
_READS_INTO_PYTHON = (READERS - {"data_ptr", "__deepcopy__"}) | {"item", "__bool__", "__int__", "__index__"}
_SUMS = {"add", "sub", "sum", "mv", "mm", "addmm", "addmv"}
_LINEAR = _SUMS | {"mul", "_to_copy", "clone", "stack", "cat"}
_MOST_MARKS = 255
_UNNAMED = "..."  # Stands for values that are no entry of the data.


class _Comparison(NamedTuple):
    line: Line | None
    names: tuple[str, ...]  # The entries with blanks that lie behind its operands.


class BlankTracer(Tracer):
    """A tracer that also follows the blanks in the data. Until it meets one, it does nothing more."""

    def __init__(self, codes: LabelCodes, exact: bool = False) -> None:
        super().__init__(exact)
        self._codes, self._marks = codes, Marks(self)
        self._blank_tests: dict[str, str] = {}  # For each entry with blanks, how to write that it is filled in.
        self._placeholders: set[str] = set()  # Wholly blank outcomes. Their summaries keep the fitted values.
        self._comparisons: list[_Comparison] = []
        self._indicators: dict[str, Marks] = {}  # For each entry, the elements that hold a term for its blanks alone.
        self._carried: dict[int, list[Tensor]] = {}  # For each scan, what its last trace left in each state.

    @contextlib.contextmanager
    def following_blanks(self, arguments: Mapping[str, Any], outcomes: Collection[str] = ()) -> Iterator[None]:
        """`outcomes` are the entries that are being predicted."""
        with untraced():
            for name, value in arguments.items():
                is_codes = self._codes.find(value)
                can_be_blank = isinstance(value, Tensor) and (is_codes or value.is_floating_point())
                if can_be_blank and (blank := value < 0 if is_codes else value.isnan()).any():
                    self._blank_tests[name] = f"({name} >= 0)" if is_codes else f"~{name}.isnan()"
                    self._marks.put(value, blank.unsqueeze(-1).to(torch.uint8))
                    self._placeholders |= {name} if name in outcomes and blank.all() else set()
        with self.inspected_by(self._follow), _PythonReads(self) if self._blank_tests else contextlib.nullcontext():
            yield

    def _find_other_nans(self, operands: Any) -> None:
        """Marks the NaNs that came from no entry of the data: from a closure, say, or from 0 / 0."""
        for each in tensors_in(operands):
            is_unknown = each.is_floating_point() and not self.is_traced(each) and not self._marks.any_on(each)
            if is_unknown and (blank := each.isnan()).any():
                self._blank_tests.setdefault(_UNNAMED, "~value.isnan()")
                # An expanded view repeats its elements, and cannot be written to.
                once = tuple(slice(None) if stride else slice(1) for stride in each.stride())
                self._marks.put(each[once], blank[once].unsqueeze(-1).to(torch.uint8))

    def _names_behind(self, operands: Any) -> tuple[str, ...]:
        names = {name for each in tensors_in(operands) for name in data_names(self, each)} & self._blank_tests.keys()
        return tuple(sorted(names or ({_UNNAMED} & self._blank_tests.keys()) or self._blank_tests))

    def check_terms(self, terms: Sequence[Term], masks: Mapping[str, Tensor | None]) -> None:
        """Raises if a compared blank decides a term, in a row that counts. `masks` are the observations', by site."""
        if not self._comparisons:
            return
        with untraced():
            for term in (term for term in terms if term.kind is not TermKind.CONDITION):
                mask = masks.get(term.site) if term.kind is TermKind.OBSERVATION else None
                self._check_rows(self._marks.of(term.value)[..., 0], mask, describe_term(term.kind, term.site))

    def settled_rows(self, site: str, dist: Distribution, mask: Tensor | None) -> Tensor | bool:
        """Where no compared blank reaches the arguments of `dist`. Raises unless `mask` leaves the other rows out."""
        if not self._comparisons:
            return True
        with untraced():
            marks = self._of_rows(dist)
            self._check_rows(marks, mask, describe_term(TermKind.OBSERVATION, site))
            return marks <= BLANK

    def without_undecided(self, value: Tensor) -> Tensor:
        """A recorded quantity is NaN where a compared blank reaches it, as it would be had the blank been added."""
        if not (self._comparisons and value.is_floating_point() and self._marks.any_on(value)):
            return value
        with untraced():
            undecided = self._marks.of(value)[..., 0] > BLANK
        return torch.where(undecided, math.nan, value) if undecided.any() else value

    def check_read(self, tensor: Tensor) -> None:
        with untraced():
            if self.is_traced(tensor) or not self._marks.any_on(tensor):
                return
            marks = self._marks.of(tensor).amax(-1)
            self._check_rows(marks, None, "a value that the model reads into Python")
            names = [name for name in self._names_behind(tensor) if name not in self._placeholders]
            if names and (blank := marks == BLANK).any():
                subject = "a value" if names == [_UNNAMED] else f"data {', '.join(map(repr, names))}"
                raise error_here(
                    f"The model takes {subject} out to NumPy or Python with a blank or NaN{where_in(blank)}. A "
                    "comparison there would silently put the blank in a class. Stay in torch, which has nanmean, "
                    "nansum and nanquantile; or first fill the blanks in, or select the other rows with the mask "
                    f"{self._blank_tests[names[0]]}."
                )

    def _of_rows(self, dist: Distribution) -> Tensor:
        found = []
        for each in vars(dist).values():
            if isinstance(each, Distribution):
                marks = self._of_rows(each)
            elif isinstance(each, list):
                marks = highest(self._marks.of(t)[..., 0] for part in each for t in _tensors_of(part))
            elif isinstance(each, Tensor):
                marks = self._marks.of(each)[..., 0]
            else:
                continue
            found.append(_by_row(marks, dist.batch_shape))
        return highest(found).expand(dist.batch_shape) if dist.batch_shape else highest(found).amax()

    def _check_rows(self, marks: Tensor, mask: Tensor | None, subject: str) -> None:
        if mask is not None:
            marks = torch.maximum(marks, self._marks.of(mask)[..., 0])
            marks = marks if self.is_traced(mask) else marks * mask
        if not (bad := marks > BLANK).any():
            return
        line, names = self._comparisons[int(marks[first_place(bad)]) - BLANK - 1]
        compared = "a value" if names == (_UNNAMED,) else f"data {', '.join(map(repr, names))}"
        message = (
            f"The model compares {compared} where it is blank or NaN, which would silently put "
            f"the blank in a class. That decides {subject}{where_in(bad)}. Fill the blanks in, leave their rows out "
            f"with mask={self._blank_tests[names[0]]}, or say where they belong, as in (...) & "
            f"{self._blank_tests[names[0]]}."
        )
        raise ValueError(located(message, line))

    def _follow(self, name: str, args: tuple[Any, ...], run: Callable[[], Any]) -> Any:
        """Runs one operation, and gives its results their marks."""
        if (name in _CLASSIFIERS or name in _TESTS) and is_users(caller().f_code.co_filename):
            self._find_other_nans(args)
        if not self._blank_tests:
            return run()
        marks = self._marks
        indicators = {
            entry: each.after(name, args) if _is_linear_by_row(name, args) else None
            for entry, each in self._indicators.items()
            if each.any_on(args)
        }
        values, is_marked = marks.value_after(name, args), marks.any_on(args)
        if is_marked:  # Before the operation, which may overwrite an operand.
            spread, everywhere = marks.after(name, args), highest(anywhere(marks.of(each)) for each in tensors_in(args))
            is_test = self._tests_for_blanks(name, args)
            values = self._test_result(name, args) if is_test is True and values is None else values
        result = run()
        for output in tensors_in(result):
            marks.put_value(output, values)
            if is_marked and output.numel():
                own = _shaped(spread, output)
                marks.put(output, self._output_marks(name, args, output, everywhere if own is None else own, is_test))
                if is_test is not False and own is not None and (answers := marks.value(output)) is not None:
                    indicators |= dict.fromkeys(self._names_behind(args), ((own == BLANK) & answers & is_test).byte())
            for entry, reached in indicators.items():
                self._track_indicator(entry, name, output, _shaped(reached, output))
        return result

    def _track_indicator(self, entry: str, name: str, output: Tensor, reached: Tensor | None) -> None:
        """Follows a missingness indicator, which makes a comparison with a blank harmless once the two are summed.

        In `b * (sex == "f") + c * (sex < 0)` the blanks have a coefficient, and so a class, of their own.
        """
        indicators = self._indicators.setdefault(entry, Marks(self))
        if reached is not None or indicators.any_on(output):
            indicators.put(output, highest([]) if reached is None else reached)
        if name in _SUMS and reached is not None and self._marks.any_on(output):
            marks = self._marks.of(output)
            own = [place + BLANK + 1 for place, each in enumerate(self._comparisons) if each.names == (entry,)]
            self._marks.put(output, marks * ~(torch.isin(marks, torch.tensor(own)) & (reached > 0)))

    def _output_marks(self, name: str, args: tuple[Any, ...], output: Tensor, marks: Tensor, is_test: Any) -> Tensor:
        """The marks of `output`, given what blanks have reached it. Only NaN and the code -1 can remain blank."""
        is_codes = output.dtype != torch.bool and (self._codes.find(output) or _only_integers((*args, output)))
        if (is_codes or output.is_floating_point()) and name not in _CLASSIFIERS:
            if self.is_traced(output):
                return decided(marks) if is_codes and name.startswith("clamp") else marks
            blank = (output < 0).unsqueeze(-1) & (marks > 0) if is_codes else output.isnan().unsqueeze(-1)
            return torch.maximum(decided(marks), blank.to(torch.uint8))
        # Comparisons in library code are parts of formulas and checks, which handle a NaN themselves.
        compared = [each for each in tensors_in(args) if each.dtype != torch.bool and self._marks.any_on(each)]
        if is_test is True or not compared or not is_users(caller().f_code.co_filename):
            return decided(marks)
        return torch.where((marks == BLANK) & ~torch.as_tensor(is_test), self._mark_for(compared), decided(marks))

    def _mark_for(self, compared: list[Tensor]) -> int:
        comparison = _Comparison(current_line(), self._names_behind(compared))
        if comparison not in self._comparisons:
            self._comparisons.append(comparison)
        return min(self._comparisons.index(comparison) + BLANK + 1, _MOST_MARKS)

    def _tests_for_blanks(self, name: str, args: tuple[Any, ...]) -> Tensor | bool:
        """Whether the operation tells blanks from all that is filled in, or where it does."""
        if name in _TESTS:
            return True
        if name == "isin":
            table = self._marks.value(args[1])
            lists_codes = table is not None and not self._marks.any_on(args[1]) and _only_integers(args)
            return (torch.as_tensor(table) < 0).any() if lists_codes else False
        if name not in _COMPARISONS:
            return False
        one, other = args[:2]
        if not self._marks.any_on(one):
            name, one, other = _MIRRORED.get(name, name), other, one
        if isinstance(other, Tensor) and _are_one_view(one, other):
            return one.is_floating_point()
        if self._marks.any_on(other) or (bound := self._marks.value(other)) is None:
            return False
        if one.is_floating_point() and not self._codes.find(one):
            return abs(bound) == math.inf
        return bound <= 0 if name in ("lt", "ge") else bound < 0

    def _test_result(self, name: str, args: tuple[Any, ...]) -> Tensor | None:
        """A test for blanks has a known answer even on a tensor that depends on parameters."""
        if not any(map(self.is_traced, tensors_in(args))):
            return None
        stand_ins = [
            torch.where(self._marks.of(each) == BLANK, math.nan if each.is_floating_point() else -1, 0)
            if isinstance(each, Tensor)
            else each
            for each in args
        ]
        return getattr(torch.ops.aten, name)(*stand_ins)

    def record(
        self, name: str, args: tuple[Any, ...], like: Sequence[Tensor], loops: frozenset[int], **kwargs: Any
    ) -> list[Tensor]:
        results = super().record(name, args, like, loops, **kwargs)
        with untraced():
            if name == "loop_item":
                self._find_other_nans(args[1])
                if labelled := self._codes.find(args[1]):
                    self._codes.mark(results[0], labelled)
            if self._blank_tests:
                self._cross_loop(name, args, like, results)
        return results

    def _cross_loop(self, name: str, args: tuple[Any, ...], like: Sequence[Tensor], results: list[Tensor]) -> None:
        """Carries marks into a loop's body, and out again."""
        marks = self._marks
        if name == "loop_item":
            series = args[1]
            marks.put_value(results[0], None if self.is_traced(series) else series.detach().movedim(0, -1))
            if marks.any_on(series):
                marks.put(results[0], marks.of(series).amax(-1).movedim(0, -1))
        elif name == "loop_results" and marks.loop is not None:
            self._carried[marks.loop] = [marks.of(each) for each in args[0]] if marks.any_on(args[0]) else []
        elif name == "loop_state":
            self._enter_state(like[0], results[0], self._carried.get(args[0]))
        elif name == "loop_end":
            self._carried.pop(args[0], None)
            if marks.any_on(args[2:4]):
                self._leave_loop(args[0], [following for _, _, following in args[2]], args[3], results)

    def _enter_state(self, first: Tensor, state: Tensor, carried: list[Tensor] | None) -> None:
        """A scan is traced more than once, so the last trace tells what each step hands to the next."""
        start = self._marks.of(first).amax(-1, keepdim=True)
        if carried:
            handed = carried.pop(0)
            self._marks.put(state, torch.maximum(decided(start), torch.cat([start, handed[..., :-1]], -1)))
        elif self._marks.any_on(first):
            self._marks.put(state, start)

    def _leave_loop(self, loop: int, following: list[Tensor], kept: list[Tensor], results: list[Tensor]) -> None:
        """Whatever a comparison decides in the carry stays there, in the same element, and reaches all later steps."""
        marks = self._marks
        carried = [decided(marks.of(each, loop)).cummax(-1).values for each in following]
        for place, (inside, result) in enumerate(zip([*following, *kept], results, strict=True)):
            reached = highest(each if each.shape[:-1] == inside.shape else anywhere(each) for each in carried)
            own = marks.of(inside, loop)
            if place < len(following):
                marks.put(result, torch.maximum(own[..., -1:], reached[..., -1:]))
            else:
                later = torch.nn.functional.pad(reached[..., :-1], (1, 0)) if reached.shape[-1] > 1 else reached
                marks.put(result, torch.maximum(own, later).movedim(-1, 0).unsqueeze(-1))


def settled_rows(tracer: Tracer, site: str, dist: Distribution, mask: Tensor | None) -> Tensor | bool:
    assert isinstance(tracer, BlankTracer)
    return tracer.settled_rows(site, dist, mask)


class _PythonReads(TorchFunctionMode):
    """Checks a value as the model reads it into Python, beyond which its marks cannot be followed."""

    def __init__(self, tracer: BlankTracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in PRINTERS and not self._tracer.is_traced(args[0]):
            with untraced():  # Printing reads each code as indexing does, but a blank one does no harm in text.
                return func(*args, **(kwargs or {}))
        if name in _READS_INTO_PYTHON and not transforms_are_active() and is_called_by_model():
            self._tracer.check_read(args[0])
        return func(*args, **(kwargs or {}))


def _is_linear_by_row(name: str, args: tuple[Any, ...]) -> bool:
    return name in _LINEAR and (name != "sum" or (args[0].dim() > 1 and args[1:2] in (([1],), ([-1],))))


def _only_integers(args: tuple[Any, ...]) -> bool:
    return not any(each.is_floating_point() for each in tensors_in(args))


def _are_one_view(one: Tensor, other: Tensor) -> bool:
    geometries = [(each.shape, each.stride(), each.storage_offset()) for each in (one, other)]
    return one.untyped_storage() is other.untyped_storage() and geometries[0] == geometries[1]


def _shaped(marks: Tensor | None, output: Tensor) -> Tensor | None:
    """`marks` for each element of `output`, if they fit it. A reduction may have kept an axis that they have lost."""
    if marks is None:
        return None
    shape = (*output.shape, marks.shape[-1])
    if marks.numel() == math.prod(shape):
        return marks.reshape(shape)
    fits = marks.dim() <= len(shape) and all(a in (1, b) for a, b in zip(marks.shape[::-1], shape[::-1], strict=False))
    return marks.expand(shape) if fits else None


def _by_row(marks: Tensor, rows: torch.Size) -> Tensor:
    """The highest mark in each row of a distribution's argument, whose leading axes are the rows if it has them."""
    if marks.shape[: len(rows)] != rows or not marks.numel():
        return anywhere(marks.unsqueeze(-1))[0]
    return marks.reshape(*rows, -1).amax(-1)


def _tensors_of(part: Any) -> list[Tensor]:
    return tensors_in(getattr(part, "__dict__", part))

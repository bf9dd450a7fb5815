"""Replays some of the fitted rows alone, and refuses a model that then says something else of them."""

import math
from collections.abc import Callable, Collection, Iterator

import torch
from torch import Tensor

from cobnut._compiler.ir.graph import needed_calls
from cobnut._model.origins import data_names
from cobnut._model.running import BoundModel
from cobnut._prediction.freezing.fitted_rows import Choice, FittedRows
from cobnut._prediction.freezing.summaries import Summaries
from cobnut._prediction.replay.rehearsal import Rehearsal
from cobnut._support.source_lines import Line, located

Rehearse = Callable[[BoundModel], Rehearsal]
"""With the fit's summaries."""

ADVICE = (
    "Write it with torch's reductions, such as mean, quantile or index_add, which keep their fitted values; put it in "
    "m.constant; or compute it outside the model, and give it as a column of the data."
)


def check_rows_alone(rows: FittedRows, summaries: Summaries, rehearse: Rehearse, names: Collection[str]) -> None:
    """The first rows must not depend on the later ones, which lags and recurrences do not."""
    whole = summaries.rehearsal
    for name in names:
        for tag in whole.run.tracer.origins(_tensors(whole, name)) & summaries.ranks.keys():
            message = f"{_subject(whole, name)} depends on the rows' ranks, which new rows would change."
            raise ValueError(located(f"{message} {ADVICE}", summaries.ranks[tag]))
    for choice in _orders(summaries):
        every = rehearse(rows.of_the_outcomes(choice)) if choice is not torch.arange else whole
        first = rehearse(rows.of_the_outcomes(lambda count, choice=choice: choice(count)[: (count + 1) // 2]))  # type: ignore[misc]
        if first.error:  # Too few for its lags, perhaps.
            first = rehearse(rows.of_the_outcomes(lambda count, choice=choice: choice(count)[: max(1, count - 1)]))  # type: ignore[misc]
        if first.error:
            altered = rehearse(rows.of_the_outcomes(lambda count, choice=choice: _with_another_end(choice(count))))  # type: ignore[misc]
        for name in names:
            is_moved = not all(_is_at_the_ends(moved, not summaries.opaque) for moved in moved_rows(every, first, name))
            if is_moved or (first.error and _is_moved_throughout(every, altered, name)):
                columns = ", ".join(map(repr, data_names(whole.run.tracer, _tensors(whole, name))))  # type: ignore[arg-type]
                raise ValueError(
                    located(
                        f"{_subject(whole, name)} changes for some of the fitted rows when the others are left out, so "
                        f"a new row's would depend on its companions. The model computes something across the rows"
                        f"{columns and f' of {columns}'} that cannot keep its fitted value. {ADVICE}",
                        next(iter(summaries.opaque), None) or whole.run.lines[name],
                    )
                )


def check_other_path(rows: FittedRows, rehearse: Rehearse, names: Collection[str], fork: Line) -> None:
    """The new rows take a branch, or a number of turns of a loop, that the fitted ones did not, so that those tell
    nothing of it. Neither set of rows may then change when the other follows it."""
    fitted, new = rows.in_new_setting, rows.new
    pairs = [(rehearse(some), rehearse(rows.joined(some, others))) for some, others in ((fitted, new), (new, fitted))]
    for name in names:
        of_fitted, of_new = (list(moved_rows(*pair, name)) for pair in pairs)
        has_neighbours = any(moved.any() for moved in of_fitted)
        if any(moved.any() and not (has_neighbours and _is_at_the_ends(moved, True)) for moved in of_fitted + of_new):
            message = (
                f"{name!r} would depend on which rows come together: the model takes another "
                "path on the new rows than on the fitted ones. Branch with torch.where, and loop over a fixed range or "
                "over torch.unique; or pass the condition through m.constant."
            )
            raise ValueError(located(message, fork))


def check_settings_count(rows: FittedRows, whole: Rehearsal, rehearse: Rehearse, names: Collection[str]) -> None:
    """However the model takes the value that a column repeats, a new one must not go unheeded."""

    def moved(other: Rehearsal) -> set[str]:
        return {name for name in names if any(each.any() for each in moved_rows(whole, other, name))}

    for column, bound in rows.with_new_settings():
        if not (frozen := rehearse(bound)).error and (ignored := moved(Rehearsal(bound)) - moved(frozen)):
            message = (
                f"{_subject(whole, min(ignored))} would ignore the new values of {column!r}, which had one value in "
                "all of a group's fitted rows, or in all of them. For the fitted value, put it in m.constant. For the "
                "new one, use the column row by row, or pick the value in torch, as in x[0] or table[group] = x."
            )
            raise ValueError(located(message, whole.run.lines[min(ignored)]))


def _with_another_end(rows: Tensor) -> Tensor:
    """For a model that needs just this many rows: the last few become copies of the first."""
    few = max(1, len(rows) // 8)
    return torch.cat([rows[:-few], rows[:few]])


def _is_moved_throughout(one: Rehearsal, other: Rehearsal, name: str) -> bool:
    """Its rows may lie along any axis, or several."""
    pairs = zip(_tensors(one, name), _tensors(other, name), strict=False)
    moved = [differences(a, b).flatten() for a, b in pairs if a.shape == b.shape and not _follows_a_solver(one, a)]
    return any(len(each) > 2 and each[0] and each.sum() > 0.75 * len(each) for each in moved)


def _orders(summaries: Summaries) -> list[Choice]:
    if (order := summaries.order) is not None:
        return [lambda count: order if count == len(order) else torch.arange(count)]
    # Among rows that rise, the first ones have their ranks and their minimum whatever follows.
    return [torch.arange, *[lambda count: torch.arange(count).flip(0)] * bool(summaries.opaque)]


def _is_at_the_ends(moved: Tensor, has_leads: bool) -> bool:
    """A lag that wraps round changes the first rows, and a centred window the last: they are neighbours."""
    still = (~moved).nonzero().flatten().tolist()
    if len(still) == len(moved):
        return True
    is_one_run = len(still) >= max(2, len(moved) / 2) and still[-1] - still[0] + 1 == len(still)
    return is_one_run and (has_leads or still[-1] == len(moved) - 1)


def moved_rows(one: Rehearsal, other: Rehearsal, name: str) -> Iterator[Tensor]:
    """For each tensor of a statement, whether each row that the two runs have in common differs."""
    for a, b in zip(_tensors(one, name), _tensors(other, name), strict=False):
        if a.dim() == b.dim() and not _follows_a_solver(one, a):
            axis = next((axis for axis in range(a.dim()) if a.shape[axis] != b.shape[axis]), 0)
            if (moved := differences(a, b)).numel():
                yield torch.atleast_1d(moved).movedim(axis, 0).unsqueeze(-1).flatten(1).any(1)


def differences(a: Tensor, b: Tensor) -> Tensor:
    """Over the start of each axis, beyond rounding."""
    common = tuple(slice(min(extents)) for extents in zip(a.shape, b.shape, strict=True))
    share = torch.finfo(a.dtype).eps ** 0.4 if a.is_floating_point() else 0.0
    a, b = a.detach()[common].double(), b.detach()[common].double()
    sizes = a.abs().nan_to_num(0, 0, 0)
    scale = sizes.mean().item() if a.numel() else 0.0
    return ~torch.isclose(a, b, rtol=share, atol=share * scale if math.isfinite(scale) else 0.0, equal_nan=True)


def _tensors(rehearsal: Rehearsal, name: str) -> list[Tensor]:
    statement = rehearsal.statements.get(name)
    return [each for each in (*statement.tensors, statement.value) if each is not None] if statement else []


def _follows_a_solver(rehearsal: Rehearsal, tensor: Tensor) -> bool:
    """A trace holds only an ODE's first step, whose length depends on the last time."""
    tracer = rehearsal.run.tracer
    calls = needed_calls(tracer.graph, [tracer.view(tensor)]) if tracer.failures else []
    return any(call.kwargs.get("conditional") for call in calls)


def _subject(rehearsal: Rehearsal, name: str) -> str:
    kind = rehearsal.statements[name].kind
    return f"The prior of {name!r}" if kind == "parameter" else f"{kind.capitalize()} {name!r}"

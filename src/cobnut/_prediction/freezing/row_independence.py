"""Refuses a model in which a row's prediction would depend on the other rows, though its summaries are frozen.

The main check runs some of the fitted rows alone, and compares their distributions with those from all the rows.
"""

import math
from collections.abc import Callable, Collection, Iterator

import torch
from torch import Tensor

from cobnut._model.origins import data_names
from cobnut._model.running import BoundModel
from cobnut._prediction.freezing.fitted_rows import FittedRows, RowChoice
from cobnut._prediction.freezing.summaries.finder import SummaryFinder
from cobnut._prediction.replay.dry_run import DryRun, StatementKind
from cobnut._support.source_lines import Line, located

FrozenRun = Callable[[BoundModel], DryRun]
"""Makes a dry run with the summaries frozen."""

_SUBJECTS = {
    StatementKind.PARAMETER: "The prior of",
    StatementKind.OBSERVATION: "Observation",
    StatementKind.RECORD: "Recorded quantity",
}
ADVICE = (
    "Write it with torch's reductions, such as mean, quantile or index_add, which keep their fitted values; put it in "
    "m.constant; or compute it outside the model, and give it as a column of the data."
)


def check_rows_alone(rows: FittedRows, finder: SummaryFinder, run_frozen: FrozenRun, names: Collection[str]) -> None:
    """The first rows must not depend on the later ones. Lags and recurrences pass, since they look backwards."""
    whole = finder.dry_run
    for name in names:
        for tag in finder.run.tracer.origins(tensors_at(finder.dry_run, name)) & finder.ranks.keys():
            message = f"{_subject(whole, name)} depends on the rows' ranks, which new rows would change."
            raise ValueError(located(f"{message} {ADVICE}", finder.ranks[tag]))
    for order in _orders(finder):
        all_rows = (
            whole if order is torch.arange and not whole.has_a_loop else run_frozen(rows.with_outcome_rows(order))
        )
        first, altered = _runs_without_the_last_rows(rows, run_frozen, order)
        for name in names:
            has_moved = not all(
                _is_at_the_ends(changed, not finder.opaque) for changed in changed_rows(all_rows, first, name)
            )
            if has_moved or (altered and _is_changed_throughout(all_rows, altered, name)):
                columns = ", ".join(map(repr, data_names(whole.run.tracer, tensors_at(whole, name))))  # type: ignore[arg-type]
                raise ValueError(
                    located(
                        f"{_subject(whole, name)} changes for some of the fitted rows when the others are left out, so "
                        f"a new row's would depend on its companions. The model computes something across the rows"
                        f"{columns and f' of {columns}'} that cannot keep its fitted value. {ADVICE}",
                        next(iter(finder.opaque), None) or whole.run.lines[name],
                    )
                )


def _runs_without_the_last_rows(
    rows: FittedRows, run_frozen: FrozenRun, order: RowChoice
) -> tuple[DryRun, DryRun | None]:
    """A run on the first rows alone. If the model fails on fewer rows, also one in which the last are replaced."""
    first = run_frozen(rows.with_outcome_rows(lambda count: order(count)[: (count + 1) // 2]))
    if first.error:  # Half may be too few for its lags.
        first = run_frozen(rows.with_outcome_rows(lambda count: order(count)[: max(1, count - 1)]))
    if not first.error:
        return first, None
    return first, run_frozen(rows.with_outcome_rows(lambda count: _with_another_end(order(count))))


def check_other_path(rows: FittedRows, run_frozen: FrozenRun, names: Collection[str], fork: Line) -> None:
    """For new rows that take another branch than the fitted ones, or another number of iterations of a loop.

    The fitted rows cannot test that path. So neither set of rows may change when the other is appended to it.
    """
    fitted, new = rows.in_new_context, rows.new
    pairs = [
        (run_frozen(some), run_frozen(rows.joined(some, others))) for some, others in ((fitted, new), (new, fitted))
    ]
    for name in names:
        of_fitted, of_new = (list(changed_rows(*pair, name)) for pair in pairs)
        has_neighbours = any(changed.any() for changed in of_fitted)
        if any(
            changed.any() and not (has_neighbours and _is_at_the_ends(changed, True)) for changed in of_fitted + of_new
        ):
            message = (
                f"{name!r} would depend on which rows come together: the model takes another "
                "path on the new rows than on the fitted ones. Branch with torch.where, and loop over a fixed range or "
                "over torch.unique; or pass the condition through m.constant."
            )
            raise ValueError(located(message, fork))


def check_repeated_values(
    rows: FittedRows, in_full: Callable[[], DryRun], run_frozen: FrozenRun, names: Collection[str]
) -> None:
    """Refuses a model that, once frozen, would ignore a change in the value that a column repeats."""

    def changed(other: DryRun) -> set[str]:
        return {name for name in names if is_changed(in_full(), other, name)}

    for column, bound in rows.with_new_repeated_values():
        if (frozen := run_frozen(bound)).error:
            continue
        whole = in_full()
        if ignored := changed(whole.in_full(bound)) - changed(frozen):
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


def _is_changed_throughout(one: DryRun, other: DryRun, name: str) -> bool:
    """Whether the first element and most others differ. Rows may lie along any axis, so it counts elements."""
    pairs = zip(tensors_at(one, name), tensors_at(other, name), strict=False)
    changed = [differences(a, b).flatten() for a, b in pairs if a.shape == b.shape]
    return any(len(each) > 2 and each[0] and each.sum() > 0.75 * len(each) for each in changed)


def _orders(finder: SummaryFinder) -> list[RowChoice]:
    """The orders in which to try the rows: the model's own if it sorts them."""
    if (order := finder.order) is not None:
        return [lambda count: order if count == len(order) else torch.arange(count)]
    if not finder.opaque:
        return [torch.arange]
    # In a rising column, the first rows keep their ranks and their minimum whatever follows. So try the reverse too.
    return [torch.arange, lambda count: torch.arange(count).flip(0)]


def _is_at_the_ends(changed: Tensor, has_leads: bool) -> bool:
    """Whether only the rows at the ends changed, as under a lag that wraps round, or a centred window."""
    unchanged = (~changed).nonzero().flatten().tolist()
    if len(unchanged) == len(changed):
        return True
    is_one_run = len(unchanged) >= max(2, len(changed) / 2) and unchanged[-1] - unchanged[0] + 1 == len(unchanged)
    return is_one_run and (has_leads or unchanged[-1] == len(changed) - 1)


def is_changed(one: DryRun, other: DryRun, name: str) -> bool:
    return any(each.any() for each in changed_rows(one, other, name))


def changed_rows(one: DryRun, other: DryRun, name: str) -> Iterator[Tensor]:
    """For each tensor of a statement, whether each row that the two runs have in common differs."""
    for a, b in zip(tensors_at(one, name), tensors_at(other, name), strict=False):
        if a.dim() == b.dim():
            axis = next((axis for axis in range(a.dim()) if a.shape[axis] != b.shape[axis]), 0)
            if (changed := differences(a, b)).numel():
                yield torch.atleast_1d(changed).movedim(axis, 0).unsqueeze(-1).flatten(1).any(1)


def differences(a: Tensor, b: Tensor) -> Tensor:
    """Which elements differ by more than rounding, over the part of each axis that both have."""
    common = tuple(slice(min(extents)) for extents in zip(a.shape, b.shape, strict=True))
    share = torch.finfo(a.dtype).eps ** 0.4 if a.is_floating_point() else 0.0
    a, b = a.detach()[common].double(), b.detach()[common].double()
    sizes = a.abs().nan_to_num(0, 0, 0)
    scale = sizes.mean().item() if a.numel() else 0.0
    return ~torch.isclose(a, b, rtol=share, atol=share * scale if math.isfinite(scale) else 0.0, equal_nan=True)


def tensors_at(dry_run: DryRun, name: str) -> list[Tensor]:
    statement = dry_run.statements.get(name)
    return [each for each in (*statement.tensors, statement.value) if each is not None] if statement else []


def _subject(dry_run: DryRun, name: str) -> str:
    return f"{_SUBJECTS[dry_run.statements[name].kind]} {name!r}"

"""Gives the labels of new rows the codes that they had in a fit, and new ones the codes after those."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from cobnut._data.csv_cells import TextColumn
from cobnut._data.data import Data, dimension_labels, unknown_labels
from cobnut._data.data_values import brief, clean_label, convert
from cobnut._data.label_matching import find_labels
from cobnut._support.source_lines import warn_here


def as_fitted_labels(column: TextColumn, name: str, levels: list[Any]) -> np.ndarray:
    """Reads a file's cells as the fit's `levels`. A few rows alone cannot show that NA is a label, or that 2 is 02."""
    rows, words = column.words()
    known = {_meaning(level): level for level in levels}
    known = known if len(known) == len(levels) else {}
    exact = {clean_label(str(level)): level for level in levels} | {str(level): level for level in levels}
    found = np.array([exact.get(word, known.get(_meaning(word))) for word in words], dtype=object)
    own = convert(name, column.file.spelling.interpret(name, np.arange(len(words)), words, True), True)
    return np.where(pd.isna(found), np.array([*(own.labels or []), None], dtype=object)[own.array], found)[rows]


def _meaning(label: Any) -> Any:
    with contextlib.suppress(ValueError):
        return float(label) if abs(float(label)) < 2**53 else label
    return str(label)


def extended_labels(
    data: Data, dimensions: dict[str, list[Any]], new_levels: str | None, only_compared: Callable[[], set[str]]
) -> dict[str, list[Any]]:
    """Each dimension's fitted labels, followed by its new ones.

    Factors with the same text labels, as home and away teams have, index the same things and so grow alike.
    """
    unseen = {dim: _unseen(data, dim, old, new_levels, only_compared) for dim, old in dimensions.items()}
    found = {}
    for dim, old in dimensions.items():
        is_text = any(isinstance(label, str) for label in old)
        alike = [other for other in dimensions if other == dim or (is_text and dimensions[other] == old)]
        found[dim] = [*old, *dict.fromkeys(label for other in alike for label in unseen[other])]
    return found


def _unseen(
    data: Data, dim: str, old: list[Any], new_levels: str | None, only_compared: Callable[[], set[str]]
) -> list[Any]:
    """The dimension's labels that the fit lacks. Raises unless `new_levels` allows them, and they can be drawn."""
    # Where the data index a dimension by number, its labels can only grow at the end.
    if (unseen := unknown_labels(data, dim, old)) is None:
        given = dimension_labels(data, dim) or old
        if find_labels(given[: len(old)], old) != list(range(len(old))):
            raise ValueError(
                f"coords[{dim!r}] is {brief(given)}, but was {brief(old)} when the model was fitted. "
                "Start it with those, or leave it out."
            )
        unseen = given[len(old) :]
    has_no_prior = bool(unseen and new_levels) and dim in only_compared()
    if has_no_prior or (unseen and new_levels != "sample"):
        remedy = 'pass new_levels="sample" to draw such groups from their prior' if new_levels else "leave out its rows"
        if has_no_prior:
            remedy = f"leave out its rows: the model only compares {dim!r}, so it has nothing to draw for a new label"
        raise ValueError(
            f"{dim!r} has {brief(unseen)}, which the fit has not seen; it knows {brief(old)}. "
            f"Correct the spelling, or {remedy}."
        )
    lookalikes = {_meaning(str(label).strip().casefold()): label for label in old} if unseen else {}
    for label in unseen:
        if (lookalike := lookalikes.get(_meaning(str(label).strip().casefold()))) is not None:
            warn_here(
                f"{label!r} is taken for a new {dim!r}, and not for {lookalike!r}. Spell them alike if they are one."
            )
    return unseen

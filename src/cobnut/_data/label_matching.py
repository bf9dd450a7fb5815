"""Finds labels among known levels that may be spelled otherwise: 7 and "7", "Bern " and "Bern", a day in any form."""

import contextlib
from dataclasses import replace
from typing import Any

import numpy as np

from cobnut._data.data_values import Values, brief, clean_label, locate
from cobnut._data.dates import DateSpelling, Moment, read_dates


def find_labels(labels: list[Any], levels: list[Any], dayfirst: bool | None = None) -> list[int | None]:
    """The position of each label in `levels`, or `None`. `dayfirst` is for dates that do not show their own order."""
    found = find_by_spelling(labels, levels)
    if None in found and (days := _moments(levels, dayfirst)) and (moments := _moments(labels, dayfirst)):
        # Midnight in a time zone matches the plain date, if the other list has no time zones.
        position = {_local_day(day): place for place, day in enumerate(days) if day}
        position |= {day: place for place, day in enumerate(days) if day}
        has_zones = any(day.time.tzinfo for day in days if day)
        for i, moment in enumerate(moments):
            if moment and found[i] is None:
                found[i] = position.get(moment if has_zones else _local_day(moment))
    return found


def find_by_spelling(labels: list[Any], levels: list[Any]) -> list[int | None]:
    # A file cannot say whether 7 is a number or a word, so a label also matches its spelling.
    position = {clean_label(str(x)): i for i, x in enumerate(levels)} | {x: i for i, x in enumerate(levels)}
    return [position.get(x, position.get(clean_label(str(x)))) for x in labels]


def reorder(name: str, values: Values, levels: list[Any]) -> Values:
    """Recode a factor so that its codes are positions in `levels`."""
    assert values.labels is not None
    unknown = -2
    table = [unknown if place is None else place for place in find_labels(values.labels, levels, values.dayfirst)]
    codes = np.asarray(np.array([*table, -1])[values.array])
    if (codes == unknown).any():
        index, place = locate(codes == unknown)
        raise ValueError(
            f"{name!r} has the label {values.labels[values.array[index]]!r}{place}, which is not in "
            f"coords[{name!r}] = {brief(levels)}. Add it there, or correct the data."
        )
    return replace(values, array=codes, labels=levels, alphabetical=False, given={})


def _moments(labels: list[Any], dayfirst: bool | None) -> list[Moment | None] | None:
    with contextlib.suppress(ValueError):
        return read_dates("", labels, DateSpelling(usually_dayfirst=lambda: dayfirst))[0]
    return None


def _local_day(moment: Moment) -> Moment:
    return Moment(moment.time.replace(tzinfo=None)) if moment.is_midnight else moment

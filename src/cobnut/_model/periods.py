"""Labels that name a time and no one day: months, quarters, weeks, weekdays, days of any year, and times of day.

They are put in order and keep their spelling, since 2010-11 may also be a season.
"""

import re
from collections.abc import Iterable
from typing import Any

from cobnut._model.time_words import CLOCK, DAY, GAP, MONTHS, NAME, WEEKDAYS, YEAR, clock_time, full_year, is_blank

_WITH_A_YEAR = (
    r"(?P<year>(?:1[5-9]|2[0-2])\d\d)(?:[-/]|[-/ ]?[hmqw])(?P<part>\d\d?)",
    r"(?P<part>0?[1-9]|1[0-2])[-/](?P<year>[12]\d{3})",
    r"[qw](?P<part>\d\d?)[-/ ]" + YEAR,
    r"(?:h|(?=\d[hq]))(?P<part>[1-4])(?:[hq] ?| )" + YEAR,
    NAME + GAP + YEAR,
    r"(?P<year>\d{4})" + GAP + NAME,
)
_DAYS_OF_ANY_YEAR = (NAME + r"\.?[- ]" + DAY, DAY + r"\.?[- ]" + NAME + r"\.?")


def period_keys(labels: list[Any]) -> list[tuple[Any, ...] | None]:
    """A key in the order of time for each label, and `None` for a blank. Empty unless all name times of one kind."""
    for keys in (_with_a_year, _months_or_days, _weekdays, _times_of_day):
        if found := keys(labels):
            return [(found[label], label) if label in found else None for label in labels]
    return []


def is_month_of_a_year(label: Any) -> bool:
    return any("name" in fields for fields in _matched([label], _WITH_A_YEAR).values())


def _matched(labels: list[Any], patterns: Iterable[str]) -> dict[Any, dict[str, str]]:
    """The groups of each label but the blanks, or nothing if one fits no pattern."""
    found = {}
    for label in (label for label in labels if not is_blank(label)):
        matches = (re.fullmatch(pattern, str(label)[:40].lower()) for pattern in patterns)
        if not (match := next((x for x in matches if x and x.groupdict().get("name", "may") in MONTHS), None)):
            return {}
        found[label] = match.groupdict("")
    return found


def _with_a_year(labels: list[Any]) -> dict[Any, Any]:
    found = _matched(labels, _WITH_A_YEAR)
    # The numbers in Jan 24 and Feb 24 are days, unless they are a few years in a row.
    days = {int(each["day"]) for each in _matched(labels, [NAME + r"\.? " + DAY]).values()}
    if days and max(days) <= 31 and not max(days) - min(days) < len(days) <= 12:
        return {}
    return {label: (full_year(x["year"]), int(x.get("part") or MONTHS[x["name"]])) for label, x in found.items()}


def _months_or_days(labels: list[Any]) -> dict[Any, Any]:
    found = _matched(labels, [NAME + r"\.?"]) or _matched(labels, _DAYS_OF_ANY_YEAR)
    months = _from_the_start({label: MONTHS[each["name"]] for label, each in found.items()}, 12)
    return {label: (months[label], int(each.get("day", 0))) for label, each in found.items()}


def _weekdays(labels: list[Any]) -> dict[Any, Any]:
    found = _matched(labels, [rf"(?P<weekday>{'|'.join(WEEKDAYS)})\.?"])
    return _from_the_start({label: WEEKDAYS[each["weekday"]] for label, each in found.items()}, 7)


def _times_of_day(labels: list[Any]) -> dict[Any, Any]:
    return {label: clock_time(each) for label, each in _matched(labels, [r"(?=\d\d?(?::| ?[ap]))" + CLOCK]).items()}


def _from_the_start(numbers: dict[Any, int], cycle: int) -> dict[Any, int]:
    """An unbroken run, such as November to February, starts where it does. Others start with January or Monday."""
    present = {number % cycle for number in numbers.values()}
    starts = [number for number in present if (number - 1) % cycle not in present]
    return {label: (number - (starts[0] if len(starts) == 1 else 1)) % cycle for label, number in numbers.items()}

"""Labels that name a time but not a date: months, quarters, weeks, weekdays, days with no year, and times of day.

They are put in order and keep their spelling, since 2010-11 may also be a season.
"""

import math
import re
from collections.abc import Iterable
from typing import Any

from cobnut._data.time_words import CLOCK, DAY, GAP, MONTHS, NAME, WEEKDAYS, YEAR, clock_time, full_year, is_blank

_WITH_A_YEAR = (
    r"(?P<year>(?:1[5-9]|2[0-2])\d\d)(?:[-/]|[-/ ]?[hmqw])(?P<part>\d\d?)",
    r"(?P<part>0?[1-9]|1[0-2])[-/](?P<year>[12]\d{3})",
    r"[qw](?P<part>\d\d?)[-/ ]" + YEAR,
    r"(?:h|(?=\d[hq]))(?P<part>[1-4])(?:[hq] ?| )" + YEAR,
    NAME + GAP + YEAR,
    r"(?P<year>\d{4})" + GAP + NAME,
)
_DAYS_OF_ANY_YEAR = (NAME + r"\.?[- ]" + DAY, DAY + r"\.?[- ]" + NAME + r"\.?")
_IN_NUMBERS = (r"(?P<first>\d\d?)/(?P<second>\d\d?)", r"(?P<first>\d\d?)\.(?P<second>\d\d?)(?P<stop>\.)")
_MONTH_LENGTHS = (31, 29, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31)
_DENOMINATORS = (2, 3, 4, 5, 6, 8, 10, 12, 16, 20)

Keys = list[tuple[Any, ...] | None]


def period_keys(labels: list[Any]) -> Keys:
    """A key in the order of time for each label, and `None` for a blank. Empty unless all name times of one kind."""
    for keys in (_with_a_year, _months_or_days, _weekdays, _times_of_day):
        if found := keys(labels):
            return _keys(labels, found)
    return []


def numbered_day_keys(labels: list[Any]) -> dict[bool, Keys]:
    """Sort keys for labels such as 9/30, for each value of `dayfirst` that they allow."""
    if not (found := _matched(labels, _IN_NUMBERS)):
        return {}
    pairs = {label: (int(each["first"]), int(each["second"])) for label, each in found.items()}
    has_stops = any("stop" in each for each in found.values())  # As in 30.9., where the day always comes first.
    seconds = {second for _, second in pairs.values()}
    months_come_first = all(1 <= first <= 12 < second for first, second in pairs.values())
    if months_come_first and max(seconds) <= 31 and _are_years(seconds):
        return {False: _keys(labels, {label: (year, month) for label, (month, year) in pairs.items()})}
    readings = {}
    for dayfirst in (True,) if has_stops else (True, False):
        days = {label: pair[::-1] if dayfirst else pair for label, pair in pairs.items()}
        if all(1 <= month <= 12 and 1 <= day <= _MONTH_LENGTHS[month - 1] for month, day in days.values()):
            months = _from_the_start({label: month for label, (month, _) in days.items()}, 12)
            readings[dayfirst] = _keys(labels, {label: (months[label], day) for label, (_, day) in days.items()})
    return readings


def fraction_keys(labels: list[Any]) -> Keys:
    """A key in the order of size for each label. Empty unless all are common fractions in their lowest terms."""
    found = _matched(labels, _IN_NUMBERS[:1])
    if not (found and all(map(_is_a_fraction, found.values()))):
        return []
    return _keys(labels, {label: int(each["first"]) / int(each["second"]) for label, each in found.items()})


def _is_a_fraction(fields: dict[str, str]) -> bool:
    above, below = int(fields["first"]), int(fields["second"])
    is_padded = "0" in (fields["first"][0], fields["second"][0])
    return not is_padded and math.gcd(above, below) == 1 and (above == below or above < below in _DENOMINATORS)


def _keys(labels: list[Any], found: dict[Any, Any]) -> Keys:
    return [(found[label], label) if label in found else None for label in labels]


def _are_years(numbers: set[int]) -> bool:
    """Whether the numbers in labels such as Jan 24 and Feb 24 are years and not days.

    They are if one is above 31, or if they are a few consecutive numbers other than the ends of months, 28 to 31.
    """
    return max(numbers) > 31 or (max(numbers) - min(numbers) < len(numbers) <= 12 and min(numbers) < 28)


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
    days = {int(each["day"]) for each in _matched(labels, [NAME + r"\.? " + DAY]).values()}
    if days and not _are_years(days):
        return {}
    return {label: (full_year(x["year"]), int(x.get("part") or MONTHS[x["name"]])) for label, x in found.items()}


def _months_or_days(labels: list[Any]) -> dict[Any, Any]:
    found = _matched(labels, [NAME + r"\.?"]) or _matched(labels, _DAYS_OF_ANY_YEAR)
    months = _from_the_start({label: MONTHS[each["name"]] for label, each in found.items()}, 12)
    return {label: (months[label], int(each.get("day", 0))) for label, each in found.items()}


def _weekdays(labels: list[Any]) -> dict[Any, Any]:
    found = {}
    for label in (label for label in labels if not is_blank(label)):
        if (word := str(label).lower().removesuffix(".")) not in WEEKDAYS:
            return {}
        found[label] = WEEKDAYS[word]
    return _from_the_start(found, 7)


def _times_of_day(labels: list[Any]) -> dict[Any, Any]:
    return {label: clock_time(each) for label, each in _matched(labels, [r"(?=\d\d?(?::| ?[ap]))" + CLOCK]).items()}


def _from_the_start(numbers: dict[Any, int], cycle: int) -> dict[Any, int]:
    """An unbroken run, such as November to February, starts where it does. Others start with January or Monday."""
    present = {number % cycle for number in numbers.values()}
    starts = [number for number in present if (number - 1) % cycle not in present]
    return {label: (number - (starts[0] if len(starts) == 1 else 1)) % cycle for label, number in numbers.items()}

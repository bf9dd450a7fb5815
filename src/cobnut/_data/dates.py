"""Labels that are dates: one spelling for each, and the order of time."""

import contextlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cobnut._data.data_values import Values, locate
from cobnut._data.periods import Keys, fraction_keys, is_month_of_a_year, numbered_day_keys, period_keys
from cobnut._data.time_words import (
    CLOCK,
    DAY,
    GAP,
    MONTHS,
    NAME,
    WEEKDAY,
    YEAR,
    ZONE,
    ZONES,
    clock_time,
    full_year,
    is_blank,
)

_TIME = rf"(?:(?:[t_:]|,? | at ){CLOCK}{ZONE})?"
_SPELLINGS = [
    re.compile(spelling)
    for spelling in (
        r"(?P<year>\d{4})[-/._年] ?(?P<month>\d\d?)[-/._月] ?(?P<day>\d\d?)[.日]?" + _TIME,
        WEEKDAY + r"(?P<first>\d\d?)(?P<mark>[-/.]) ?(?P<middle>\d\d?)(?P=mark) ?" + YEAR + _TIME,
        WEEKDAY + DAY + GAP + NAME + GAP + YEAR + _TIME,
        WEEKDAY + NAME + GAP + DAY + r"[-/., ]{1,2}" + YEAR + _TIME,
        WEEKDAY + NAME + GAP + DAY + _TIME + r" (?P<year>\d{4})",  # As C's ctime writes it.
        r"(?P<year>\d{4})" + GAP + NAME + GAP + DAY + _TIME,
    )
]
_ISO = re.compile(
    r"[1-9]\d{3}-\d\d-\d\d(?P<time>[ T]\d\d:\d\d:\d\d(?P<fraction>\.\d{1,6})?(?P<zone>Z|(?!-00:00)[-+]\d\d:\d\d)?)?",
    re.ASCII,
)
_DIGITS_ONLY = re.compile(r"(?P<year>\d{4})(?P<month>\d\d)(?P<day>\d\d)")
_CODE = re.compile(r"\d\d?([-.])\d\d?\1\d")  # If one label is like 1.2.9, then 1.2.10 is a code and no date.
_AS_TEXT = "or pass parse_dates=False to keep the labels as text."


class Moment(NamedTuple):
    time: datetime
    fraction: str = ""  # The digits after the second, of which a `datetime` would keep only six.

    @property
    def is_midnight(self) -> bool:
        return not (self.fraction or self.time.hour or self.time.minute or self.time.second)

    @property
    def universal(self) -> tuple[timedelta, str]:
        return self.time.replace(tzinfo=None) - datetime.min - (self.time.utcoffset() or timedelta()), self.fraction


@dataclass(frozen=True)
class DateSpelling:
    """What is known of one entry's dates before they are read."""

    dayfirst: bool | None = None  # As the user gave it.
    usually_dayfirst: Callable[[], bool | None] = lambda: None  # For an entry that does not show its own order.
    date_format: str | None = None
    required: bool = False  # The user has said that they are dates.


def in_time_order(name: str, values: Values, spelling: DateSpelling) -> Values:
    """A factor of dates, recoded in the order of time and with ISO labels. Any other is returned as it is."""
    labels = values.labels or []
    if values.alphabetical and not spelling.date_format and (iso := _respelled_at_once(labels)):
        given = {} if iso is labels and not values.given else dict(zip(iso, map(values.as_given, labels), strict=True))
        return replace(values, labels=iso, alphabetical=False, given=given)
    moments, dayfirst = read_dates(name, labels, spelling)
    keys: Sequence[Any]
    if moments is not None:
        _refuse_words(name, values, moments)
        keys, labels = [each and each.universal for each in moments], iso_labels(moments)
    elif readings := numbered_day_keys(labels):
        keys, dayfirst = _chosen_reading(name, readings, fraction_keys(labels), spelling)
    elif not (keys := period_keys(labels)):
        sample = _sample(labels)
        if 2 * sum(map(is_month_of_a_year, sample)) > len(sample):
            _refuse_words(name, values, [*map(is_month_of_a_year, labels)])
        return values
    kept = {key: code for code, key in enumerate(keys) if key is not None}
    position = {key: place for place, key in enumerate(sorted(kept))}
    codes = np.array([*(position.get(key, -1) for key in keys), -1])[values.array]
    given = {labels[code]: values.as_given(old) for code, old in enumerate(values.labels or [])}
    ordered = [labels[kept[key]] for key in position]
    return replace(values, array=np.asarray(codes), labels=ordered, alphabetical=False, given=given, dayfirst=dayfirst)


def _respelled_at_once(labels: list[Any]) -> list[str] | None:
    """What `iso_labels` gives, if all labels are ISO dates of one width and one offset. As text, those sort by time.

    Programs write timestamps so, and a million of them take twenty seconds to read one by one.
    """
    if not (labels and (first := _ISO.fullmatch(str(labels[0]))) and _are_mostly_dates(labels)):
        return None
    try:
        text, zone = "\n".join(labels) + "\n", first["zone"] or ""
        shape = text.encode().translate(bytes.maketrans(b"123456789", b"0" * 9))
        if shape != shape[: first.end() + 1] * len(labels) or text.count(zone + "\n") != len(labels):
            return None
        times = np.array([label[: -len(zone)] for label in labels] if zone else labels, "datetime64[us]")
    except (TypeError, ValueError):  # A label is not text, or there is no such day.
        return None
    if first["time"] and not zone and (times == times.astype("datetime64[D]")).all():
        return [label[:10] for label in labels]
    ending = "0" * (7 - len(first["fraction"]) if first["fraction"] else 0) + ("+00:00" if zone == "Z" else zone)
    spelled = text.replace("T", " ").replace(zone + "\n", ending + "\n").replace(".000000", "")
    return labels if spelled == text else spelled.splitlines()


def _chosen_reading(
    name: str, readings: dict[bool, Keys], fractions: Keys, spelling: DateSpelling
) -> tuple[Keys, bool | None]:
    """Chooses between day first, month first and any reading as `fractions`, for days without a year.

    Such labels keep their spelling, so no choice is needed if all readings put them in the same order.
    """
    if fractions and spelling.dayfirst is None:
        if disputed := _disputed([fractions, *readings.values()]):
            raise ValueError(
                f"{name!r} has {disputed[0]!r}, which may be a fraction or a day, and the order of its labels depends "
                f"on that. For days, pass dayfirst=True or dayfirst=False to cn.Data. For fractions, list them in "
                f"order in coords={{{name!r}: [...]}}, {_AS_TEXT}"
            )
        return fractions, None
    if len(readings) == 1:
        return next((keys, dayfirst) for dayfirst, keys in readings.items())
    if not (disputed := _disputed(list(readings.values()))):
        return readings[False], None
    if (dayfirst := spelling.usually_dayfirst() if spelling.dayfirst is None else spelling.dayfirst) is None:
        raise _day_or_month(name, disputed[0])
    return readings[dayfirst], dayfirst


def _disputed(readings: list[Keys]) -> list[Any]:
    """The labels whose place in the order depends on the reading."""
    orders = [[label for _, label in sorted(filter(None, keys))] for keys in readings]
    return [labels[0] for labels in zip(*orders, strict=True) if len(set(labels)) > 1]


def _day_or_month(name: str, label: Any) -> ValueError:
    return ValueError(
        f"{name!r} has the date {label!r}, and nothing in the data tells the day from the month. "
        f"Pass dayfirst=True or dayfirst=False to cn.Data, {_AS_TEXT}"
    )


def _refuse_words(name: str, values: Values, times: Sequence[Any]) -> None:
    """Raises for the first label that is neither a time nor a blank."""
    for code, label in enumerate(values.labels or []):
        if not times[code] and not is_blank(label):
            raise ValueError(
                f"{name!r} holds dates, but has {label!r:.60}{locate(values.array == code)[1]}. Correct it or "
                f"leave it blank, give the spelling with dayfirst= or date_format=, {_AS_TEXT}"
            )


def read_dates(name: str, labels: list[Any], spelling: DateSpelling) -> tuple[list[Moment | None] | None, bool | None]:
    """Each label's moment, or `None` unless at least half are dates; and whether the day came first, if that arose."""
    date_format = None if spelling.date_format in ("mixed", "ISO8601") else spelling.date_format
    if date_format and any(_in_format(label, date_format) for label in _sample(labels)):
        return [_in_format(label, date_format) or _moment(_fields(label)) for label in labels], None
    if not (spelling.required or _are_mostly_dates(labels)):
        return None, None
    fields = [_fields(label, spelling.required) for label in labels]
    _check_years(name, labels, fields, spelling)
    dayfirst = spelling.dayfirst
    ambiguous = [label for label, each in zip(labels, fields, strict=True) if each and _is_ambiguous(each)]
    if dayfirst is None and (shown := _orders(labels, fields)):
        if len(shown) > 1:
            raise ValueError(
                f"{name!r} has {shown[True]!r}, with the day first, and {shown[False]!r}, with the month first. "
                f"Spell them alike, {_AS_TEXT}"
            )
        dayfirst = next(iter(shown))
    if dayfirst is None and ambiguous and (dayfirst := spelling.usually_dayfirst()) is None:
        raise _day_or_month(name, ambiguous[0])
    return [_moment(each, dayfirst) for each in fields], dayfirst


def are_times(labels: list[Any]) -> bool:
    """Whether `in_time_order` takes the labels for times, among which NA is a blank."""
    return _are_mostly_dates(labels) or bool(numbered_day_keys(labels) or period_keys(labels))


def orders_shown(labels: list[Any]) -> dict[bool, Any]:
    """For each value of `dayfirst` that some date needs, one such date."""
    return _orders(labels, [*map(_fields, labels)]) if _are_mostly_dates(labels) else {}


def _orders(labels: list[Any], fields: list[dict[str, str] | None]) -> dict[bool, Any]:
    shown: dict[bool, Any] = {}
    for label, each in zip(labels, fields, strict=True):
        if each and "first" in each:
            first, middle = int(each["first"]), int(each["middle"])
            if min(first, middle) <= 12 < max(first, middle):
                shown.setdefault(first > 12, label)
    return shown


def iso_labels(moments: list[Moment | None]) -> list[Any]:
    """2024-01-05 if all are whole days, and else 2024-01-05 09:30:00, with any fraction and offset."""
    if all(each.is_midnight and not each.time.tzinfo for each in moments if each):
        return [each and each.time.date().isoformat() for each in moments]

    def spelled(moment: Moment) -> str:
        text = moment.time.isoformat(" ")
        return f"{text[:19]}.{moment.fraction:0<6}{text[19:]}" if moment.fraction else text

    return [each and spelled(each) for each in moments]


def _sample(labels: list[Any]) -> list[Any]:
    """About a hundred labels. They are enough to recognise dates, so a million identifiers cost nothing."""
    return [label for label in labels[:: len(labels) // 100 + 1] if not is_blank(label)]


def _are_mostly_dates(labels: list[Any]) -> bool:
    sample = _sample(labels)
    if any(_CODE.fullmatch(str(label)) for label in sample):
        return False
    could_be = [_moment(fields, True) or _moment(fields, False) for fields in map(_fields, sample)]
    # An identifier such as 1001-01-15 is no date.
    return 2 * sum(1500 <= each.time.year < 2300 for each in could_be if each) >= len(sample) > 0


def _fields(label: Any, digits_only: bool = False) -> dict[str, str] | None:
    if len(text := str(label)) < 80:
        text = " ".join(text.lower().split())
        for spelling in [*_SPELLINGS, _DIGITS_ONLY] if digits_only else _SPELLINGS:
            if (match := spelling.fullmatch(text)) and match.groupdict().get("name", "may") in MONTHS:
                return match.groupdict("")
    return None


def _is_ambiguous(fields: dict[str, str]) -> bool:
    return "first" in fields and int(fields["first"]) != int(fields["middle"])


def _check_years(name: str, labels: list[Any], fields: list[dict[str, str] | None], spelling: DateSpelling) -> None:
    short = [(label, each) for label, each in zip(labels, fields, strict=True) if each and len(each["year"]) == 2]
    years = [full_year(each["year"]) for _, each in short]
    if years and max(years) - min(years) > 50:
        raise ValueError(
            f"{name!r} has {short[years.index(max(years))][0]!r} and {short[years.index(min(years))][0]!r}, whose "
            f"centuries are unclear. Write the years in full, {_AS_TEXT}"
        )
    dashed = [label for label, each in short if each.get("mark") == "-" and len(each["first"]) == 2]
    if dashed and len(dashed) == len(short) and spelling.dayfirst is None:
        raise ValueError(
            f"{name!r} has the date {dashed[0]!r}, whose year may come first or last. Pass date_format='%y-%m-%d', "
            f"dayfirst=True or dayfirst=False to cn.Data, {_AS_TEXT}"
        )


def _moment(fields: dict[str, str] | None, dayfirst: bool | None = None) -> Moment | None:
    """`None` if there is no such day or time."""
    if not fields:
        return None
    if "first" in fields:
        day, month = (fields["first"], fields["middle"]) if dayfirst else (fields["middle"], fields["first"])
    else:
        day, month = fields["day"], fields.get("month") or str(MONTHS[fields["name"]])
    (hour, minute, second), zone = clock_time(fields), fields.get("zone", "")
    zone = f"{ZONES[zone]:+03}" if zone in ZONES else zone
    with contextlib.suppress(ValueError):
        text = f"{full_year(fields['year']):04}-{month:0>2}-{day:0>2}T{hour:02}:{minute:02}:{second:02}{zone}"
        return Moment(datetime.fromisoformat(text), fields.get("fraction", "").rstrip("0"))
    return None


def _in_format(label: Any, date_format: str) -> Moment | None:
    time = pd.to_datetime(str(label), format=date_format, errors="coerce")
    return None if pd.isna(time) else _moment(_fields(time))

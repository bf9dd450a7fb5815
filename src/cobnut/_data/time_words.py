"""The parts of a date or a time, as people write them. Patterns are for text in lower case."""

from typing import Any

from cobnut._data.data_values import MISSING

# In English, German, French, Spanish, Italian, Portuguese and Dutch.
_MONTH_NAMES = (
    "january januar jänner janvier enero gennaio janeiro januari",
    "february februar février febrero febbraio fevereiro februari",
    "march märz mrz mars marzo março maart mrt",
    "april avril abril aprile",
    "may mai mayo maggio maio mei",
    "june juni juin junio giugno junho",
    "july juli juillet julio luglio julho",
    "august août agosto augustus",
    "september septembre septiembre settembre setembro",
    "october oktober octobre octubre ottobre outubro",
    "november novembre noviembre novembro",
    "december dezember décembre diciembre dicembre dezembro",
)
_WEEKDAY_NAMES = (
    "monday montag lundi lunes lunedì segunda segunda-feira maandag",
    "tuesday dienstag mardi martes martedì terça terça-feira dinsdag",
    "wednesday mittwoch mercredi miércoles mercoledì quarta quarta-feira woensdag",
    "thursday thurs donnerstag jeudi jueves giovedì quinta quinta-feira donderdag",
    "friday freitag vendredi viernes venerdì sexta sexta-feira vrijdag",
    "saturday samstag samedi sábado sabato zaterdag",
    "sunday sonntag dimanche domingo domenica zondag",
)


def _numbered(spellings: tuple[str, ...], *lengths: int | None) -> dict[str, int]:
    return {name[:n]: number for number, names in enumerate(spellings, 1) for name in names.split() for n in lengths}


MONTHS, WEEKDAYS = _numbered(_MONTH_NAMES, 3, 4, None), _numbered(_WEEKDAY_NAMES, 3, 4, None)
# Hours from UTC. The American names are those of RFC 2822.
ZONES = {"z": 0, "utc": 0, "gmt": 0, "bst": 1, "cet": 1, "cest": 2, "edt": -4, "est": -5, "cdt": -5, "cst": -6}
ZONES |= {"mdt": -6, "mst": -7, "pdt": -7, "pst": -8}

NAME = r"(?P<name>[^\W\d_]{3,10})"
DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th|er)?"
YEAR = r"'?(?P<year>\d{4}|\d\d)"
GAP = r"(?: of | de |[-/., ]{0,2})"
WEEKDAY = rf"(?:(?:{'|'.join(_numbered(_WEEKDAY_NAMES, 2, 3, 4, None))})\.?,? )??"
CLOCK = (
    r"(?P<hour>\d\d?)(?:[:.h](?P<minute>\d\d)(?:[:.](?P<second>\d\d)(?:[.,](?P<fraction>\d{1,9}))?)?|(?= ?[ap]))"
    r" ?(?:(?P<half>[ap])\.?m\.?)?"
)
ZONE = rf" ?(?P<zone>{'|'.join(ZONES)}|[-+]\d\d(?::?\d\d)?)?"


def is_blank(label: Any) -> bool:
    return str(label).lower() in MISSING or label == "NaT"


def full_year(digits: str) -> int:
    """Two digits mean 1969 to 2068, as in POSIX."""
    return int(digits) if len(digits) == 4 else 1969 + (int(digits) - 69) % 100


def clock_time(fields: dict[str, str]) -> tuple[int, int, int]:
    """The hour, the minute and the second, from the groups of `CLOCK`."""
    hour, minute, second = (int(fields.get(part) or 0) for part in ("hour", "minute", "second"))
    return hour % 12 + 12 * (half == "p") if (half := fields.get("half")) else hour, minute, second

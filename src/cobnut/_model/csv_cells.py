"""What the text of a CSV column means: numbers, booleans or labels."""

import re
import unicodedata
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from cobnut._model.data_values import Unparsed, locate

MISSING = frozenset({"na", "n/a", "#n/a", "<na>", "nan", "-nan", "null", "none"})

_INTEGER = re.compile(r"[-+]?[0-9]+")
_NUMBER = re.compile(r"[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|inf|infinity)", re.IGNORECASE)
# Numbers dressed for reading: 1,200.50, 12%, $3, (4). They must not pass for labels.
_DRESSED = re.compile(r"[-+(]?[$€£]?\s?-?\d+([.,'\u2019\s]\d{3})*([.,]\d+)?([eE][-+]?\d+)?\s?[%$€£)]?")
# The mark in 1.200 or 1,200 may be a decimal mark or may group thousands.
_TWO_READINGS = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_FRACTION = re.compile(r"[-+]?[0-9]*([.,])[0-9]+([eE][-+]?[0-9]+)?")


def looks_numeric(cell: str) -> bool:
    """Whether a person would read the cell as a number, in any convention."""
    return bool(_NUMBER.fullmatch(cell) or _DRESSED.fullmatch(cell))


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """The marks that these cells use in a way that only a decimal mark is used."""
    return {m[1] for cell in cells if (m := _FRACTION.fullmatch(cell)) and not _TWO_READINGS.fullmatch(cell)}


@dataclass(frozen=True)
class Spelling:
    """How a file spells its values. The sets of words are in lower case."""

    decimal: str | None  # as the user gave it
    usual_decimal: str | None  # as the file suggests, for a column that does not show its own
    thousands: str | None
    missing: frozenset[str]
    truth: dict[str, bool]


@dataclass
class TextColumn(Unparsed):
    """A column as the file spells it. Each distinct cell is interpreted once."""

    cells: np.ndarray
    spelling: Spelling
    _parsed: dict[bool, Any] = field(default_factory=dict)

    def parse(self, name: str, factor: bool) -> Any:
        if factor not in self._parsed:
            rows, distinct = pd.factorize(self.cells, use_na_sentinel=False)
            words = [cell.strip() if isinstance(cell, str) else "" for cell in distinct]
            self._parsed[factor] = self._interpret(name, words, rows, factor)[rows]
        return self._parsed[factor]

    def _interpret(self, name: str, words: list[str], rows: np.ndarray, factor: bool) -> np.ndarray:
        """The value of each distinct word. NA is a blank among numbers, but a label among labels."""
        present = np.array([bool(w) and w.lower() not in self.spelling.missing for w in words], dtype=bool)
        filled = [word for word, keep in zip(words, present, strict=True) if keep]
        if filled and all(word.lower() in self.spelling.truth for word in filled):
            return _with_blanks(np.array([self.spelling.truth[w.lower()] for w in filled]), present, factor)
        numbers, culprit = self._numbers(filled)
        if numbers is not None and (not factor or _same_labels(filled, numbers)):
            return _with_blanks(numbers, present, factor)
        if not factor and 2 * sum(map(looks_numeric, filled)) >= len(filled):
            _, place = locate(np.array([word == culprit for word in words])[rows])
            raise ValueError(f"Column {name!r} has {culprit!r}{place}, {_advice(name, culprit)}")
        labels = [unicodedata.normalize("NFC", word) for word in words]
        if not factor:
            _warn_of_twins(name, labels)
        return np.array(labels, dtype=object)

    def _numbers(self, words: list[str]) -> tuple[np.ndarray | None, str]:
        """The words as numbers, or else the first that is not clearly one."""
        spelling = self.spelling
        mark = spelling.decimal
        if mark is None:
            shown = next(filter(None, (decimal_marks([word]) for word in words)), None)
            mark = shown.pop() if shown else spelling.usual_decimal
        # The mark that is not in use becomes a character that no number has.
        changes = {"\u2212": "-", ".": "?"} | ({mark: "."} if mark else {})
        changes |= {spelling.thousands: ""} if spelling.thousands else {}
        table = str.maketrans(changes)
        plain = [word.translate(table) for word in words]
        for word, number in zip(words, plain, strict=True):
            if not _NUMBER.fullmatch(number) or not _groups_by_three(word, spelling.thousands):
                return None, word
        if plain and all(map(_INTEGER.fullmatch, plain)):
            integers = list(map(int, plain))
            if max(map(abs, integers)) < 2**63:
                return np.array(integers, dtype=np.int64), ""
        return np.array(list(map(float, plain))), ""


def _warn_of_twins(name: str, labels: list[str]) -> None:
    """Bern and BERN are probably one group, but the genotypes AA and Aa are two, so neither is merged."""
    seen: dict[str, str] = {}
    for label in filter(None, labels):
        twin = seen.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip("."), label)
        if twin != label:
            warnings.warn(
                f"Column {name!r} has both {twin!r} and {label!r}, which are separate levels. "
                f"Spell them alike, or pass factors=[{name!r}] if they do differ.",
                stacklevel=2,
            )
            return


def _groups_by_three(word: str, thousands: str | None) -> bool:
    """False for 1.5 under thousands='.', which would otherwise be read as 15."""
    if not thousands or thousands not in word:
        return True
    return re.search(re.escape(thousands) + r"[0-9]{3}(?![0-9])", word) is not None


def _with_blanks(values: np.ndarray, present: np.ndarray, factor: bool) -> np.ndarray:
    if present.all():
        return values
    # Labels stay objects, since a float would round a long identifier.
    padded = np.full(len(present), np.nan, dtype=object if factor else np.float64)
    padded[present] = values
    return padded


def _same_labels(words: list[str], numbers: np.ndarray) -> bool:
    """Whether numbers can stand for the labels: not for 007, nor for 1.1 beside 1.10."""
    rounded = numbers.dtype.kind == "f" and (np.abs(numbers) >= 2**53).any()
    padded = any(re.match(r"0[0-9]", word) for word in words)
    return not rounded and not padded and len(set(words)) == len(np.unique(numbers))


def _advice(name: str, word: str) -> str:
    as_labels = f"pass factors=[{name!r}] if the column holds labels."
    if _TWO_READINGS.fullmatch(word):
        mark, other = (".", ",") if "." in word else (",", ".")
        return (
            f"which has two readings. Pass decimal={mark!r} if it is a fraction, or "
            f"thousands={mark!r} with decimal={other!r} if it is a whole number."
        )
    if looks_numeric(word):
        return (
            "which is not a plain number, or is spelled unlike the others. Give the marks with decimal= "
            f"and thousands=, remove any unit or symbol, or {as_labels}"
        )
    return (
        f"which is not a number. Correct it, pass na_values=[{word!r}] if it marks a blank, use "
        f"skiprows= or skipfooter= if its row is not data, or {as_labels}"
    )

"""What the text of a CSV column means: numbers, booleans or labels."""

import re
import unicodedata
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import compress, islice
from typing import Any

import numpy as np
import pandas as pd

from cobnut._model.data_values import MAX_DIGITS, MISSING, Unparsed, clean_label, encode, locate

_INTEGER = re.compile(r"[-+]?[0-9]+")
_NUMBER = re.compile(r"[-+]?(([0-9]++\.?+[0-9]*+|\.[0-9]+)(e[-+]?[0-9]+)?|inf|infinity)", re.IGNORECASE)
# Numbers dressed for reading: 1,200.50, 12%, $3, (4). They must not pass for labels.
_DRESSED = re.compile(r"[-+(]?[$€£]?\s?-?\d++([.,'\u2019\s]\d{3})*([.,]\d++)?([eE][-+]?\d++)?\s?[%$€£)]?")
# The mark in 1.200 or 1,200 may be a decimal mark or may group thousands.
_TWO_READINGS = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_FRACTION = re.compile(r"[-+]?[0-9]*+([.,])[0-9]++([eE][-+]?[0-9]++)?")
_TOO_LONG = re.compile(rf"[-+.,0-9]{{{MAX_DIGITS + 1}}}")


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

    def are_numbers(self, cells: Iterable[str]) -> bool:
        words = (word for cell in cells if (word := cell.strip()) and word.lower() not in self.missing)
        return all(looks_numeric(word) and not _TOO_LONG.match(word) for word in words)


def file_spelling(cells: Iterable[str], sep: str | None, options: dict[str, Any]) -> Spelling:
    """From the options, and the cells of the first rows."""
    thousands = options.get("thousands")
    decimal = options.get("decimal", {".": ",", ",": "."}.get(thousands or ""))
    if len(marks := decimal_marks(cells)) == 1:
        usual = marks.pop()
    elif sep == ";":
        usual = None if marks else ","
    else:
        usual = None if sep in ("\t", "|") else "."
    truth = {"true": True, "false": False}
    truth |= {word.lower(): True for word in options.get("true_values") or ()}
    truth |= {word.lower(): False for word in options.get("false_values") or ()}
    use_missing = options.get("keep_default_na", True) and options.get("na_filter", True)
    return Spelling(decimal, usual, thousands, MISSING if use_missing else frozenset(), truth)


@dataclass
class TextColumn(Unparsed):
    """A column of a CSV file. Unless pandas found plain numbers in it, each distinct cell is interpreted once."""

    file: Any  # The `CsvFile`, which can give the column again as text.
    name: Any
    cells: np.ndarray  # As pandas read them.
    spelling: Spelling
    _parsed: dict[bool, Any] = field(default_factory=dict)

    def parse(self, name: str, factor: bool) -> Any:
        # pandas also makes infinity of a number with too many digits.
        if not factor and self.cells.dtype.kind in "if" and not np.isinf(self.cells).any():
            return self.cells
        if factor not in self._parsed:
            self._parsed[factor] = self.interpret(name, *self.words(), factor)
        return self._parsed[factor]

    def words(self) -> tuple[np.ndarray, list[str]]:
        """The distinct cells, and for each row its position among them. A blank is the empty word."""
        is_text = pd.api.types.infer_dtype(self.cells) == "string" and self.file.is_text[self.name]
        rows, words = _distinct(self.cells if is_text else self.file.cells(self.name))
        markers = [word for word in words if len(word) < 5 and word.lower() in self.spelling.missing]
        # R quotes every label, and so tells NA from "NA". Other programs quote only what they must.
        plain = (word for word in words if word and word not in markers and not re.search(r'[\t\n",;|]', word))
        if markers and all(map(self.file.quotes, [*islice(plain, 5)] or [str(self.name)])):
            if any(map(self.file.quotes, markers)):
                return _distinct(self.file.cells_without_bare(self.name, markers))
            return rows, ["" if word in markers else word for word in words]
        return rows, words

    def interpret(self, name: str, rows: np.ndarray, words: list[str], factor: bool) -> Any:
        """NA is a blank among numbers and among yes and no, but a label among other labels."""
        present = np.array([bool(w) and w.lower() not in self.spelling.missing for w in words], dtype=bool)
        filled = list(compress(words, present))
        if filled and all(word.lower() in self.spelling.truth for word in filled):
            return _with_blanks(np.array([self.spelling.truth[w.lower()] for w in filled]), present, factor)[rows]
        numbers, culprit = self._numbers(filled)
        if numbers is not None and (not factor or _same_labels(filled, numbers)):
            return _with_blanks(numbers, present, factor)[rows]
        if not factor and 2 * sum(map(looks_numeric, filled)) >= len(filled):
            _, place = locate(np.array([word == culprit for word in words])[rows])
            raise ValueError(f"Column {name!r} has {culprit[:40]!r}{place}, {_advice(name, culprit)}")
        if len(filled) < 9 and {word.lower() for word in filled} == {"yes", "no"}:
            words = [word if keep or word.lower() == "none" else "" for word, keep in zip(words, present, strict=True)]
        values = encode(rows, words)
        if not factor:
            _warn_of_twins(name, words)
        return values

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
        plain = []
        for word in words:
            plain.append(word.translate(table))
            if _TOO_LONG.match(word) or not (
                _NUMBER.fullmatch(plain[-1]) and _groups_by_three(word, spelling.thousands)
            ):
                return None, word
        if plain and all(map(_INTEGER.fullmatch, plain)):
            integers = list(map(int, plain))
            if max(map(abs, integers)) < 2**63:
                return np.array(integers, dtype=np.int64), ""
        return np.array(list(map(float, plain))), ""


def _distinct(cells: np.ndarray) -> tuple[np.ndarray, list[str]]:
    rows, distinct = pd.factorize(cells)
    return rows, [*map(clean_label, distinct), ""]  # A blank has the code -1.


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
    if _TOO_LONG.match(word):
        return f"which runs to {len(word):,} characters. A number has at most {MAX_DIGITS}. Correct it, or {as_labels}"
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
        f"which is not a number. Correct it, pass na_values=[{word[:40]!r}] if it marks a blank, use "
        f"skiprows= or skipfooter= if its row is not data, or {as_labels}"
    )

"""What the text of a CSV column means, where pandas found no plain numbers in it: numbers, booleans or labels."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import compress, islice
from typing import Any

import numpy as np
import pandas as pd

from cobnut._data.data_values import MAX_DIGITS, MISSING, Unparsed, Values, clean_labels, encode, locate
from cobnut._support.source_lines import warn_here

_NUMBER = re.compile(r"[-+]?(([0-9]++\.?+[0-9]*+|\.[0-9]++)(e[-+]?[0-9]++)?|inf|infinity)", re.IGNORECASE)
# Numbers formatted for reading: 1,200.50, 12%, $3, (4). They must not pass for labels.
_FORMATTED = re.compile(r"[-+(\u2212]?[$€£]?\s?-?\d++([.,'\u2019\s]\d{3})*([.,]\d++)?([eE][-+]?\d++)?\s?[%$€£)]?")
# The mark in 1.200 or 1,200 may be a decimal mark or may group thousands.
_AMBIGUOUS = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_FRACTION = re.compile(r"[-+\u2212]?[0-9]*+([.,])[0-9]++([eE][-+]?[0-9]++)?")
_TOO_LONG = re.compile(rf"[-+.,0-9]{{{MAX_DIGITS + 1}}}")
_ANSWERS = {"yes", "no", "y", "n", "true", "false", "t", "f"}
_ALSO_NAMES = {"NO", "N", "F"}  # If these are the only answers, they may be codes, and NA Namibia or sodium.
_NAMES = {"None", "none", "NONE", "Na", "Nan"}  # Among labels these are ordinary words.
# The words for a blank, as programs spell them.
_USUAL_SPELLINGS = {form for x in MISSING for form in (x, x.upper(), x.title(), x.replace("nan", "NaN"))}
# Other marks that pandas, databases and spreadsheets write where they have no value.
_NO_VALUE = {"NaT", "\\N", "(null)", "#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"}
# People and statistical offices write signs. Beside a plus, though, a minus is a label.
_MINUSES = {"-", "--", "---", "\u2013", "\u2014", "\u2212"}
_SIGNS = {"?", "??", "???", ".", "..", "...", "\u2026", ":"}
_ABBREVIATIONS = {"n.a.", "N.A.", "N.a.", "n.a", "N.A", "n. a.", "N. A.", "N/a", "#NA"}
_MARKS = _NO_VALUE | _SIGNS | _ABBREVIATIONS
# The countries of ISO 3166, the other codes that the EU uses, and the continents. Among these, NA is a place too.
_PLACES = (
    "AD AE AF AG AI AL AM AN AO AQ AR AS AT AU AW AX AZ BA BB BD BE BF BG BH BI BJ BL BM BN BO BQ BR BS BT BV BW BY "
    "BZ CA CC CD CF CG CH CI CK CL CM CN CO CR CU CV CW CX CY CZ DE DJ DK DM DO DZ EC EE EG EH EL ER ES ET EU FI FJ "
    "FK FM FO FR GA GB GD GE GF GG GH GI GL GM GN GP GQ GR GS GT GU GW GY HK HM HN HR HT HU ID IE IL IM IN IO IQ IR "
    "IS IT JE JM JO JP KE KG KH KI KM KN KP KR KW KY KZ LA LB LC LI LK LR LS LT LU LV LY MA MC MD ME MF MG MH MK ML "
    "MM MN MO MP MQ MR MS MT MU MV MW MX MY MZ NA NC NE NF NG NI NL NO NP NR NU NZ OC OM PA PE PF PG PH PK PL PM PN "
    "PR PS PT PW PY QA RE RO RS RU RW SA SB SC SD SE SG SH SI SJ SK SL SM SN SO SR SS ST SV SX SY SZ TC TD TF TG TH "
    "TJ TK TL TM TN TO TR TT TV TW TZ UA UG UK UM US UY UZ VA VC VE VG VI VN VU WF WS XK YE YT ZA ZM ZW "
)


def looks_numeric(cell: str) -> bool:
    """Whether a person would read the cell as a number, in any convention."""
    return bool(_NUMBER.fullmatch(cell) or _FORMATTED.fullmatch(cell) or _TOO_LONG.match(cell))


def _are_mostly_numbers(words: Sequence[Any]) -> bool:
    sample = words[:: len(words) // 1000 + 1]
    return 2 * sum(looks_numeric(str(each)) for each in sample) >= len(sample)


def _decimal_marks(cells: Iterable[str]) -> Iterable[str]:
    """The decimal mark of each cell in which it cannot be a thousands separator."""
    return (m[1] for cell in cells if (m := _FRACTION.fullmatch(cell)) and not _AMBIGUOUS.fullmatch(cell))


class Spelling:
    """How a file spells its values, from the options and the cells of its first rows. Words are in lower case."""

    def __init__(self, options: dict[str, Any], cells: Iterable[str]) -> None:
        self.thousands: str | None = options.get("thousands")
        self.given_decimal: str | None = options.get("decimal", {".": ",", ",": "."}.get(self.thousands or ""))
        marks = set(_decimal_marks(cells))
        usual = {";": None if marks else ",", "\t": None, "|": None}.get(options["sep"], ".")
        self.decimal = self.given_decimal or (marks.pop() if len(marks) == 1 else usual)
        # Finds a mark that groups no thousands, as in 1.5, which must not become 15.
        self.stray_mark = self.thousands and rf"{re.escape(self.thousands)}(?<=\d.)(?!\d{{3}}(?!\d))\d"
        self.missing = MISSING if options.get("keep_default_na", True) and options.get("na_filter", True) else set()
        self.markers = _USUAL_SPELLINGS if self.missing else set()
        self.truth = {word.lower(): True for word in ["true", *(options.get("true_values") or ())]}
        self.truth |= {word.lower(): False for word in ["false", *(options.get("false_values") or ())]}

    def is_filled(self, word: str) -> bool:
        return bool(word) and word.lower() not in self.missing

    def interpret(self, name: str, rows: np.ndarray, words: list[str], factor: bool) -> Any:
        """The value of `words[rows]`. NA is a blank among numbers and among yes and no, but else a label."""
        is_blank = map({"", *self.missing}.__contains__, map(str.lower, words))
        present = ~np.fromiter(is_blank, bool, len(words))
        filled = list(compress(words, present.tolist()))
        sample = filled[:: len(filled) // 1000 + 1]
        if filled and all(word.lower() in self.truth for word in filled):
            return _with_blanks([self.truth[word.lower()] for word in filled], present, factor)[rows]
        if _are_mostly_numbers(filled):
            if isinstance(found := self._numbers(filled), str) and not factor:
                _, place = locate(np.array([word == found for word in words])[rows])
                raise ValueError(f"Column {name!r} has {found[:40]!r}{place}, {_advice(name, found)}")
            if not isinstance(found, str) and (not factor or _same_labels(filled, found)):
                return _with_blanks(found, present, factor)[rows]
            if not isinstance(found, str):  # Codes such as 007 keep their spelling.
                return encode(rows, [word if self.is_filled(word) else "" for word in words])
        if {word.lower() for word in sample} <= _ANSWERS and not set(sample) <= _ALSO_NAMES:
            words = [word if self.is_filled(word) or word.lower() == "none" else "" for word in words]
        if not factor:
            _warn_of_near_duplicates(name, words)
        return self._in_numeric_order(encode(rows, words)) if factor else encode(rows, words)

    def _in_numeric_order(self, factor: Values) -> Values:
        """Numbers among which a mark such as ? stays a label keep their order, and the marks come last."""
        labels = factor.labels or []
        marks = sorted((_MARKS | _MINUSES | _USUAL_SPELLINGS).intersection(labels))
        others = [label for label in labels if label not in marks] if marks else []
        if len(others) < 2 or isinstance(numbers := self._numbers(others), str):
            return factor
        ordered = [*(others[place] for place in np.argsort(numbers, kind="stable")), *marks]
        return encode(np.append(pd.Index(ordered).get_indexer(pd.Index(labels)), -1)[factor.array], ordered, sort=False)

    def _numbers(self, words: list[str]) -> np.ndarray | str:
        """The words as numbers, or else the first that is not clearly one."""
        mark = self.given_decimal or next(iter(_decimal_marks(words)), self.decimal)
        # The mark that is not in use becomes a character that no number has.
        changes = {"\u2212": "-", ".": "?"} | ({mark: "."} if mark else {})
        table = str.maketrans(changes | ({self.thousands: ""} if self.thousands else {}))
        plain = [word.translate(table) for word in words]
        for word, number in zip(words, plain, strict=True):
            is_misgrouped = self.stray_mark and re.search(self.stray_mark, word)
            if len(word) > MAX_DIGITS or is_misgrouped or not _NUMBER.fullmatch(number):
                return word
        is_whole = plain and all(each.lstrip("+-").isdigit() and abs(int(each)) < 2**63 for each in plain)
        return np.array([*map(int if is_whole else float, plain)])


class TextColumn(Unparsed):
    """A column of a `CsvFile`. Unless pandas found plain numbers in it, each distinct cell is interpreted once."""

    def __init__(self, file: Any, cells: pd.Series, factorized: tuple[np.ndarray, pd.Index] | None) -> None:
        self.file, self._cells, self._factorized, self._parsed = file, cells, factorized, dict[bool, Any]()

    def __len__(self) -> int:
        return len(self._cells)

    def parse(self, name: str, factor: bool) -> Any:
        is_number = self.file.trusts_numbers and self._cells.dtype.kind in "bif"
        if is_number and not factor and not np.isinf(self._cells).any():  # pandas makes infinity of too many digits.
            return self._cells.to_numpy()
        if factor not in self._parsed:
            self._parsed[factor] = self.file.spelling.interpret(name, *self.words(), factor)
        return self._parsed[factor]

    def refuse_blank_marker(self, name: str, labels: list[Any], is_factor: bool, levels: Sequence[Any] = ()) -> None:
        """Refuses a label such as NA or ?, since many programs and people write a blank that way.

        `factors=` settles that it is a label, except among numbers, which need that option anyway. `levels` are known
        to be labels, as those of a fit are.
        """
        if not self.file.spelling.missing:
            return
        markers = (_USUAL_SPELLINGS | _MARKS) - (_NAMES - self.file.blanks_of_numbers)
        markers |= set() if "+" in labels or "+" in levels else _MINUSES
        if not (found := sorted(markers.intersection(labels).difference(levels))):
            return
        others = [label for label in (*labels, *levels) if label not in found]
        if others and _are_mostly_numbers(others):
            as_label = f"list the labels in coords={{{name!r}: [...]}}"
        elif is_factor:
            return
        else:
            as_label, places = f"factors=[{name!r}]", _PLACES.split()
            if {str(label).upper() for label in others}.issubset(places):
                found = [word for word in found if word.upper() not in places]
            found = [word for word in found if not self._is_text_by_its_quotes(word)]
        if found:
            raise ValueError(
                f"Column {name!r} has {found[0]!r} among its labels, which may mark a blank. Pass na_values="
                f"{found if found[1:] else found[0]!r} to cn.Data if it does, or {as_label} if it is a label."
            )

    def _is_text_by_its_quotes(self, word: str) -> bool:
        """Whether the word has quotes wherever it is a label of this column, in a file that gives a blank none."""
        if not self._is_quoted(word) or self.file.quotes_blanks(word):
            return False
        readings = (self.words(), self.words(self.file.without_bare([word])))
        return len({np.array([each == word for each in words])[rows].sum() for rows, words in readings}) == 1

    def words(self, text: bytes | None = None) -> tuple[np.ndarray, list[str]]:
        """For each row its position among the distinct cells, and those. A blank is the empty word."""
        file, cells, name = self.file, self._cells, self._cells.name
        if text or pd.api.types.infer_dtype(cells) != "string" or (not file.is_text[name] and cells.hasnans):
            cells = file.split(text or file.text, name)[name].iloc[file.rows]
        rows, distinct = (cells is self._cells and self._factorized) or pd.factorize(cells)
        self._factorized = None  # The result is cached, so this would only hold memory.
        words = [*clean_labels(distinct.tolist()), *([""] if (rows < 0).any() else [])]
        if not (given := file.given_blanks(name) - {""}).isdisjoint(words):  # pandas misses one with a space after it.
            words = ["" if word in given else word for word in words]
        markers = [*compress(words, map(file.spelling.missing.__contains__, map(str.lower, words)))]
        # R quotes every label, and so tells NA from "NA". Other programs quote only what they must.
        plain = (word for word in words if file.spelling.is_filled(word) and not re.search(r'[\t\n",;|]', word))
        if text or not markers or not all(map(self._is_quoted, [*islice(plain, 5)] or [name])):
            return rows, words
        if not any(map(self._is_quoted, markers)):
            return rows, ["" if word in markers else word for word in words]
        return self.words(file.without_bare(markers))

    def _is_quoted(self, word: Any) -> bool:
        return f'"{word}"'.encode() in self.file.text


def _warn_of_near_duplicates(name: str, labels: list[str]) -> None:
    """Bern and BERN are probably one group, but the genotypes AA and Aa are two, so neither is merged."""
    text = "\n".join(labels) + "\n"
    if text.isascii() and ".\n" not in text and text in (text.upper(), text.lower()):
        return None  # As identifiers and timestamps are, of which there may be a million.
    seen: dict[str, str] = {}
    for label in filter(None, labels):
        if (earlier := seen.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip("."), label)) != label:
            remedy = f"Spell them alike, or pass factors=[{name!r}] if they do differ."
            return warn_here(f"Column {name!r} has both {earlier!r} and {label!r}, which are separate levels. {remedy}")


def _with_blanks(values: Any, present: np.ndarray, factor: bool) -> np.ndarray:
    """Labels stay objects, since a float would round a long identifier."""
    filled = pd.Series(values, np.flatnonzero(present), dtype=object if factor else None)
    return filled.reindex(range(len(present))).to_numpy()


def _same_labels(words: list[str], numbers: np.ndarray) -> bool:
    """Whether numbers can stand for the labels: not for 007, nor for 1.1 beside 1.10."""
    rounded = numbers.dtype.kind == "f" and (np.abs(numbers) >= 2**53).any()
    padded = any(re.match(r"0[0-9]", word) for word in words)
    return not rounded and not padded and len(set(words)) == len(pd.unique(numbers))


def _advice(name: str, word: str) -> str:
    as_labels = f"pass factors=[{name!r}] if the column holds labels."
    if len(word) > MAX_DIGITS:
        return f"which runs to {len(word):,} characters. A number has at most {MAX_DIGITS}. Correct it, or {as_labels}"
    if _AMBIGUOUS.fullmatch(word):
        mark, other = (".", ",") if "." in word else (",", ".")
        return (
            f"which has two readings. Pass decimal={mark!r} if it is a fraction, or "
            f"thousands={mark!r} with decimal={other!r} if it is a whole number."
        )
    if looks_numeric(word):
        return f"which is not a plain number. Give decimal= and thousands=, remove any unit or symbol, or {as_labels}"
    return (
        f"which is not a number. Correct it, pass na_values=[{word[:40]!r}] if it marks a blank, use "
        f"skiprows= or skipfooter= if its row is not data, or {as_labels}"
    )

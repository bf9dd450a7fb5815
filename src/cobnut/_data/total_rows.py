"""Finds the rows of a table that total other rows, and so are no observations."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import chain, takewhile
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cobnut._data.threads import in_pieces, map_in_threads

_TOTAL = re.compile(
    r"\b(?:sub|grand)?tota(?:l|ls|le|ux|al)\b|gesamt|summe\b|合计|合計|итого|всего"
    r"|^\W*(?:all|overall|sums?|summa|suma|somme|soma|alle|ensemble|both sexes|world|Σ)\b",
    re.IGNORECASE,
)
# The same words wherever they stand. Arrow can seek these, but its word boundaries know only ASCII.
_STEMS = _TOTAL.pattern.replace(r"\b", "").replace(r"^\W*", "")
_ONLY_TOTAL = re.compile(r"\W*((sub|grand)[- ]?)?(tota(ls?|le|ux|al)|(ins)?gesamt|sum|summe)\W*", re.IGNORECASE)
_MEAN = re.compile(
    r"\W*((grand|overall|total) )?(mean|average|avg|all|overall|mittelwert|durchschnitt|moyenne)\W*", re.IGNORECASE
)
_STATISTIC = re.compile(r"\W*(s\.?[de]m?|std|st\w*\W* ?dev\w*|var(iance)?|median|min|max|n|count)\W*", re.IGNORECASE)
_ROUNDING = 0.011  # A published total often differs from the sum of its rounded parts.
_EXACT = 1e-9
_BEYOND_CHANCE = 500  # A whole number n is a sum by chance about once in n times.
_UNLIKELY = 0.02
_ROWS_AT_EACH_END = 5000
_FIRST_BYTES = np.array([256**count - 1 for count in range(9)], np.uint64)


class Labels(NamedTuple):
    """A column of text: for each row its position among the distinct cells, or -1 for a blank."""

    codes: np.ndarray
    distinct: pd.Index

    def shared_with(self, row: int) -> np.ndarray:
        return np.asarray(self.codes == self.codes[row])

    def sums(self, values: np.ndarray) -> np.ndarray:
        """The sum for each label, and last that for the blanks."""
        sums = np.zeros(len(self.distinct) + 1)
        np.add.at(sums, self.codes, values)
        return sums


def text_columns(frame: pd.DataFrame) -> dict[int, Labels]:
    """The columns that hold text, by position."""
    texts = {place: column for place, (_, column) in enumerate(frame.items()) if column.dtype.kind in "OU"}
    return dict(zip(texts, map_in_threads(_labels, [*texts.values()]), strict=True))


def _labels(cells: pd.Series) -> Labels:
    if isinstance(cells.dtype, pd.StringDtype) and len(cells):
        if cells.iloc[:1000].is_unique and _surely_differ(cells):
            return Labels(np.arange(len(cells)), pd.Index(cells))
        if cells.dtype.storage == "pyarrow":  # pandas does the same with several copies, at three times the cost.
            chunks = cells.array.__arrow_array__().dictionary_encode().chunks
            codes = np.concatenate([each.indices.fill_null(-1).to_numpy() for each in chunks], dtype=np.intp)
            return Labels(codes, pd.Index(pd.array(chunks[-1].dictionary, dtype=cells.dtype)))
    try:
        return Labels(*pd.factorize(cells))
    except (TypeError, NotImplementedError):  # The cells are lists or the like.
        return Labels(*pd.factorize(cells.astype(object).map(str)))


def _surely_differ(cells: pd.Series) -> bool:
    """A proof that all cells differ, as identifiers and timestamps do, at a fraction of the cost of a hash table."""
    if cells.hasnans:
        return False
    if all((each.array[1:] > each.array[:-1]).all() for each in (cells.iloc[:100], cells)):
        return True
    if not isinstance(cells.array, pd.arrays.ArrowStringArray):
        return False
    keys = in_pieces(_hashes, cells.array.__arrow_array__().cast("large_string"))
    keys.sort()
    return bool((keys[1:] != keys[:-1]).all())


def _hashes(texts: Any) -> np.ndarray:
    """A number for each of Arrow's strings, from up to 64 of its bytes. Equal strings get equal numbers."""
    texts = texts.combine_chunks()
    _, offsets, content = texts.buffers()
    offsets = np.frombuffer(offsets, np.int64)[texts.offset :][: len(texts) + 1]
    padded = b"".join([content[offsets[0] : offsets[-1]], bytes(72)])
    words = np.ndarray(len(padded) - 7, "<u8", padded, strides=(1,))  # The eight bytes from each position on.
    starts, lengths, keys = offsets[:-1] - offsets[0], np.diff(offsets), np.zeros(len(texts), np.uint64)
    for at in range(0, min(lengths.max(), 64), 8):
        keys += (words[starts + at] & _FIRST_BYTES[np.clip(lengths - at, 0, 8)]) * np.uint64(0x9E3779B97F4A7C15)
        keys = np.where(lengths > at, keys ^ (keys >> np.uint64(29)), keys)
    return keys


def rows_without_totals(
    source: str, frame: pd.DataFrame, totals: str, texts: dict[int, Labels] | None = None
) -> np.ndarray | slice:
    """Selects the rows to read. `totals` is "error", "drop" or "keep", and `texts` is from `text_columns`."""
    if totals not in ("error", "drop", "keep"):
        raise ValueError(f"totals={totals!r} is not available. Choose 'error', 'drop' or 'keep'.")
    rows: np.ndarray | slice = slice(None)
    # A grand total is found only once the subtotals are gone, so the search repeats.
    while totals != "keep" and (found := _total_rows(left := frame.iloc[rows], texts)).any():
        if totals == "error":
            row, others = int(found.argmax()), int(found.sum()) - 1
            cells = [left.index[row]] if left.index.dtype.kind == "O" else []
            shown = ", ".join(map(str, [*cells, *left.iloc[row].dropna()]))
            raise ValueError(
                f"Row {row} of {source} (counting from 0) totals other rows: {shown!r:.80}"
                f"{f', and so do {others} more' if others else ''}. Pass totals='drop' to cn.Data to leave such rows "
                "out, or totals='keep' if they are observations."
            )
        rows, texts = np.arange(len(frame))[rows][~found], None
    return rows


def _total_rows(frame: pd.DataFrame, known: dict[int, Labels] | None) -> np.ndarray:
    """Flags the totals. The less a row's label suggests one, the more evidence its numbers must give."""
    found = np.zeros(len(frame), dtype=bool)
    numeric = [column for _, column in frame.items() if column.dtype.kind in "iuf"]
    if len(frame) < 3 or not numeric:
        return found
    with np.errstate(all="ignore"):
        index = [_labels(frame.index.to_series())] if frame.index.dtype.kind == "O" else []
        texts = [*index, *(known or text_columns(frame)).values()]
        for labels in texts:
            found |= _named_totals(labels, numeric) | _blank_totals(labels, numeric)
        sums = [values.sum() for values in _amounts(numeric)]
        for row in (0, -1):
            found[row] |= _is_bare_total(row, numeric, sums, texts)
        for labels in texts if not found.any() else ():
            found |= _closing_rows(labels, numeric)
        if texts and not found.any():
            found |= _unnamed_subtotals(texts, numeric)
    return found


def _amounts(numeric: list[pd.Series]) -> Iterator[np.ndarray]:
    return (column.to_numpy(np.float64, na_value=0) for column in numeric)


def _named_totals(labels: Labels, numeric: list[pd.Series]) -> np.ndarray | bool:
    """Rows called Total or the like, if any column bears that out."""
    words = labels.distinct.astype(str)
    likely = np.flatnonzero(in_pieces(lambda piece: piece.str.contains(_STEMS, case=False), words))
    is_named = np.zeros(len(words) + 1, dtype=bool)
    is_named[likely] = [bool(_TOTAL.search(word)) for word in words[likely].tolist()]
    if not is_named.any():
        return False
    marked, sizes = is_named[labels.codes], labels.sums(np.ones(len(labels.codes)))
    found = np.zeros(len(marked), dtype=bool)
    for values in _amounts(numeric):
        matches, parts = _sums_of_runs(values, marked, _ROUNDING)
        matches &= values != 0
        if parts and 2 * matches.sum() >= marked.sum():
            found |= matches
        # In whatever order the rows lie, those of one kind of subtotal add up to the rest.
        is_whole = _equal(labels.sums(values), values[~marked].sum(), _ROUNDING)
        found |= (is_named & is_whole & (2 * sizes <= np.count_nonzero(values[~marked])))[labels.codes]
    return found


def _closing_rows(labels: Labels, numeric: list[pd.Series]) -> np.ndarray | bool:
    """Flags the summary rows at the end of the table.

    A row called just Total that ends the table, or each of its equal blocks, needs no proof: it may be a mean with
    weights that are not shown. A row called Mean must equal the mean, and then any statistics below it are flagged too.
    """
    tail = [str(labels.distinct[code])[:40] if code >= 0 else "" for code in labels.codes[-10:]]
    if _ONLY_TOTAL.fullmatch(tail[-1]):
        marked = labels.shared_with(-1)
        sizes = np.diff(np.flatnonzero(marked), prepend=-1)
        return marked & (sizes.min() == sizes.max() > 2)
    below = len(list(takewhile(_STATISTIC.fullmatch, reversed(tail[1:]))))
    row = len(labels.codes) - 1 - below
    if row < 3 or not _MEAN.fullmatch(tail[-1 - below]) or labels.shared_with(row)[:row].any():
        return False
    is_mean = any(np.ptp(x[:row]) > 0 and _equal(x[row], x[:row].mean(), _ROUNDING) for x in _amounts(numeric))
    return is_mean & (np.arange(len(labels.codes)) >= row)


def _blank_totals(labels: Labels, numeric: list[pd.Series]) -> np.ndarray | bool:
    """Rows with no label, if every one of them is an exact sum in half the columns."""
    if not (marked := labels.codes < 0).any():
        return False
    # The first rows rule out nearly every table whose labels are merely missing, at no cost.
    rows = np.flatnonzero(marked)
    for end in (rows[20] + 1, len(marked)) if len(rows) > 40 else (len(marked),):
        runs = [_sums_of_runs(values, marked[:end], _EXACT) for values in _amounts([x.iloc[:end] for x in numeric])]
        enough = marked.sum() if end == len(marked) else 10
        confirmed = [parts for matches, parts in runs if matches.sum() >= enough]
        if 2 * len(confirmed) < len(numeric) or sum(confirmed) < 3:
            return False
    return marked


def _unnamed_subtotals(texts: list[Labels], numeric: list[pd.Series]) -> np.ndarray | bool:
    """Rows that are each the exact sum of a block: all those with one label, or one row of every label."""
    clues = [*map_in_threads(partial(_clues, texts), numeric)]
    for column, own in zip(numeric, clues, strict=True):
        for labels, clue in zip(texts, own, strict=True):
            if clue.code is None:
                continue
            (values,), marked = _amounts([column]), labels.codes == clue.code
            others = [each for each in texts if each is not labels]
            if any(_are_sums_of_blocks(values, marked, each) for each in _blocks(labels, marked, others, numeric)):
                return np.asarray(marked)
    for place, groups in enumerate(texts):
        likely = [column for column, own in zip(numeric, clues, strict=True) if own[place].has_half_of_a_group]
        if (found := _sums_within_groups(groups, likely)).any():
            return found
    return False


class _Clue(NamedTuple):
    """What the sums of one column, by the labels of another, suggest."""

    code: int | None = None  # The label that subtotals may share.
    has_half_of_a_group: bool = False  # Whether some row holds as much as the others with its label.


def _clues(texts: list[Labels], column: pd.Series) -> list[_Clue]:
    (values,) = _amounts([column])
    # If every group has its total, one is near an end of the table, or else the largest amount is one.
    end, top = min(len(values), _ROWS_AT_EACH_END), values.argmax()
    rows = np.r_[-end:end, top]

    def clue(labels: Labels) -> _Clue:
        sums = labels.sums(values)
        has_half = _equal(2 * values[rows], sums[labels.codes[rows]], _EXACT).any()
        return _Clue(_holding_half(labels, values, sums, values[top]), bool(has_half))

    with np.errstate(all="ignore"):  # Each thread has its own setting.
        return [clue(each) if len(each.distinct) < len(values) else _Clue() for each in texts]


def _holding_half(labels: Labels, values: np.ndarray, sums: np.ndarray, largest: float) -> int | None:
    """The code of the label that holds as much as all others together, and in fewer rows, as subtotals must.

    Only amounts of both signs allow several such labels. The one with the largest amounts is then taken.
    """
    holds_half = np.abs(2 * sums - sums.sum()) < _EXACT * (np.abs(sums).sum() + largest)  # The sums may cancel.
    if not holds_half.any():
        return None
    filled = labels.sums(np.abs(np.sign(values)))
    holds_half &= (filled > 1) & (2 * filled < filled.sum())
    if not holds_half.any():
        return None
    code = int((labels.sums(np.abs(values)) * holds_half).argmax())
    return code if code < len(labels.distinct) else -1


def _blocks(labels: Labels, marked: np.ndarray, others: list[Labels], numeric: list[pd.Series]) -> Iterator[np.ndarray]:
    """Each way to number the rows by block.

    A block lies above its sum or below it, has the nth row of every label, or agrees in the columns that classify the
    rows: those with the same values in marked and other rows.
    """
    run = np.cumsum(marked)
    yield run - marked
    yield run
    yield pd.Series(labels.codes).groupby(labels.codes, sort=False).cumcount().to_numpy()
    blocks = np.zeros(len(marked), dtype=np.int64)
    for codes, distinct in chain(others, map(_labels, numeric)):
        codes, size = codes + 1, len(distinct) + 1
        in_marked, in_others = (np.bincount(codes[rows], minlength=size) > 0 for rows in (marked, ~marked))
        if np.array_equal(in_marked, in_others):
            blocks = pd.factorize(blocks * size + codes)[0]
    yield blocks


def _are_sums_of_blocks(values: np.ndarray, marked: np.ndarray, blocks: np.ndarray) -> bool:
    totals, own, parts = values[marked], blocks[marked], values * ~marked
    sums, sizes, counts = (np.bincount(blocks, each)[own] for each in (parts, np.abs(parts), parts != 0))
    if not (np.abs(totals - sums) <= _EXACT * sizes).all():
        return False
    # Doses may add up by design, to the same sum in every block, so each distinct sum counts as evidence once.
    distinct = np.abs(pd.unique(totals[(counts > 1) & (totals != 0)]))
    return bool(len(distinct) > 1 and np.where(distinct % 1, 100, distinct).prod() >= _BEYOND_CHANCE)


def _sums_within_groups(groups: Labels, numeric: list[pd.Series]) -> np.ndarray:
    """In each group the row that is the exact sum of the others, as a state's row is among those of its counties."""
    found = np.zeros(len(groups.codes), dtype=bool)
    if not (proven := [rows for x in _amounts(numeric) if (rows := _halves_of_groups(groups, x)) is not None]):
        return found
    rows = np.flatnonzero(np.all(proven, 0) & (groups.sums(np.ones(len(found))) > 1)[groups.codes])
    # A state equals its only county. Its row is then the one that lies where the other states' do.
    first_rows = np.unique(groups.codes, return_index=True)[1]
    are_above = 2 * np.isin(rows, first_rows).sum() > len(rows)
    found[rows[~pd.Index(groups.codes[rows]).duplicated("first" if are_above else "last")]] = True
    return found


def _halves_of_groups(groups: Labels, values: np.ndarray) -> np.ndarray | None:
    """The rows that hold half of their group's sum, if nearly every group has one, by neither chance nor design."""
    sums, sizes, filled = (groups.sums(each) for each in (values, np.abs(values), np.abs(np.sign(values))))
    is_half = np.abs(2 * values - sums[groups.codes]) <= _EXACT * sizes[groups.codes]
    is_telling = (filled > 2) & (np.abs(sums) > _EXACT * sizes)
    is_summed = is_telling & (groups.sums(is_half.astype(float)) > 0)
    if is_summed.sum() < max(2, 0.9 * is_telling.sum()):
        return None
    # Doses of 1, 2 and 3 times a subject's weight add up by design, and so have the same shares in every group.
    shares = (groups.sums(values**2) / sums**2)[is_summed].round(9)
    totals = np.abs(sums[is_summed] / 2)
    odds = np.where(totals % 1, 100, totals) / filled[is_summed]  # Any of a group's rows might be the sum by chance.
    is_proven = len(np.unique(shares)) >= min(len(shares), 8) and np.maximum(odds, 1).prod() >= _BEYOND_CHANCE
    return is_half if is_proven else None


def _is_bare_total(row: int, numeric: list[pd.Series], sums: list[float], texts: list[Labels]) -> bool:
    """Whether the row, whatever it is called, is the exact sum of all others in half the columns that it fills."""
    filled = [(x, whole) for x, whole in zip(numeric, sums, strict=True) if pd.notna(x.iloc[row])]
    summed = [*_amounts([x for x, whole in filled if _equal(2.0 * x.iloc[row], whole, _EXACT)])]
    # Small counts add up by chance, and amounts of both signs do so more often, since their sum may be of any size.
    mixed = [x for x in summed if x.min() < 0 < x.max()]
    telling = [x for x in summed if not x.min() < 0 < x.max() and (abs(x[row]) >= 20 or x[row] % 1)]
    telling += mixed if np.prod([_chance_of(x[row], np.delete(x, row)) for x in mixed]) < _UNLIKELY else []
    if 2 * len(summed) < len(filled) or sum(np.count_nonzero(x) - 1 for x in telling) < 4:
        return False
    # Doses such as 10, 20, 30, 40 and 100 add up by design. One column is no proof unless the row is set apart.
    return len(summed) > 1 or len(filled) == 1 or any(each.shared_with(row).sum() == 1 for each in texts)


def _chance_of(value: float, others: np.ndarray) -> float:
    """The probability that one more amount like the `others` has just this value, at the precision that they have."""
    step, spread = np.gcd.reduce(np.round(others * 1e6).astype(np.int64)) / 1e6, np.sqrt(np.mean(others**2))
    normal = min(step, spread) * np.exp(-0.5 * (value / spread) ** 2) / (spread * np.sqrt(2 * np.pi))
    return float(max(normal, np.mean(others == value)))


def _sums_of_runs(values: np.ndarray, marked: np.ndarray, tolerance: float) -> tuple[np.ndarray, int]:
    """The marked rows that equal the sum of the unmarked run above or below them, of all unmarked rows, or of all
    other rows; and the number of parts in those sums, not counting a sum of one."""
    run, own = np.cumsum(marked), values[marked]
    sums, counts = np.bincount(run, values * ~marked), np.bincount(run, (values != 0) & ~marked)
    equal = _equal(own, [sums[:-1], sums[1:], np.full(len(own), sums.sum()), values.sum() - own], tolerance)
    parts = (equal * np.array([counts[:-1], counts[1:], *[np.full(len(own), counts.sum())] * 2])).max(0, initial=0)
    matches = np.zeros(len(values), dtype=bool)
    evidence = int(parts[parts > 1].sum())
    # A zero beside a run of zeros is its sum too, but that is so often chance that other sums must show the pattern.
    matches[marked] = equal.any(0) | ((own == 0) & ((counts[:-1] == 0) | (counts[1:] == 0)) & (evidence >= 4))
    return matches, evidence


def _equal(total: object, parts: object, tolerance: float) -> np.ndarray:
    one, other = np.asarray(total, np.float64), np.asarray(parts, np.float64)
    return np.abs(one - other) < tolerance * np.abs(one)

"""Finds the rows of a table that total other rows, and so are no observations."""

import re
from collections.abc import Iterator
from itertools import takewhile

import numpy as np
import pandas as pd

_TOTAL = re.compile(
    r"\b(sub|grand)?tota(l|ls|le|ux|al)\b|gesamt|summe\b|合计|合計|итого|всего"
    r"|^\W*(all|overall|sums?|summa|suma|somme|soma|alle|ensemble|both sexes|world|Σ)\b",
    re.IGNORECASE,
)
_ONLY_TOTAL = re.compile(r"\W*((sub|grand)[- ]?)?(tota(ls?|le|ux|al)|(ins)?gesamt|sum|summe)\W*", re.IGNORECASE)
_MEAN = re.compile(
    r"\W*((grand|overall|total) )?(mean|average|avg|all|overall|mittelwert|durchschnitt|moyenne)\W*", re.IGNORECASE
)
_STATISTIC = re.compile(r"\W*(s\.?[de]m?|std|st\w*\W* ?dev\w*|var(iance)?|median|min|max|n|count)\W*", re.IGNORECASE)
_ROUNDING = 0.011  # A published total often differs from the sum of its rounded parts.
_EXACT = 1e-9
_ENDS = 1000  # How many rows a quick filter looks at: at either end of the table, or spread over it.
_SMALL = 20_000  # In a longer table, quick filters choose the columns in which to seek subtotals with no telling name.
_BEYOND_CHANCE = 500  # A whole number n is a sum by chance about once in n times.


def rows_without_totals(source: str, frame: pd.DataFrame, totals: str) -> np.ndarray | slice:
    """Selects the rows to read. `totals` is "error", "drop" or "keep"."""
    if totals not in ("error", "drop", "keep"):
        raise ValueError(f"totals={totals!r} is not available. Choose 'error', 'drop' or 'keep'.")
    rows: np.ndarray | slice = slice(None)
    # A grand total is found only once the subtotals are gone, so the search repeats.
    while totals != "keep" and (found := _total_rows(left := frame.iloc[rows])).any():
        if totals == "error":
            row, others = int(found.argmax()), int(found.sum()) - 1
            cells = [left.index[row]] if left.index.dtype.kind == "O" else []
            shown = ", ".join(map(str, [*cells, *left.iloc[row].dropna()]))
            raise ValueError(
                f"Row {row} of {source} (counting from 0) totals other rows: {shown!r:.80}"
                f"{f', and so do {others} more' if others else ''}. Pass totals='drop' to cn.Data to leave such rows "
                "out, or totals='keep' if they are observations."
            )
        rows = np.arange(len(frame))[rows][~found]
    return rows


def _total_rows(frame: pd.DataFrame) -> np.ndarray:
    """Flags the totals. The less a row's label suggests one, the more evidence its numbers must give."""
    found = np.zeros(len(frame), dtype=bool)
    numeric = [column for _, column in frame.items() if column.dtype.kind in "iuf"]
    if len(frame) < 3 or not numeric:
        return found
    with np.errstate(all="ignore"):
        index = [frame.index.to_series()] if frame.index.dtype.kind == "O" else []
        texts = [*index, *(column for _, column in frame.items() if column.dtype.kind in "OU")]
        for labels in texts:
            found |= _named_totals(labels, numeric) | _blank_totals(labels, numeric)
        for row in (0, -1):
            found[row] |= _is_bare_total(row, numeric, texts)
        for labels in texts if not found.any() else ():
            found |= _closing_rows(labels, numeric)
        if not found.any():
            found |= _unnamed_subtotals(texts, numeric)
    return found


def _amounts(numeric: list[pd.Series]) -> Iterator[np.ndarray]:
    return (column.to_numpy(np.float64, na_value=0) for column in numeric)


def _named_totals(labels: pd.Series, numeric: list[pd.Series]) -> np.ndarray:
    """Rows called Total or the like, if any column bears that out."""
    found = np.zeros(len(labels), dtype=bool)
    some = (labels.iloc[:_ENDS], labels.iloc[-_ENDS:], labels.iloc[:: len(labels) // _ENDS + 1])
    if not any(map(_TOTAL.search, {x[:200] for part in some for x in part.tolist() if isinstance(x, str)})):
        return found
    codes, distinct = pd.factorize(labels.astype(str), use_na_sentinel=False)
    marked = np.array([bool(_TOTAL.search(str(label))) for label in distinct])[codes]
    for values in _amounts(numeric):
        matches, parts = _sums_of_runs(values, marked, _ROUNDING)
        if parts and 2 * matches.sum() >= marked.sum():
            found |= matches
        # In whatever order the rows lie, those of one kind of subtotal add up to the rest.
        is_whole = _equal(np.bincount(codes, values), values[~marked].sum(), _ROUNDING)
        found |= marked & (is_whole & (2 * np.bincount(codes) <= np.count_nonzero(values[~marked])))[codes]
    return found


def _closing_rows(labels: pd.Series, numeric: list[pd.Series]) -> np.ndarray | bool:
    """Flags the summary rows at the end of the table.

    A row called just Total that ends the table, or each of its equal blocks, needs no proof: it may be a mean with
    weights that are not shown. A row called Mean must equal the mean, and then any statistics below it are flagged too.
    """
    tail = [str(label)[:40] for label in labels.iloc[-10:]]
    if _ONLY_TOTAL.fullmatch(tail[-1]):
        marked = (labels.astype(str) == str(labels.iloc[-1])).to_numpy(bool)
        sizes = np.diff(np.flatnonzero(marked), prepend=-1)
        return marked & (sizes.min() == sizes.max() > 2)
    below = len(list(takewhile(_STATISTIC.fullmatch, reversed(tail[1:]))))
    row = len(labels) - 1 - below
    if row < 3 or not _MEAN.fullmatch(tail[-1 - below]) or (labels.iloc[:row] == labels.iloc[row]).any():
        return False
    is_mean = any(np.ptp(x[:row]) > 0 and _equal(x[row], x[:row].mean(), _ROUNDING) for x in _amounts(numeric))
    return is_mean & (np.arange(len(labels)) >= row)


def _blank_totals(labels: pd.Series, numeric: list[pd.Series]) -> np.ndarray | bool:
    """Rows with no label, if every one of them is an exact sum in half the columns."""
    if not (labels.iloc[:_ENDS].isna().any() or labels.iloc[-_ENDS:].isna().any()):
        return False
    marked = labels.isna().to_numpy()
    # The first rows rule out nearly every table whose labels are merely missing, at no cost.
    rows = np.flatnonzero(marked)
    for end in (rows[20] + 1, len(marked)) if len(rows) > 40 else (len(marked),):
        runs = [_sums_of_runs(values, marked[:end], _EXACT) for values in _amounts([x.iloc[:end] for x in numeric])]
        enough = marked.sum() if end == len(marked) else 10
        confirmed = [parts for matches, parts in runs if matches.sum() >= enough]
        if 2 * len(confirmed) < len(numeric) or sum(confirmed) < 3:
            return False
    return marked


def _unnamed_subtotals(texts: list[pd.Series], numeric: list[pd.Series]) -> np.ndarray | bool:
    """The rows with the label of the largest amount, whatever that is, if each is the exact sum of its block."""
    amounts = [column for column in numeric if texts and not (column.iloc[:_ENDS] < 0).any()]
    drawn = [_drawn_by_amount(values) for values in _amounts(amounts)] if len(numeric[0]) > _SMALL else []
    for labels in texts:
        if not (columns := _likely_columns(labels, amounts, drawn) if drawn else amounts):
            continue
        codes = pd.factorize(labels, use_na_sentinel=False)[0]
        for values in _amounts(columns):
            marked = codes == codes[values.argmax()]
            if values.min() >= 0 and _equal(2 * values[marked].sum(), values.sum(), _EXACT):
                # A block lies above its sum or below it, or has the nth row of every label.
                run, turn = np.cumsum(marked), pd.Series(codes).groupby(codes).cumcount().to_numpy()
                keyed = _blocks_by_key([each for each in (*texts, *numeric) if each is not labels], marked)
                if any(_are_sums_of_blocks(values, marked, blocks) for blocks in (run - marked, run, turn, keyed)):
                    return marked
    return False


def _blocks_by_key(columns: list[pd.Series], marked: np.ndarray) -> np.ndarray:
    """Numbers the rows by the columns that classify them: those with the same values in marked and other rows."""
    blocks = np.zeros(len(marked), dtype=np.int64)
    for column in columns:
        codes, distinct = pd.factorize(column, use_na_sentinel=False)
        if all(np.bincount(codes[rows], minlength=len(distinct)).all() for rows in (marked, ~marked)):
            blocks = pd.factorize(blocks * len(distinct) + codes)[0]
    return blocks


def _drawn_by_amount(values: np.ndarray) -> np.ndarray:
    """Rows drawn in proportion to their amounts. However skewed those are, each is a subtotal with probability 1/2."""
    running = np.cumsum(values)
    return np.searchsorted(running[:-1], running[-1] * np.sort(np.random.default_rng(0).random(_ENDS)))


def _likely_columns(labels: pd.Series, amounts: list[pd.Series], drawn: list[np.ndarray]) -> list[pd.Series]:
    """A quick filter: the columns that start with subtotals, or of which a minority of rows with one label holds half.

    The share of draws is held to six standard errors.
    """
    rows = [np.arange(_ENDS), np.random.default_rng(0).integers(len(labels), size=_ENDS), *drawn]
    codes = pd.factorize(labels.iloc[np.concatenate(rows)], use_na_sentinel=False)[0].reshape(-1, _ENDS)
    of_rows, *of_amounts = (np.bincount(each, minlength=codes.max() + 1) / _ENDS for each in codes[1:])
    heads = _amounts([column.iloc[:_ENDS] for column in amounts])
    return [
        column
        for column, head, shares in zip(amounts, heads, of_amounts, strict=True)
        if ((abs(shares - 0.5) < 0.095) & (of_rows < 0.45)).any() or _starts_with_subtotals(codes[0], head)
    ]


def _starts_with_subtotals(codes: np.ndarray, head: np.ndarray) -> bool:
    """Whether the first rows of a column have subtotals next to their parts. A block at either end may be cut."""
    marked = codes == codes[head.argmax()]
    matches, parts = _sums_of_runs(head, marked, _EXACT)
    return bool(parts > 0 and matches.sum() >= np.count_nonzero(head[marked]) - 2)


def _are_sums_of_blocks(values: np.ndarray, marked: np.ndarray, blocks: np.ndarray) -> bool:
    totals, own = values[marked], blocks[marked]
    sums, parts = np.bincount(blocks, values * ~marked)[own], np.bincount(blocks, (values != 0) & ~marked)[own]
    # Doses may add up by design, to the same sum in every block, so each distinct sum counts as evidence once.
    distinct = np.unique(totals[parts > 1])
    odds = np.where(distinct % 1, 100, distinct).prod()
    return bool(
        (_equal(totals, sums, _EXACT) | (totals == sums)).all() and len(distinct) > 1 and odds >= _BEYOND_CHANCE
    )


def _is_bare_total(row: int, numeric: list[pd.Series], texts: list[pd.Series]) -> bool:
    """Whether the row, whatever it is called, is the exact sum of all others in half the columns that it fills."""
    filled = [column for column in numeric if pd.notna(column.iloc[row])]
    largest = (column for column in filled if not (column.iloc[:_ENDS] > column.iloc[row]).any())  # A quick sieve.
    sums = [column for column in largest if _equal(2.0 * column.iloc[row], column.sum(), _EXACT) and column.min() >= 0]
    # Small counts add up by chance.
    parts = sum((column > 0).sum() - 1 for column in sums if column.iloc[row] >= 20 or column.iloc[row] % 1)
    if 2 * len(sums) < len(filled) or parts < 4:
        return False
    # Doses such as 10, 20, 30, 40 and 100 add up by design. One column is no proof unless the row is set apart.
    words = (labels.astype(str) for labels in texts)
    return len(sums) > 1 or len(filled) == 1 or any((each == each.iloc[row]).sum() <= 1 for each in words)


def _sums_of_runs(values: np.ndarray, marked: np.ndarray, tolerance: float) -> tuple[np.ndarray, int]:
    """The marked rows that equal the sum of the unmarked run above or below them, of all unmarked rows, or of all
    other rows; and the number of parts in those sums, not counting a sum of one."""
    run, own = np.cumsum(marked), values[marked]
    sums, counts = np.bincount(run, values * ~marked), np.bincount(run, (values != 0) & ~marked)
    equal = _equal(own, [sums[:-1], sums[1:], np.full(len(own), sums.sum()), values.sum() - own], tolerance)
    parts = (equal * np.array([counts[:-1], counts[1:], *[np.full(len(own), counts.sum())] * 2])).max(0, initial=0)
    matches = np.zeros(len(values), dtype=bool)
    matches[marked] = equal.any(0)
    return matches, int(parts[parts > 1].sum())


def _equal(total: object, parts: object, tolerance: float) -> np.ndarray:
    one, other = np.asarray(total, np.float64), np.asarray(parts, np.float64)
    return np.abs(one - other) < tolerance * np.abs(one)

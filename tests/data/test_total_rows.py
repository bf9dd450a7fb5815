"""Totals are found whatever the table's length and their share of it, and ordinary tables are read whole."""

import numpy as np
import pandas as pd
import pytest
import torch

from cobnut._data.data import Data, read_entry


def read(source, **options):
    return read_entry(Data(source, **options), "y", torch.float64).value.tolist()


def assert_finds(frame, is_total):
    with pytest.raises(ValueError, match="totals other rows"):
        Data(frame)
    assert read(frame, totals="drop") == frame.y[~is_total].tolist()


def with_subtotals(parts):
    """The rows of each town, and then their sum."""
    totals = parts.groupby("town", as_index=False).y.sum().assign(kind="Any")
    return pd.concat([parts, totals]).sort_values("town", kind="stable", ignore_index=True)


@pytest.mark.parametrize("towns", [300, 12_000])
@pytest.mark.parametrize("with_two_parts", [0.2, 0.02])
@pytest.mark.parametrize("layout", ["below", "above", "stacked", "shuffled"])
def test_subtotals_may_be_nearly_half_the_rows(towns, with_two_parts, layout):
    random = np.random.default_rng(1)
    second = np.arange(towns - int(with_two_parts * towns), towns)
    parts = pd.DataFrame({"town": np.r_[:towns, second], "kind": ["shop"] * towns + ["web"] * len(second)})
    parts["y"] = random.integers(1, 900, len(parts))
    parts.loc[0, "y"] = 5000  # The largest amount is that of a part as well as of its total.
    frame = with_subtotals(parts)
    frame = {
        "below": frame,
        "above": frame[::-1],
        "stacked": frame.sort_values("kind", kind="stable"),
        "shuffled": frame.sample(frac=1, random_state=1),
    }[layout]
    assert (frame.kind == "Any").mean() > 0.45
    assert_finds(frame, frame.kind == "Any")


@pytest.mark.parametrize("states", [4, 50, 2000])
@pytest.mark.parametrize("layout", ["above", "below", "stacked", "with the nation"])
def test_subtotals_may_each_have_a_label_of_their_own(states, layout):
    random = np.random.default_rng(1)
    state = np.r_[0, np.repeat(np.arange(1, states), random.integers(2, 12, states - 1))]  # One has a single county.
    counties = pd.DataFrame({"state": [f"S{each}" for each in state], "y": random.poisson(50, len(state))})
    counties = counties.assign(county=[f"C{row}" for row in counties.index], rate=random.random(len(state)))
    totals = counties.groupby("state", as_index=False).agg({"y": "sum", "rate": "mean"})
    frame = pd.concat([totals.assign(county=totals.state), counties])
    by_state = frame.sort_values("state", kind="stable")
    nation = pd.DataFrame({"state": ["US"], "county": ["US"], "y": [counties.y.sum()]})
    frame = {
        "above": by_state,
        "below": by_state[::-1],
        "stacked": frame,
        "with the nation": pd.concat([nation, by_state]),
    }[layout]
    assert_finds(frame, frame.state == frame.county)


@pytest.mark.parametrize("subjects", [3, 12, 3000])
def test_a_row_may_be_half_of_its_group_by_chance_or_by_design(subjects):
    random = np.random.default_rng(1)
    weight = random.integers(50, 100, (subjects, 1))
    columns = {
        "dose": weight * random.permuted(np.tile([0, 1, 2, 3], (subjects, 1)), axis=1),
        "baseline": weight * [1, 1, 0, 0],
        "change": weight * [0, 1, -1, 0],
        "events": random.poisson(1, (subjects, 4)),
        "y": random.normal(size=(subjects, 4)),
    }
    frame = pd.DataFrame({name: each.ravel() for name, each in columns.items()})
    assert read(frame.assign(subject=[f"s{row // 4}" for row in frame.index])) == frame.y.tolist()


@pytest.mark.parametrize("cancel", [False, True])
def test_subtotals_of_gains_and_losses(cancel):
    y = np.random.default_rng(1).integers(-900, 900, (200, 2))
    y[0] = 250, -250
    y[-1] -= cancel * y.sum(0)
    frame = with_subtotals(pd.DataFrame({"town": np.arange(400) // 2, "kind": ["f", "m"] * 200, "y": y.ravel()}))
    assert_finds(frame, frame.kind == "Any")


@pytest.mark.parametrize("label", ["North total", "ИТОГО", None])
def test_a_single_subtotal_is_found_anywhere_in_a_long_table(label):
    frame = pd.DataFrame({"shop": [f"s{row}" for row in range(30_000)], "y": np.arange(30_000) % 7 + 1})
    frame.loc[12_345] = label, frame.y[:12_345].sum()
    assert_finds(frame, frame.index == 12_345)


@pytest.mark.parametrize("label", ["Any", "Any of the shops in the block of rows that lies just above this row"])
def test_subtotals_are_found_among_identifiers_that_all_differ(label):
    random = np.random.default_rng(1)
    frame = pd.DataFrame({"shop": [f"{x:x}" for x in random.permutation(70_000) ** 3], "y": np.arange(70_000) % 7 + 1})
    frame.loc[3000] = label, frame.y[:3000].sum()
    frame.loc[69_999] = label, frame.y[3001:-1].sum()
    assert_finds(frame, frame.shop == label)


def test_a_block_of_zeros_does_not_hide_the_unlabelled_subtotals():
    frame = pd.DataFrame({"g": ["a", "b", None] * 3, "y": [3, 4, 7, 0, 0, 0, 5, 9, 14]})
    assert_finds(frame, frame.g.isna())


@pytest.mark.parametrize("rows", [60, 24_000])
def test_ordinary_tables_are_read_whole(rows):
    random, row = np.random.default_rng(1), np.arange(rows)
    frame = pd.DataFrame(
        {
            "arm": np.array(["drug", "placebo"])[row % 2],  # Each holds half of `visit`.
            "visit": row // 2,
            "mix": np.array(["N", "P", "NP"])[row % 3],  # The last holds half of `dose`.
            "dose": np.array([40, 60, 100])[row % 3],
            "brand": random.choice(["BP", "Total", "Eni", "Shell", None], rows),
            "flag": random.integers(2, size=rows),
            "change": random.integers(-2, 3, rows),
            "y": random.normal(size=rows),
            "unused": [[1, 2]] * rows,
        }
    )
    frame["y"] -= frame.groupby("mix").y.transform("mean")
    assert read(frame) == frame.y.tolist()

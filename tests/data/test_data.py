"""Data from mappings, data frames and Stan JSON."""

import math
import pickle

import numpy as np
import pandas as pd
import pytest
import torch

from cobnut._data.data import Data, Entry, dimension_labels, entry_names, read_entry

NAN = math.nan


def read(data, name, dtype=torch.float64):
    return read_entry(data, name, dtype).value


def assert_same(actual, expected, dtype):
    torch.testing.assert_close(actual, torch.tensor(expected, dtype=dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("raw", "expected", "dtype"),
    [
        ([[2459000.37, 1], [0.1, 2]], [[2459000.37, 1], [0.1, 2]], torch.float64),
        (2459000.37, 2459000.37, torch.float64),
        (np.float32(0.5), 0.5, torch.float64),
        (np.array([1.0, 2.0])[::-1], [2, 1], torch.float64),
        (np.array([1, 2], dtype=">i4"), [1, 2], torch.int64),
        (np.array([0, 255], dtype=np.uint8), [0, 255], torch.int64),
        (np.ma.array([1, 2], mask=[False, True]), [1, NAN], torch.float64),
        (torch.tensor([0.5], dtype=torch.bfloat16, requires_grad=True), [0.5], torch.float64),
        (torch.tensor([3], dtype=torch.int32), [3], torch.int64),
        ([True, False], [True, False], torch.bool),
        ([1, None], [1, NAN], torch.float64),
        ([None, None], [NAN, NAN], torch.float64),
        ([], [], torch.float64),
        (pd.Series([2**60 + 1, 2], dtype="Int64"), [2**60 + 1, 2], torch.int64),
        (pd.Series([1, None], dtype="Int64"), [1, NAN], torch.float64),
        (pd.Series([0.1, None], dtype="Float64"), [0.1, NAN], torch.float64),
        (pd.Series([True, None], dtype="boolean"), [1, NAN], torch.float64),
        (pd.Series([[1, 2], [3, 4]]), [[1, 2], [3, 4]], torch.int64),
    ],
)
def test_numbers_keep_their_values(raw, expected, dtype):
    entry = read_entry(Data({"x": raw}), "x", torch.float64)
    assert_same(entry.value, expected, dtype)
    assert not (entry.is_codes or entry.one_based or entry.value.requires_grad)


def test_floats_take_the_dtype():
    assert_same(read(Data({"x": [0.1]}), "x", torch.float32), [0.1], torch.float32)


@pytest.mark.parametrize(
    ("raw", "expected"),
    [(3, 3), (np.int32(3), 3), (torch.tensor(3), 3), (True, True), (np.bool_(False), False), (None, None)],
)
def test_scalars_are_python_values(raw, expected):
    assert read(Data({"x": raw}), "x") is expected


def test_absent_and_none_differ():
    assert read_entry(Data(None), "y", torch.float64) is None
    assert read_entry(Data({"y": None}), "y", torch.float64) == Entry(None)


@pytest.mark.parametrize(
    ("raw", "factors", "codes", "labels"),
    [
        (["b", "a", None, "b", ""], (), [1, 0, -1, 1, -1], ["a", "b"]),
        (np.array([["b", "a"], ["c", "a"]]), (), [[1, 0], [2, 0]], ["a", "b", "c"]),
        (pd.Series(["b", None, "a"], dtype="string"), (), [1, -1, 0], ["a", "b"]),
        (pd.Categorical(["lo", "hi", None], ["lo", "mid", "hi"]), (), [0, 2, -1], ["lo", "mid", "hi"]),
        (torch.tensor([10, 2, 10]), "group", [1, 0, 1], [2, 10]),
        ([10, NAN, 2], ["group"], [1, -1, 0], [2, 10]),
        (["x", 2], "group", [1, 0], [2, "x"]),
        (pd.to_datetime(["2020-01-02"]), "group", [0], ["2020-01-02"]),
    ],
)
def test_labels_become_codes(raw, factors, codes, labels):
    data = Data({"group": raw}, factors=factors)
    assert read_entry(data, "group", torch.float64).is_codes
    assert_same(read(data, "group"), codes, torch.int64)
    assert repr(data.coords) == repr({"group": labels})  # repr tells 2 from 2.0 and np.int64(2)


def test_coords_fix_the_order_and_add_dimensions():
    data = Data({"g": ["a", "c", None]}, coords={"g": ["c", "b", "a"], "k": np.arange(2)})
    assert read(data, "g").tolist() == [2, 0, -1]
    assert data.coords == {"g": ["c", "b", "a"], "k": [0, 1]}
    assert dimension_labels(data, "k") == [0, 1]
    assert dimension_labels(data, "other") is None
    with pytest.raises(ValueError, match=r"'g' has the label 'c' in row 1 .*coords"):
        read(Data(data, coords={"g": ["a"]}), "g")


def test_coords_leave_integers_alone():
    data = Data({"g": [3, 1]}, one_based="g", coords={"g": ["x", "y", "z"]})
    entry = read_entry(data, "g", torch.float64)
    assert (entry.value.tolist(), entry.one_based, entry.is_codes) == ([2, 0], True, False)
    assert dimension_labels(data, "g") == ["x", "y", "z"]


def test_wrapping_data_shifts_once_and_leaves_the_source():
    source = np.array([1, 2])
    inner = Data({"i": source, "g": [5, 7]}, one_based="i")
    outer = Data(inner, one_based="i", factors="g")
    assert [read(outer, "i").tolist(), read(outer, "g").tolist()] == [[0, 1], [0, 1]]
    assert [source.tolist(), read(inner, "g").tolist()] == [[1, 2], [5, 7]]


@pytest.mark.parametrize("bad", [0, -1, 1.5, None, math.inf])
def test_one_based_names_the_bad_row(bad):
    with pytest.raises(ValueError, match=r"'i' has .* in row 2 .*one_based"):
        read(Data({"i": [1, 2, bad]}, one_based="i"), "i")


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (pd.to_timedelta([1, 2], "D"), "number of days"),
        ([[1], [2, 3]], "ragged"),
        ([1.5, "oops"], "'oops' in row 1"),
        ([1j], "complex"),
        ([2**63], "too large"),
        ([2**70], "too large"),
        ({"a": 1}, "not a number"),
    ],
)
def test_a_bad_entry_fails_only_when_read(raw, message):
    data = Data({"bad": raw, "y": [1.0]})
    assert (data.coords, entry_names(data), repr(data)) == ({}, ["bad", "y"], "Data(['bad', 'y'])")
    with pytest.raises(ValueError, match=f"'bad' .*{message}"):
        read(data, "bad")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"factors": "h"}, ValueError, r"factors names 'h'.*\['g'\]"),
        ({"one_based": ["h"]}, ValueError, r"one_based names 'h'.*\['g'\]"),
        ({"factors": "g", "one_based": "g"}, ValueError, "both"),
        ({"coords": {"g": [1, 1]}}, ValueError, "repeats 1"),
        ({"coords": {"g": 3}}, TypeError, "list of labels"),
        ({"sep": ";"}, TypeError, "not a CSV file"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        Data({"g": [1]}, **options)


def test_only_tables_match_names_loosely():
    data = Data(pd.DataFrame({" Home County": ["b", "a"], "Y": 1, "y": 2, "Ab": 3, "aB": 4}))
    assert dimension_labels(data, "home_county") == ["a", "b"]
    assert read(data, "y").tolist() == [2, 2]
    with pytest.raises(ValueError, match=r"'ab' could mean any of \['Ab', 'aB'\]"):
        read(data, "ab")
    assert read_entry(Data({"N": 3}), "n", torch.float64) is None


def test_a_unit_in_brackets_is_part_of_a_loose_name():
    data = Data(pd.DataFrame({"Temp (C)": [1], "Temp (F)": [2], "mass[kg]": [3]}))
    assert [read(data, name).item() for name in ("temp_c", "temp_f", "mass_kg")] == [1, 2, 3]
    assert read_entry(data, "temp", torch.float64) is None


def test_stan_json(tmp_path):
    path = tmp_path / "data.json"
    path.write_text(
        '\ufeff{"N": 2, "i": [2, 1], "top": "Inf", "g": ["Inf", "Sup"], "twice": 1, "twice": 2,'
        ' "x": [["NaN", "-inf", "+Infinity", 0.1], [NaN, -Inf, Infinity, null]], "ragged": [[1], []]}',
        encoding="utf-8",
    )
    data = pickle.loads(pickle.dumps(Data(path, one_based="i")))
    assert (read(data, "N"), read(data, "i").tolist(), read(data, "top")) == (2, [1, 0], math.inf)
    inf = math.inf
    assert_same(read(data, "x"), [[NAN, -inf, inf, 0.1], [NAN, -inf, inf, NAN]], torch.float64)
    assert data.coords == {"g": ["Inf", "Sup"]}
    with pytest.raises(ValueError, match="more than one entry named 'twice'"):
        read(data, "twice")


@pytest.mark.parametrize(("text", "message"), [("[1]", "one JSON object"), ('{"a": }', "line 1 column 7")])
def test_bad_json(tmp_path, text, message):
    (tmp_path / "data.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        Data(tmp_path / "data.json")


@pytest.mark.parametrize("library, make", [("pandas", "DataFrame"), ("polars", "DataFrame"), ("pyarrow", "table")])
def test_a_matrix_keeps_the_column_names_of_its_frame(library, make):
    frame = getattr(pytest.importorskip(library), make)({"b": [1.0, 2.0], "a": [3, 4]})
    entry = read_entry(Data({"X": frame}), "X", torch.float64)
    assert entry.columns == ("b", "a") and entry.value.tolist() == [[1, 3], [2, 4]]
    assert read_entry(Data({"X": np.eye(2)}), "X", torch.float64).columns is None

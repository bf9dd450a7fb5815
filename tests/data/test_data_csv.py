"""CSV files as people save them: the clean file's result, or a message with the remedy."""

import numpy as np
import pandas as pd
import pytest
import torch

import cobnut as cn
from cobnut import distributions as D
from cobnut._data.data import Data, column_lengths, dimension_labels, entry_names, read_entry

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CLEAN = "site,n,log_y\nZürich,1,2459000.37\nNone,2,\nBern,3,-0.5\n"
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def load(tmp_path):
    def load(text, saved_as="utf-8", **options):
        (tmp_path / "data.csv").write_bytes(text.encode(saved_as))
        return Data(tmp_path / "data.csv", **options)

    return load


def read(data, name):
    """The entry as a list, with None for NaN so that lists compare equal."""
    return [None if x != x else x for x in read_entry(data, name, torch.float64).value.tolist()]


SAME_AS_CLEAN = {
    "clean": (CLEAN, {}),
    "semicolons": (CLEAN.replace(",", ";"), {}),
    "decimal commas": (SEMICOLONS, {}),
    "tabs": (CLEAN.replace(",", "\t"), {}),
    "tabs and decimal commas": (SEMICOLONS.replace(";", "\t"), {}),
    "quoted decimal commas": (CLEAN.replace("2459000.37", '"2459000,37"').replace("-0.5", '"-0,5"'), {}),
    "BOM and CRLF": ("\ufeff" + CLEAN.replace("\n", "\r\n"), {}),
    "empty rows": ("\n,,\n" + CLEAN.replace("\nNo", '\n\n , ,\n"","",""\nNo') + ",,\n\n", {}),
    "title": ("Survey, 2020\n\n" + CLEAN, {}),
    "padded title": ("Survey;;\n;;\n" + SEMICOLONS, {}),
    "spaces and case": (CLEAN.replace("site,n,log_y", " Site ,N,Log Y").replace(",", " , "), {}),
    "trailing separators": (CLEAN.replace("\n", ",\n"), {}),
    "one trailing separator": (CLEAN.replace("-0.5", "-0.5,,"), {}),
    "decomposed accent": (CLEAN.replace("ü", "u\u0308"), {}),
    "NA among numbers": (CLEAN.replace("2,\n", "2,NA\n"), {}),
    "encoding": (CLEAN, {"saved_as": "cp1252", "encoding": "cp1252"}),
    "sep": (CLEAN.replace(",", "|"), {"delimiter": "|"}),
    "skiprows": ("a,b,c\n\n" + CLEAN, {"skiprows": 1}),
    "header": ("a,b,c\n" + CLEAN, {"header": 1}),
    "names": (CLEAN.partition("\n")[2], {"names": ["site", "n", "log_y"]}),
    "comment": ("# a,b,c\n" + CLEAN, {"comment": "#"}),
    "skipfooter": (SEMICOLONS + "Source: a survey\n", {"skipfooter": 1}),
    "short row": (CLEAN.replace("2,\n", "2\n"), {"on_bad_lines": "error"}),
    "long row": (CLEAN + "a,1,2,3\n", {"on_bad_lines": "skip"}),
    "long first row": (CLEAN.replace("log_y\n", "log_y\na,1,2,3\n"), {"skiprows": [1]}),
    "na_values": (CLEAN.replace("2,\n", "2,-999\n"), {"na_values": [-999]}),
    "dtype": (CLEAN, {"dtype": {"log_y": float}}),
    "index_col": (CLEAN, {"index_col": 0}),
}


@pytest.mark.parametrize("case", SAME_AS_CLEAN)
def test_same_result_as_the_clean_file(load, case):
    text, options = SAME_AS_CLEAN[case]
    data = load(text, **options)
    assert dimension_labels(data, "site") == ["Bern", "None", "Zürich"]
    assert read(data, "site") == [2, 1, 0]
    assert repr(read(data, "n")) == "[1, 2, 3]"
    assert read(data, "log_y") == [2459000.37, None, -0.5]


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("y\n\n1\n\n2\n\n\n", {}, [None, 1, None, 2]),
        ('y\n1\n""\n', {}, [1, None]),
        ("1\n\n2\n", {"names": ["y"]}, [1, None, 2]),
        ("y\n1,5\n\n2\n", {}, [1.5, None, 2]),
        ("x,y\nNA,NA\n1,2\n", {}, [None, 2]),
        ("x,y\n1,\n,\n3,4\n", {"usecols": ["y"]}, [None, 4]),
        ("Title,\nx,y\n1,\n2,\n3,4\n", {}, [None, None, 4]),
        (",y\n0,5\n1,6\n", {}, [5, 6]),
        ("x,y\n1,1.200\n", {}, [1.2]),
        ("x;y\n1;1,200\n", {}, [1.2]),
        ("x;y\n1;1.200\n2;0.25\n", {}, [1.2, 0.25]),
        ("x;y\n1;1.200\n", {"decimal": "."}, [1.2]),
        ("x;y\n1;1.200\n2;1.300,5\n", {"thousands": "."}, [1200, 1300.5]),
        ("x,y\n1,TRUE\n2,false\n", {}, [True, False]),
        ("x,y\n1,yes\n2,no\n3,\n", {"true_values": ["yes"], "false_values": ["no"]}, [1, 0, None]),
        ("x,y\n1,5%\n", {"converters": {"y": lambda cell: float(cell[:-1])}}, [5]),
        ("x,y\n1,5\n2,3\n", {"dtype": {"y": str}}, [1, 0]),
        ("x,y\n1,a\n2,NA\n", {"na_values": "NA"}, [0, -1]),
        ('x,y\n"a\nb, c",1\nd,2\n', {}, [1, 2]),
        ("x  y\n1  2.5\n", {"sep": r"\s+"}, [2.5]),
        ('"y"\n"b"\nNA\n"a"\n', {}, [1, -1, 0]),
        ('"x","y"\n",NA,","NA"\n1,NA\n2,"US"\n', {}, [0, -1, 1]),
        ('x,y\n1,"Congo, DR"\n2,NA\n3,US\n', {"factors": "y"}, [0, 1, 2]),
        ("x,y\n1,a\n2,NA \n", {"na_values": "NA"}, [0, -1]),
        ("x,y\n1,de\n2,na\n", {}, [0, 1]),
        ("x,y\n1,K\n2,Na\n", {}, [0, 1]),
        ("x,y\n1,EU\n2,NA\n3,OC\n", {}, [0, 1, 2]),
        ("x,y\n1,yes\n2,NA\n3,no\n", {}, [1, -1, 0]),
        ("x,y\n1,T\n2,NA\n3,F\n", {}, [1, -1, 0]),
        ("x,y\n1,y\n2,N/A\n3,n\n", {}, [1, -1, 0]),
        ("x,y\n1,Yes\n2,NA\n", {}, [0, -1]),
        ("x,y\n1,NO\n2,NA\n", {}, [1, 0]),
        ("x,y\nNA,US\n2,NA\n", {}, [1, 0]),
        ('x,y\nNA,male\n2,"NA"\n', {}, [1, 0]),
        ('"x","y"\n1,"male"\n2,"NA"\n', {}, [1, 0]),
        ('"","x","y"\n"1",1,"male"\n"2",2,"NA"\n', {}, [1, 0]),
        ('"x","y"\n"NA","US"\n"2","NA"\n', {}, [1, 0]),
        ("x,y\n1,EU\n2,NA\n3,?\n", {"na_values": "?"}, [0, 1, -1]),
        ("x,y\n1,10\n2,.\n3,9\n", {"factors": "y", "na_values": "."}, [1, -1, 0]),
        ("x,y\n1,10\n2,.\n3,9\n4,\n", {"factors": "y", "keep_default_na": False}, [1, 2, 0, -1]),
        ("x,y\n1,10\n2,.\n3,9\n", {"factors": "y", "coords": {"y": [9, 10, "."]}}, [1, 2, 0]),
        ("x,y\n1,a\n2,?\n", {"factors": "y"}, [1, 0]),
        ("x,y\nNA,Mild\n2,None\n", {}, [0, 1]),
        ("x,y\nNA,male\n2,NA\n", {"na_values": "NA"}, [0, -1]),
        ("x,y\nNA,male\n2,NA\n", {"coords": {"y": ["male", "NA"]}}, [0, 1]),
        ("x,y\nNA,2024-01-05\n2,NA\n", {}, [0, -1]),
        ("x,y\n1,T\n2,NA\n3,F\n", {"keep_default_na": False}, [2, 1, 0]),
        ('x,y\n1,"a\n,\nb"\n,\n2,"a\n\nb"\n', {}, [1, 0]),
        ("x\ty\n0.5\t1.200\n", {}, [1.2]),
        ("x\ty\n" + "1\t1.200\n" * 300 + "1\t0.5\n", {}, [1.2] * 300 + [0.5]),
        ("x,y\n" + "1,2\n" * 300 + "1,None \n", {}, [2] * 300 + [None]),
        (f"x,y\n{'a' * 200_000},1\n", {}, [1]),
        ("x,x,y,y.1\n1,2,3,4\n", {}, [3]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_column_values(load, text, options, expected):
    assert read(load(text, **options), "y") == expected


@pytest.mark.parametrize(
    ("cells", "labels", "codes"),
    [
        ("10 2 NA", [2, 10], [1, 0, -1]),
        ("007 7 010", ["007", "010", "7"], [0, 2, 1]),
        ("1.1 1.10", ["1.1", "1.10"], [0, 1]),
        ("1 2 3a", ["1", "2", "3a"], [0, 1, 2]),
        (f"{2**60 + 1} {2**60} NA", [2**60, 2**60 + 1], [1, 0, -1]),
    ],
)
def test_factors(load, cells, labels, codes):
    data = load("g\n" + "\n".join(cells.split()), factors="G")
    assert (data.coords, read(data, "g")) == ({"g": labels}, codes)


@pytest.mark.parametrize("mark", [".", "?", "-", "n.a.", '"?"'])
def test_factors_does_not_make_a_level_of_a_blank_among_numbers(load, mark):
    with pytest.raises(ValueError, match=r"'week' has .* may mark a blank.*na_values=.*coords="):
        read(load(f"week,y\n10,1\n{mark},2\n9,3\n", factors="week"), "week")


def test_whole_numbers_and_truth_keep_their_types_however_they_are_spelled(load):
    data = load("n;on;day\n\u22121.000;tRue ;1.2.2024\n2;False;2.2.2024\n", thousands=".")
    assert repr([read(data, "n"), read(data, "on")]) == "[[-1000, 2], [True, False]]"


def test_coords_match_a_label_by_its_spelling(load):
    assert read(load("G\n2\n1\n", factors="g", coords={"g": ["3a", "2", "1"]}), "g") == [1, 2]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("x,y\n1,2\n2,oops\n3,4\n", {}, r"'y' has 'oops' in row 1 .*na_values=.*factors="),
        ("x,y\n1,?\n2,?\n3,?\n4,0.5\n", {}, r"'\?' in row 0"),
        ("x;y\n1;900\n2;1.200\n", {}, r"'1.200' in row 1 .*decimal='\.'.*thousands='\.'"),
        ("x\ty\n1\t950\n2\t1.200\n", {}, "two readings.*thousands="),
        ("x;y\n1;1.200\nA note\n", {"skipfooter": 1}, "two readings"),
        ("x::y\n1::1.200\n", {"sep": "::", "decimal": ","}, "two readings"),
        ("x|y\n1|1,200\n", {}, "two readings"),
        ('x,y\n1,"1,200"\n', {}, "two readings"),
        ("x;y\n1;1,5\n2;2.5\n", {}, "'2.5' in row 1 .*decimal="),
        ("x;y\n1;1.5\n", {"thousands": "."}, "'1.5' in row 0"),
        ("x,y\n1,5%\n2,6%\n", {}, "'5%' .*symbol"),
        ("x,y\n1,male\nNA,female\n2,NA\n", {}, "'y' has 'NA'.*na_values='NA'.*factors="),
        *((f"x,y\n1,a\n2,{word}\n", {}, f"'y' has '{word}'") for word in ("NA", "n/a", "NaN", "NULL", "#N/A", "#REF!")),
        *((f"x,y\n1,a\n2,{sign}\n", {}, f"'y' has '[{sign}]' among") for sign in "?.-:"),
        *((f"x,y\n1,a\n2,{word}\n", {}, f"'y' has '{word}' among") for word in ("n.a.", "N.A.")),
        *((f'"x","y"\n"1","a"\n"2","{word}"\n', {}, f"'y' has '[{word}]+' among") for word in ("NA", "?")),
        ('"x","y"\n1,"a"\n"NA","NA"\n', {}, "'y' has 'NA' among"),
        ("x,y\n1,NA\n2,EU\n3,AS\n4,?\n", {}, r"na_values='\?' to"),
        ("x,y\n1,+\n2,-\n3,..\n", {}, "'y' has '[.][.]' among"),
        ("x,y\n1,NY\n2,CA\n3,NA\n", {}, "'y' has 'NA'"),
        ('x,y\n1,EMEA\n2,"NA"\n3,NA\n', {}, "'y' has 'NA'"),
        ("x,y\n1,male\nNone,None\n", {}, "'y' has 'None'"),
        ("x,y\n" + "1,M\n" * 300 + "null,F\n2,null\n", {}, "'y' has 'null'"),
        ("x,y,y\n1,2,3\n", {}, "more than one entry named 'y'.*names="),
        ("x,Y,Y \n1,2,3\n", {}, "could mean"),
    ],
)
def test_a_bad_column_fails_only_when_read(load, text, options, message):
    data = load(text, **options)
    assert (read(data, "x")[0], data.coords) == (1, {})
    with pytest.raises(ValueError, match=message):
        read(data, "y")


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CLEAN + "a,1\n", {}, "Line 5 .* 2 cells.*on_bad_lines="),
        (CLEAN + "Source: a survey\n\n", {}, "Line 5 .* 1 cells.*skipfooter="),
        ("x,y\n" + "1,2\n" * 300 + "3", {}, "Line 302 .* 1 cells"),
        (CLEAN + "a,1,2,5\n", {}, "Line 5 .* 4 cells.*quote"),
        ("x,y\na,1,2\nb,3,4\n", {}, "Line 2 .* 3 cells"),
        ("1,2,3\n4,5,6\n", {"names": ["x", "y"]}, "ragged"),
        ('x,y\n1,"a\n2,b\n', {}, "unclosed quote"),
        ("1,2\n3,4\n", {}, "names="),
        ("g,y\n Пыть ,1\n Ижевск ,2\n", {"saved_as": "cp1251"}, "encoding="),
        ("x,y\n", {}, "a header.*no rows"),
        ("Sales\nx;y\n;\n", {}, "a header.*no rows"),
        ("x,y\n1,2\n", {"saved_as": "utf-16-le"}, "encoding="),
        ("\n", {}, "empty"),
        (",,\n", {}, "no rows"),
    ],
)
def test_a_bad_file_names_the_remedy(load, text, options, message):
    with pytest.raises(ValueError, match=message):
        load(text, **options)


def test_a_bare_marker_in_new_rows_or_among_groups_means_what_it_did_in_the_fit(load):
    def model(m, g, y):
        m.observe("y", D.Normal(m.record("mean", m.param("a", D.Normal(0, 1), dims="g")[g]), 1), y)

    def fitted(text, **options):
        return cn.sample_prior(model, load(text, **options), draws=2, seed=1)

    fit = fitted("g,y\nEMEA,1\nNA,2\n", factors="g")
    assert torch.equal(cn.predict(model, fit, load("g,x\nNA,1\nEMEA,1\n"))["mean"], fit["a"].flip(-1))
    fit = fitted("g,y\nEMEA,1\nAPAC,2\n")
    with pytest.raises(ValueError, match=r"'g' has 'NA'.*na_values="):
        cn.predict(model, fit, load("g,x\nNA,1\nEMEA,1\n"), new_levels="sample")
    assert cn.predict(model, fit, load("g,x\nNA,1\nEMEA,1\n", factors="g"), new_levels="sample")["mean"].shape[-1] == 2
    with pytest.raises(ValueError, match=r"'g' has 'NA'.*na_values="):
        cn.sample_many(model, load("g,y\nEMEA,1\nNA,2\n"), by="g")
    fit = fitted("g,y\n10,1\n9,2\n", factors="g")
    with pytest.raises(ValueError, match=r"'g' has '\?'.*na_values="):
        cn.predict(model, fit, load("g,x\n?,1\n9,1\n", factors="g"), new_levels="sample")


def test_likely_slips_warn(load):
    data = load("g,y\nBern,1\nBERN,2\nZug,30\n")
    with pytest.warns(UserWarning, match="'Bern' and 'BERN'"):
        assert read(data, "g") == [1, 0, 2]


def test_a_url_is_refused(tmp_path):
    (tmp_path / "data.csv").write_text(CLEAN)
    with pytest.raises(ValueError, match="only local files"):
        Data((tmp_path / "data.csv").as_uri())


def test_floats_survive_a_round_trip_exactly(load):
    rng = np.random.default_rng(1)
    frame = pd.DataFrame({"x": rng.normal(size=500), "y": np.exp(rng.normal(size=500) * 30)})
    data = load(frame.to_csv(index=False, sep=";", decimal=","))
    assert {name: read(data, name) for name in entry_names(data)} == frame.to_dict("list")


def test_a_file_that_pandas_reads_on_several_cores_gives_the_same(tmp_path):
    row = f'007,2.5,{"a" * 300},1,"x"\n'
    text = "zip,x,g,late,quoted\n" + row * 20_000 + 'NA,NA,NA,none,"y,z"\n' + row * 20_000 + ",,b,2.5,NA\n"
    found = []
    for name in ("parallel.csv", "serial.dat"):
        (tmp_path / name).write_text(text)
        data = Data(tmp_path / name, factors=["zip", "g"])
        found.append((data.coords, [read(data, name) for name in entry_names(data)]))
    assert found[0] == found[1] and found[0][0]["zip"] == ["007"] and found[0][0]["quoted"] == ["x", "y,z"]


@pytest.mark.parametrize("row", [0, 300, 2**18])  # pandas starts a new chunk at the last.
@pytest.mark.parametrize(
    ("ragged", "cells"), [("a,1", 2), ("a,1,2,3", 4), ("a,1\na,1,2,", 2), ('"a,b",1', 2), ("a,1,2,3\na,1", 4)]
)
def test_a_ragged_row_is_found_anywhere_in_a_long_file(load, row, ragged, cells):
    with pytest.raises(ValueError, match=f"Line {row + 2} .* {cells} cells"):
        load("g,x,y\n" + "a,1,2\n" * row + ragged + "\na,1,2" * 10)


@pytest.mark.parametrize("short", ["a,1\na,1,2,", '"a,b",1', 'a,1\n"a,b",1,2'])
def test_a_short_row_is_found_among_blanks_though_the_separators_add_up(load, short):
    with pytest.raises(ValueError, match=r"Line 303 .* 2 cells"):
        load("g,x,y\n" + "a,1,2\n" * 300 + f"a,1,\n{short}\na,1,3\n")


@pytest.mark.parametrize(
    ("late", "y"), [("a,1,5,,", [5]), ('"a,b",1,5', [5]), ("a,1,", [None]), (",,", []), (",,,,", [])]
)
def test_an_unusual_row_is_read_far_down_a_file(load, late, y):
    assert read(load("g,x,y\n" + "a,1,2\n" * 300 + late + "\na,1,3\n"), "y") == [2] * 300 + y + [3]


@pytest.mark.parametrize("saved_as", ["utf-8", "cp1252"])
@pytest.mark.parametrize("rows", [300, 40_000])  # pandas reads the longer file on several cores.
def test_a_late_accent_settles_the_encoding(load, saved_as, rows):
    data = load("g,y\n" + f"{'a' * 300},1\n" * rows + "élan,2\n", saved_as)
    assert data.coords["g"][1] == "élan"


def test_the_columns_of_a_file_have_lengths_before_they_are_read(load):
    assert column_lengths(load(CLEAN)) == [3, 3, 3]


def test_a_minus_beside_a_plus_is_a_label(load):
    assert load("x,test\n1,+\n2,-\n").coords["test"] == ["+", "-"]

"""One table gives the same entries from every kind of file and frame. Totals and oversized input are refused."""

import gzip
import json
import os
import pickle
import threading
import time
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch
import xarray as xr

import cobnut as cn
from cobnut import distributions as D
from cobnut._data.data import Data, read_entry

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TABLE = pd.DataFrame(
    {
        "town": ["Zürich", "Genève", "Bern", "Bern"],
        "day": pd.to_datetime(["2024-03-01", "2024-01-20", "2024-01-20", "2024-02-02"]),
        "n": [7, 2, 4, 9],
        "y": [0.1, np.nan, 1 / 4, -2.5],
    }
)


def read(data, name):
    return [None if x != x else x for x in read_entry(data, name, torch.float64).value.tolist()]


def assert_is_the_table(source):
    data = pickle.loads(pickle.dumps(Data(source)))
    assert data.coords == {"town": ["Bern", "Genève", "Zürich"], "day": ["2024-01-20", "2024-02-02", "2024-03-01"]}
    assert repr([read(data, name) for name in TABLE]) == repr(
        [[2, 1, 0, 0], [2, 0, 0, 1], [7, 2, 4, 9], [0.1, None, 0.25, -2.5]]
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((f"a.csv.{suffix}", {}) for suffix in ("gz", "bz2", "xz", "zip")),
        ("a.txt", {"encoding": "utf-16", "sep": "\t"}),
        ("a.csv", {"encoding": "cp1252", "sep": ";", "decimal": ",", "date_format": "%d.%m.%Y"}),
        ("a.csv", {"sep": "|", "lineterminator": "\r"}),
    ],
)
def test_csv_files(tmp_path, name, options):
    TABLE.to_csv(tmp_path / name, index=False, **options)
    assert_is_the_table(tmp_path / name)


def test_a_total_is_found_among_grouped_thousands(tmp_path):
    path = written(tmp_path, "day;y / 13.1.2024;1.200 / 14.1.2024;950 / Summe;2.150")
    assert read(Data(path, thousands=".", totals="drop"), "y") == [1200, 950]


def test_subtotals_of_any_name_are_found_in_a_long_table():
    parts = np.random.default_rng(1).integers(0, 90, (10_000, 2))
    frame = pd.DataFrame({"sex": ["f", "m", "Both"] * len(parts), "y": np.c_[parts, parts.sum(1)].ravel()})
    assert read(Data(frame, totals="drop"), "y") == parts.ravel().tolist()


@pytest.mark.parametrize("towns", [30, 5000])
@pytest.mark.parametrize("layout", ["stacked", "shuffled"])
def test_subtotals_are_found_far_from_their_parts(layout, towns):
    random = np.random.default_rng(1)
    parts = (10 * random.pareto(0.7, (2, 2 * towns))).astype(int)  # A few rows hold most of the amount.
    keys = {"town": [f"t{town}" for town in range(towns)] * 2, "year": np.repeat([2020, 2021], towns)}
    sexes = {"f": parts[0], "Both": parts.sum(0), "m": parts[1]}
    frame = pd.concat(pd.DataFrame({**keys, "sex": sex, "y": y, "rate": y / 7 % 1}) for sex, y in sexes.items())
    frame = frame.sample(frac=1, random_state=1) if layout == "shuffled" else frame
    with pytest.raises(ValueError, match=r"totals other rows.*Both"):
        Data(frame)
    assert read(Data(frame, totals="drop"), "y") == frame.y[frame.sex != "Both"].tolist()
    unrelated = frame.reset_index(drop=True)
    unrelated.loc[unrelated.sex == "Both", "y"] = random.permutation(parts.sum(0))  # Still half of the whole.
    assert read(Data(unrelated), "y") == unrelated.y.tolist()


def test_rounded_totals_are_found_in_the_middle_of_a_long_table():
    parts = np.random.default_rng(1).uniform(100, 900, (2, 10_000))
    y = np.concatenate([parts[0], parts.sum(0), parts[1]]).round()
    frame = pd.DataFrame({"area": np.repeat(["Rural", "Total", "Urban"], 10_000), "y": y})
    assert read(Data(frame, totals="drop"), "y") == parts.round().ravel().tolist()


def test_a_frame_that_arrow_backs_keeps_its_category_order():
    arrow = pytest.importorskip("pyarrow")
    table = arrow.table({"g": arrow.DictionaryArray.from_arrays([1, 0], ["low", "high"], ordered=True)})
    assert Data(table.to_pandas(types_mapper=pd.ArrowDtype)).coords == {"g": ["low", "high"]}


def test_a_named_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=(TABLE.to_csv(index=False).encode(),), daemon=True).start()
    assert_is_the_table(pipe)


def test_utf8_is_never_taken_for_another_encoding(tmp_path):
    (tmp_path / "a.csv").write_bytes("g,y\n½,0\n".encode())
    assert Data(tmp_path / "a.csv").coords == {"g": ["½"]}


def test_workbooks(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "a.xlsx") as book:
        pd.DataFrame({"note": ["Made up"]}).to_excel(book, sheet_name="Notes", index=False)
        TABLE.to_excel(book, sheet_name="2024", index=False, startrow=2, startcol=1)
        book.sheets["2024"]["B1"] = "Towns"
    assert_is_the_table(path)
    with pd.ExcelWriter(path, mode="a") as book:
        TABLE[:1].to_excel(book, sheet_name="2025", index=False)
    with pytest.raises(ValueError, match=r"'Notes', '2024', '2025'.*sheet_name="):
        Data(path)
    assert read(Data(path, sheet_name="2025"), "n") == [7]


def test_frames():
    assert_is_the_table(TABLE.set_index(["town", "day"]))
    assert_is_the_table(TABLE.assign(town=["Zu\u0308rich", " Genève", "Bern\xa0", "Bern"]))
    assert_is_the_table(TABLE.assign(town=pd.Categorical(["Zürich", "Genève", "Bern ", "Bern"])))


def test_polars_and_arrow_keep_their_category_order():
    pl, pa = pytest.importorskip("polars"), pytest.importorskip("pyarrow")
    assert_is_the_table(pa.table(TABLE))
    assert_is_the_table(pl.from_pandas(TABLE).cast({"town": pl.Categorical, "day": pl.Date}))
    order = ["low", "mid", "high"]
    enum, dictionary = pl.Series("g", ["high", None], pl.Enum(order)), pa.DictionaryArray.from_arrays([2, None], order)
    for source in (enum.to_frame(), {"g": enum}, pa.table({"g": dictionary}), {"g": dictionary}):
        assert (Data(source).coords, read(Data(source), "g")) == ({"g": order}, [2, -1])


def test_a_dataset_gives_its_coordinates():
    coords = {
        "town": ["Thun ", "Bern"],
        "x": [0.5, 2.0],
        "day": TABLE.day[:2].to_numpy(),
        "canton": ("town", ["b", "a"]),
    }
    data = Data(xr.Dataset({"y": (("town", "x"), np.eye(2))}, coords))
    expected = {"town": ["Thun", "Bern"], "x": [0.5, 2.0], "day": ["2024-03-01", "2024-01-20"], "canton": ["a", "b"]}
    assert data.coords == expected
    assert [read(data, name) for name in expected] == [[0, 1], [0.5, 2.0], [0, 1], [1, 0]]


def written(folder, text, name="a.csv"):
    (folder / name).write_text(text.replace(" / ", "\n"), encoding="utf-8")
    return folder / name


@pytest.mark.parametrize(
    ("text", "observed"),
    [
        ("g,y / a,5 / b,7 / TOTAL:,12", [5, 7]),
        ("g,y / All shops,12 / a,5 / b,7", [5, 7]),
        ("g,y / a,33.3 / b,33.3 / c,33.3 / Gesamt,100", [33.3] * 3),
        ("year,y / 2020,5 / 2021,7 / Total,12", [5, 7]),
        ("g,y / a,1 / b,2 / North total,3 / c,4 / d,6 / South total,10 / e,9 / Subtotal,9 / Total,22", [1, 2, 4, 6, 9]),
        ("year,sex,y / 1,f,4 / 2,f,5 / 1,m,7 / 2,m,1 / 1,Total,11 / 2,Total,6", [4, 5, 7, 1]),
        ("g,h,y / n,a,1 / n,b,2 / n,,3 / s,a,4 / s,b,6 / s,,10", [1, 2, 4, 6]),
        ("g,y / a,11 / b,25 / c,3 / d,40 / World,79", [11, 25, 3, 40]),
        ("g,y / a,1 / b,2 / c,6 / Total,9 / Average,3", [1, 2, 6]),
        ("g,y / a,1 / b,2 / c,6 / Mean,3 / SD,2.6", [1, 2, 6]),
        ("g,y / a,1.5 / b,2.5 / c,7.1 / Total,2.2", [1.5, 2.5, 7.1]),
        ("g,h,y / n,a,1 / n,b,2 / n,Total,1.9 / s,a,3 / s,b,4 / s,Total,3.2", [1, 2, 3, 4]),
        ("g,h,y / n,f,1 / n,m,2 / n,Both sexes,3 / s,f,4 / s,m,6 / s,Both sexes,10", [1, 2, 4, 6]),
        ("g,h,y / n,f,10 / n,m,21 / n,Both,31 / s,f,14 / s,m,25 / s,Both,39", [10, 21, 14, 25]),
        ("h,y / Persons,31 / f,10 / m,21 / Persons,40 / f,14 / m,25 / x,1", [10, 21, 14, 25, 1]),
        ("year,h,y / 1,f,0.1 / 2,f,1.5 / 1,m,0.2 / 2,m,2 / 1,MF,0.3 / 2,MF,3.5", [0.1, 1.5, 0.2, 2]),
        ("x,y / 11,1 / 25,2 / 3,4 / 39,7 / 78,14", [1, 2, 4, 7]),
        ("y / 120 / -45 / 80 / -30 / 60 / 185", [120, -45, 80, -30, 60]),
        ("g,y / Group,-1.57 / a,1.25 / b,-4.5 / c,2.01 / d,-0.33", [1.25, -4.5, 2.01, -0.33]),
        ("g,y / a,-11 / b,-25 / c,-3 / d,-40 / Costs,-79", [-11, -25, -3, -40]),
        ("x,y / 11,-1 / -25,2 / 3,-4 / 39,9 / 28,6", [-1, 2, -4, 9]),
    ],
)
def test_totals_are_refused_dropped_or_kept(tmp_path, text, observed):
    path = written(tmp_path, text)
    for source in (path, pd.read_csv(path)):
        with pytest.raises(ValueError, match=r"totals other rows.*totals='drop'"):
            Data(source)
        assert read(Data(source, totals="drop"), "y") == observed
        assert len(read(Data(source, totals="keep"), "y")) == text.count("/")


@pytest.mark.parametrize(
    "text",
    [
        "g,y / BP,5 / Total,9 / Shell,7 / Eni,8",
        "g,y / a,1 / b,2 / c,3",
        "g,dose,y / none,0,1.5 / N,10,2.5 / P,10,3.1 / combined,20,4.2",
        "g,y / BP,5 / Total,9 / Eni,8 / Shell,7 / Total,4",
        "g,year,y / Kix,2019,2 / Trix,2020,1 / Life,2021,4 / Total Whole Grain,2021,3",
        "dose,y / 0,1.1 / 10,1.2 / 20,1.5 / 30,2.7 / 40,3 / 100,4.1",
        "dose,drug,y / 100,a,1 / 50,a,2 / 25,a,4 / 12.5,a,5 / 6.25,a,7 / 6.25,a,8",
        "g,y / a,1 / b,2 / ,3",
        "g,dose,y / N,40,2.5 / P,60,3.1 / both,100,4.2 / N,40,2.7 / P,60,3.3 / both,100,4.9",
        "g,y / a,1 / b,2 / c,3 / a,2 / b,2 / c,4",
        "g,y / f,10 / m,21 / Both,30 / f,14 / m,25 / Both,40",
        "g,y / before,31 / after,31 / before,45 / after,45",
        "g,y / a,1 / b,1 / c,1 / d,1 / e,4",
        "g,y / a,0 / b,0 / All,0",
        "y / 0 / -2.5 / 1.25 / -0.75 / 2",
        "g,y / a,120 / b,-45 / c,80 / d,-31 / balance,-124",
        "y / 25 / -25 / 25 / -25 / 25 / 25",
        "y / 10 / -20 / 30 / -10 / 20 / -10 / 20",
        "y / -2 / -1 / 0 / 1 / 2 / 3 / 3",
        "g,y / all,1 / none,1 / all,1 / none,1",
    ],
)
def test_rows_that_only_resemble_totals_are_read(tmp_path, text):
    assert len(read(Data(written(tmp_path, text)), "y")) == text.count("/")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "y / 1 / " + "7" * 20_000 + "x", "'y'.*20,001 characters.*400"),
        ("a.csv", "x,y / " + "1,2.5 / " * 300 + "1," + "7" * 20_000, "'y'.*row 300.*400"),
        ("a.csv", "x,y / " + "1,2 / " * 300 + "1," + "7" * 20_000, "'y'.*row 300.*400"),
        ("a.json", '{"y": [' + "7" * 20_000 + ".5]}", "a.json.*400 digits"),
        ("a.json", '{"y": ' + '{"[": ' * 50_000, "a.json is nested 50,001 deep.*32"),
    ],
    ids=range(5),
)
def test_oversized_text_is_refused_quickly(tmp_path, name, text, message):
    started = time.process_time()
    with pytest.raises(ValueError, match=message) as caught:
        read(Data(written(tmp_path, text, name)), "y")
    assert time.process_time() - started < 2 and len(str(caught.value)) < 500


def test_files_that_unpack_to_too_much_are_refused(tmp_path):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"1\n" * 2**20) * 300)
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["XFD1"] = book.active["A1000"] = "y"
    book.save(tmp_path / "sparse.xlsx")
    with zipfile.ZipFile(tmp_path / "packed.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", bytes(2**26 + 1))
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match=f"{path.name} unpacks to more than .* The limit"):
            Data(path)


@pytest.mark.parametrize("name", ["a.csv.gz", "a.zip", "a.xz", "a.xlsx"])
def test_a_damaged_archive_is_named(tmp_path, name):
    with pytest.raises(ValueError, match=f"{name}.*again"):
        Data(written(tmp_path, "x,y / 1,2", name))


def mode(model, folder, entries, **options):
    return cn.optimize(model, Data(written(folder, json.dumps(entries), "a.json"), **options), device="cpu")


def test_a_json_index_without_a_zero_must_say_where_it_starts(tmp_path):
    def groups(m, g, y, pick=lambda a, g: a[g]):
        m.observe("y", D.Normal(pick(m.param("a", D.Normal(0, 1), shape=3), g), 1), y)

    entries = {"g": [2, 1], "y": [4, 8]}
    for pick in (
        lambda a, g: a[g],
        lambda a, g: a.gather(0, g.clone()),
        lambda a, g: a[None, g[0]],
        lambda a, g: a[torch.cat([g[:1], g[1:]])],
        lambda a, g: (g[:, None] == torch.arange(3)) @ a,
        lambda a, g: torch.vmap(lambda each: a.gather(0, each))(g[:, None])[:, 0],
    ):
        with pytest.raises(ValueError, match=r"one_based=\['g'\].*zero_based=\['g'\]"):
            mode(lambda m, g, y, pick=pick: groups(m, g, y, pick), tmp_path, entries)
    with pytest.raises(ValueError, match="one_based"):
        mode(lambda m, g, y: groups(m, g.long(), y), tmp_path, entries | {"g": [2.0, 1.0]})
    for found, expected in [
        (mode(lambda m, g, y: groups(m, g.sub_(1), y), tmp_path, entries), [4, 2, 0]),
        (mode(groups, tmp_path, entries, one_based="g"), [4, 2, 0]),
        (mode(lambda m, g, y: groups(m, g - 1, y), tmp_path, entries), [4, 2, 0]),
        (mode(groups, tmp_path, entries, zero_based="g"), [0, 4, 2]),
    ]:
        assert found["a"].tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "pick",
    [
        lambda a, g: a[g.tolist()],
        lambda a, g: torch.stack([(2 * a)[None, j][0] / 2 for j in g.tolist()]),
        lambda a, g: torch.stack([a[int(g[i])] for i in range(2)]),
        lambda a, g: torch.stack([a[g[i].item()] for i in range(2)]),
        lambda a, g: a[g.numpy()],
        lambda a, g: a[np.asarray(g).astype(int)],
        lambda a, g: a.gather(0, torch.tensor(g.tolist())),
        lambda a, g: a.index_select(0, torch.from_numpy(g.numpy().copy())),
        lambda a, g: (torch.tensor(g.tolist())[:, None] == torch.arange(3)) @ a,
        lambda a, g: sum(a[j] * (g == j) for j in g.unique().tolist()),
    ],
)
def test_a_json_index_is_known_again_after_it_has_left_torch(tmp_path, pick):
    def groups(m, g, y):
        m.observe("y", D.Normal(pick(m.param("a", D.Normal(0, 1), shape=3), g), 1), y)

    for g in ([2, 1], [1, 1]):
        with pytest.raises(ValueError, match=r"(?s)one_based=\['g'\].*lambda a, g"):
            mode(groups, tmp_path, {"g": g, "y": [4, 8]})


@pytest.mark.parametrize("classes", [range, torch.arange])
def test_a_json_index_that_a_loop_compares_with_each_class_must_say_where_it_starts(tmp_path, classes):
    def groups(m, g, y, first=0):
        a = m.param("a", D.Normal(0, 1), shape=2)
        for j in classes(2):
            m.observe(f"y{j}", D.Normal(a[j], 1), y[g == j + first], mask=(y != 0)[g == j + first])

    entries = {"g": [2, 1], "y": [4, 8]}
    with pytest.raises(ValueError, match=r"one_based=\['g'\]"):
        mode(groups, tmp_path, entries)
    for found in (mode(groups, tmp_path, entries, one_based="g"), mode(groups, tmp_path, entries | {"first": 1})):
        assert found["a"].tolist() == pytest.approx([4, 2], abs=1e-4)


@pytest.mark.parametrize(
    "rows",
    [
        lambda g, j: g.numpy() == j,
        lambda g, j: np.array(g.tolist()) == j,
        lambda g, j: np.asarray(g.double()) == j,
        lambda g, j: np.r_[np.asarray(g[:2]) == j, np.asarray(g[:2]) == j],
        lambda g, j: np.eye(3, dtype=bool)[np.asarray(g), j],
        lambda g, j: [each == j for each in g.tolist()],
        lambda g, j: [[True, False, False][int(each) - j] for each in g],
    ],
)
def test_json_groups_that_never_come_back_to_torch_must_say_where_they_start(tmp_path, rows):
    def groups(m, g, y):
        a = m.param("a", D.Normal(0, 1), shape=2)
        for j in range(2):
            m.add(-((a[j] - y[rows(g, j)]) ** 2).sum() / 2)

    entries = {"g": [2, 1, 2, 1], "y": [3, 9, 3, 9]}
    with pytest.raises(ValueError, match=r"(?s)one_based=\['g'\].*lambda g, j"):
        mode(groups, tmp_path, entries)
    assert mode(groups, tmp_path, entries, one_based="g")["a"].tolist() == pytest.approx([6, 2], abs=1e-4)


@pytest.mark.parametrize(
    "means",
    [
        lambda a, g, n: a[g.numpy() - 1],
        lambda a, g, n: torch.stack([a[int(each) - 1] for each in g]),
        lambda a, g, n: a[np.repeat([1, 0, 1], n.tolist())],
    ],
)
def test_zero_based_leaves_json_groups_and_sizes_as_they_are(tmp_path, means):
    def groups(m, g, n, y):
        m.observe("y", D.Normal(means(m.param("a", D.Normal(0, 1), shape=2), g, n), 1), y)

    found = mode(groups, tmp_path, {"g": [2, 1, 1, 2], "n": [1, 2, 1], "y": [3, 9, 9, 3]}, zero_based=["g", "n"])
    assert found["a"].tolist() == pytest.approx([6, 2], abs=1e-4)


def test_a_comparison_in_numpy_is_seen_though_the_groups_are_shifted_elsewhere(tmp_path):
    def groups(m, g, y):
        a, g = m.param("a", D.Normal(0, 1), shape=2), g.numpy()
        m.add(a[g - 1].sum() - sum(((a[j] - y[g == j]) ** 2).sum() for j in range(2)))

    with pytest.raises(ValueError, match=r"one_based=\['g'\]"):
        mode(groups, tmp_path, {"g": [2, 1, 2, 1], "y": [3, 9, 3, 9]})


def test_the_starts_of_slices_from_json_must_say_where_they_count_from(tmp_path):
    def windows(m, start, y, shift=0):
        means = torch.stack([y[at - shift if shift else at : at - shift + 2].mean() for at in start])
        m.observe("y", D.Normal(m.param("a", D.Normal(0, 1), shape=2), 1), means)

    def halves(m, n, y):
        first, second = n
        m.observe("y", D.Normal(m.param("a", D.Normal(0, 1)), 1), y[first : first + second].mean())

    entries = {"start": [1, 3], "n": [2, 2], "y": [4.0, 4.0, 8.0, 8.0]}
    with pytest.raises(ValueError, match=r"one_based=\['start'\]"):
        mode(windows, tmp_path, entries)
    assert mode(windows, tmp_path, entries | {"shift": 1})["a"].tolist() == pytest.approx([2, 4], abs=1e-4)
    assert mode(halves, tmp_path, entries)["a"].item() == pytest.approx(4, abs=1e-4)


def test_json_classes_without_a_zero_must_too_but_counts_need_not(tmp_path):
    def classes(m, y):
        m.observe("y", D.Categorical(m.param("p", D.Dirichlet(torch.full((3,), 2.0)))), y)

    def counts(m, y):
        m.observe("y", D.Poisson(m.param("rate", D.Exponential(1))), y)

    with pytest.raises(ValueError, match="one_based"):
        mode(classes, tmp_path, {"y": [1, 1, 2]})
    with pytest.raises(ValueError, match="one_based"):
        mode(lambda m, y: classes(m, torch.tensor(y.tolist())), tmp_path, {"y": [1, 1, 2]})
    assert mode(classes, tmp_path, {"y": [1, 1, 2]}, one_based="y")["p"].argsort().tolist() == [2, 1, 0]
    assert mode(counts, tmp_path, {"y": [1, 1, 2]})["rate"].item() == pytest.approx(1, abs=1e-4)


def test_empty_json_arrays_leave_the_prior(tmp_path):
    def model(m, X, g, y):
        b = m.param("b", D.Normal(3, 1), shape=2)
        m.observe("y", D.Normal(X @ b + (X * b).sum(-1) + X[:, 1] * b[0] + b[g] + (X @ b.diag()).sum(1), 1), y)

    assert mode(model, tmp_path, {"X": [], "g": [], "y": []})["b"].tolist() == pytest.approx([3, 3], abs=1e-4)

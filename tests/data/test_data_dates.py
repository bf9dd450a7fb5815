"""Dates are labels in the order of time, and one day is one label however it is given."""

import datetime as dt

import numpy as np
import pandas as pd
import pytest
import torch

import cobnut as cn
from cobnut import distributions as D
from cobnut._data.data import Data, as_given, read_entry
from cobnut._density.identity import data_identity, digest
from cobnut._model.running import BoundModel

DAYS = pd.to_datetime(["2024-02-01", "2023-12-25", "2024-01-13", "2024-02-01"])
LABELS, CODES = ["2023-12-25", "2024-01-13", "2024-02-01"], [2, 0, 1, 2]


def factor(source, **options):
    data = Data(source, **options)
    return read_entry(data, "day", torch.float64).value.tolist(), data.coords["day"]


def saved(folder, days, name="days.csv", **more):
    pd.DataFrame({"day": days, **more}).to_csv(folder / name, index=False)
    return folder / name


@pytest.mark.parametrize(
    "spelling",
    [
        *("%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d.%m.%y", "%m/%d/%Y", "%d/%m/%y", "%d-%m-%Y", "%d-%b-%y", "%d%b%Y"),
        *("%b %d, %Y", "%A, %d %B %Y", "%a %b %d %Y", "%Y-%m-%dT00:00:00.000", "%m/%d/%Y 12:00 AM", "%Y年%m月%d日"),
        *("%a %b %d %H:%M:%S %Y", "%Y_%m_%d", "%d.%m.%Y 0.00"),
    ],
)
def test_usual_spellings(tmp_path, spelling):
    days = [day.strftime(spelling) for day in DAYS]
    assert factor(saved(tmp_path, days)) == factor({"day": days}) == (CODES, LABELS)


@pytest.mark.parametrize(
    "days",
    [
        DAYS,
        DAYS.to_numpy().astype("M8[D]"),
        DAYS.date,
        DAYS.to_period("D"),
        pd.Categorical(DAYS),
        pd.Categorical(DAYS.strftime("%d/%m/%Y")),
        [dt.date(2024, 2, 1), "25. Dez. 2023", np.datetime64("2024-01-13"), pd.Timestamp("2024-02-01")],
        ["1/2/2024", "25/12/2023", "January 13th, 2024", "01/02/2024"],
    ],
)
def test_one_day_is_one_label_in_every_type(days):
    assert factor({"day": days}) == (CODES, LABELS)
    assert factor({"day": days}, coords={"day": DAYS[:3]}) == ([0, 1, 2, 0], [LABELS[2], *LABELS[:2]])


@pytest.mark.parametrize(
    ("days", "codes", "labels"),
    [
        (["1/13/24 1:00 PM", "1/13/24 9:30 AM"], [1, 0], ["2024-01-13 09:30:00", "2024-01-13 13:00:00"]),
        (
            ["2024-01-01T10:00+02", "2024-01-01T09:00Z"],
            [0, 1],
            ["2024-01-01 10:00:00+02:00", "2024-01-01 09:00:00+00:00"],
        ),
        (pd.to_datetime([2, 1]), [1, 0], ["1970-01-01 00:00:00.000000001", "1970-01-01 00:00:00.000000002"]),
        (["13/1/2024", "NA", None], [0, -1, -1], ["2024-01-13"]),
        (["Jan 2024", "Dec 2023", "Feb 2024"], [1, 0, 2], ["Dec 2023", "Jan 2024", "Feb 2024"]),
        (["Q1 2024", "Q4 2023"], [1, 0], ["Q4 2023", "Q1 2024"]),
        (["2024-10", "2024-9"], [1, 0], ["2024-9", "2024-10"]),
        (["1/13/24 9:00 EST", "1/13/24 8:00 PST"], [0, 1], ["2024-01-13 09:00:00-05:00", "2024-01-13 08:00:00-08:00"]),
        (["pre 13/1/2024", "post 13/1/2024"], [1, 0], ["post 13/1/2024", "pre 13/1/2024"]),
        (["1-1-9", "1-1-10", "1-2-10"], [1, 0, 2], ["1-1-10", "1-1-9", "1-2-10"]),
        (["May", "Jan", "Eve"], [2, 1, 0], ["Eve", "Jan", "May"]),
        (["1001-10-1", "1001-2-45"], [0, 1], ["1001-10-1", "1001-2-45"]),
        (["1.2.3", "1.10.0", "May"], [1, 0, 2], ["1.10.0", "1.2.3", "May"]),
    ],
)
def test_times_periods_and_what_is_no_date(days, codes, labels):
    assert factor({"day": days}) == (codes, labels)


@pytest.mark.parametrize(
    "text",
    [
        "Jan, Feb, Mar, Apr, May, Jun, Jul, Aug, Sep, Oct, Nov, Dec",
        "January, April, July, October",
        "Nov, Dec, Jan, Feb",
        "Mon, Tue, Wed, Thu, Fri, Sat, Sun",
        "Sunday, Monday, Tuesday",
        "Jan 15, Jan 31, Feb 14, Mar 01",
        "Nov 23, Dec 23, Jan 24, Nov 24",
        "9-Dec, 15-Dec, 2-Jan",
        "Mar 31, Jun 30, Sep 30, Dec 31",
        "9/30, 10/1, 10/2",
        "30/9, 1/10, 2/10",
        "12/30, 12/31, 1/1",
        "1/5, 1/12, 1/19",
        "3/31, 6/30, 9/30, 12/31",
        "9/9, 9/10, 9/11",
        "1/23, 11/23, 1/24, 2/24",
        "9.9., 1.10., 2.10.",
        "4Q23, 1Q24",
        "H2 2023, H1 2024",
        "9:00, 10:00, 13:30",
        "9am, 12:30 PM, 1 PM",
    ],
)
def test_times_that_are_no_dates_are_in_order_and_keep_their_spelling(text):
    labels = text.split(", ")
    assert factor({"day": labels[::-1]}) == (list(range(len(labels)))[::-1], labels)


@pytest.mark.parametrize(
    ("days", "message"),
    [
        (["1/2/2024", "3/2/2024"], "'1/2/2024'.*dayfirst=True"),
        (["13/2/2024", "2/14/2024"], "day first.*month first"),
        (["13/2/2024", "30/2/2024", "14/2/2024"], "'30/2/2024' in row 1"),
        (["2024-01-01", "2024-01-02", "soon"], "'soon' in row 2"),
        (["Jan 2024", "Feb 2024", "later"], "'later' in row 2"),
        (["24-01-13", "24-01-14"], "first or last"),
        (["13/1/65", "13/1/72"], "centuries"),
    ],
)
def test_unclear_dates_are_refused_and_can_stay_text(days, message):
    with pytest.raises(ValueError, match=message):
        factor({"day": days})
    assert factor({"day": days}, parse_dates=False)[1] == sorted(days)
    assert factor({"day": days}, coords={"day": days}) == (list(range(len(days))), days)


def test_what_settles_day_against_month(tmp_path):
    days, february = ["3/2/2024", "1/2/2024"], ([1, 0], ["2024-02-01", "2024-02-03"])
    assert factor(saved(tmp_path, days), dayfirst=True) == february
    assert factor(saved(tmp_path, days), parse_dates=["Day"], date_format="%d/%m/%Y") == february
    assert factor(saved(tmp_path, days, until=["4/2/2024", "20/2/2024"])) == february
    assert factor(saved(tmp_path, [20240203, 20240201]), parse_dates=[0]) == february
    assert factor(saved(tmp_path, days), dayfirst=False)[1] == ["2024-01-02", "2024-03-02"]
    with pytest.raises(ValueError, match="'a' in row 0"):
        factor(saved(tmp_path, ["a"]), parse_dates="day")


def levels(m, day, y):
    m.observe("y", D.Normal(m.record("mean", m.param("level", D.Normal(0, 50), dims="day")[day]), 0.01), y)


def predicted(fit, data):
    return cn.predict(levels, fit, data, seed=1)["y"].mean((0, 1)).round().tolist()


@pytest.mark.filterwarnings("ignore")
def test_new_rows_find_their_day(tmp_path):
    path = saved(tmp_path, ["2/1/2024", "1/2/2024", "13/2/2024"], y=[1.0, 2, 3])
    cn.sample(levels, path, seed=1, draws=20, warmup=200, chains=1, device="cpu").save(tmp_path / "fit.nc")
    fit = cn.load(tmp_path / "fit.nc")
    zoned = pd.Timestamp("2024-02-01", tz="Europe/Paris")
    for day in (dt.date(2024, 2, 1), zoned, "Feb 1, 2024", "01/02/2024"):
        assert predicted(fit, {"day": [day]}) == predicted(fit, saved(tmp_path, [day], "new.csv")) == [2]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("spelling", ["%Y-%m-%d %H:%M:%S", "%d/%m/%Y"])
def test_new_rows_find_a_day_that_a_fit_holds_as_text(tmp_path, spelling):
    days = DAYS[:3].strftime(spelling)
    data = Data({"day": days, "y": [1.0, 2, 3]}, coords={"day": sorted(days)})
    fit = cn.sample(levels, data, seed=1, draws=20, warmup=200, chains=1, device="cpu")
    assert predicted(fit, {"day": DAYS.date}) == [1, 2, 3, 1]
    assert predicted(fit, saved(tmp_path, days[:1])) == [1]


def test_a_store_knows_labels_as_their_source_spelled_them():
    bound = BoundModel(lambda m, day, town: None, {"day": DAYS, "town": ["a ", "b"]}, torch.float64)
    assert data_identity(bound) == {
        "day": digest(torch.tensor(CODES), [f"{label} 00:00:00" for label in LABELS]),
        "town": digest(torch.tensor([0, 1]), ["a ", "b"]),
    }


def test_days_without_a_year_ask_where_their_order_is_open():
    days = {"day": ["10/9", "9/10", "11/9"]}
    with pytest.raises(ValueError, match=r"'day'.*day from the month.*dayfirst=True"):
        factor(days)
    assert factor(days, dayfirst=True)[1] == ["10/9", "11/9", "9/10"]
    assert factor(days, dayfirst=False)[1] == ["9/10", "10/9", "11/9"]
    assert factor(days | {"born": ["1/13/2001"] * 3})[1] == ["9/10", "10/9", "11/9"]
    assert factor({"day": ["1/4", "2/3", "3/3"]}, dayfirst=True)[1] == ["2/3", "3/3", "1/4"]


@pytest.mark.parametrize("text", ["1/2 2/3 3/4", "1/1 1/2 2/2", "0/0 0/1 1/1", "20/20 20/40", "6/12 6/6 6/60"])
def test_fractions_and_genotypes_with_one_order_need_no_option(text):
    assert factor({"day": text.split()[::-1]})[1] == text.split()


@pytest.mark.parametrize("text", ["1/5 1/12 2/3", "1/5 1/12", "1/2 1/4 1/16", "1/3 2/2 3/2"])
def test_days_that_look_like_fractions_or_genotypes_get_no_order_from_their_spelling(text):
    labels = text.split()
    days = {"day": labels[::-1]}
    with pytest.raises(ValueError, match=r"'day' has.*dayfirst=True.*parse_dates=False"):
        factor(days)
    assert factor(days, dayfirst=False)[1] == labels
    assert factor(days, coords={"day": labels[::-1]})[1] == labels[::-1]
    assert factor(days, parse_dates=False)[1] == sorted(labels)


def test_another_column_does_not_make_days_of_fractions():
    days = {"day": ["1/5", "1/12", "2/3"], "born": ["13/1/2001"] * 3}
    with pytest.raises(ValueError, match="a fraction or a day"):
        factor(days)
    assert factor(days, dayfirst=True)[1] == ["2/3", "1/5", "1/12"]


@pytest.mark.parametrize("zone", ["", "Z", "+05:30", "-00:00"])
@pytest.mark.parametrize(
    "times",
    [(" 09:30:00", " 00:00:00"), ("T00:00:00",) * 2, ("T09:30:00.250", "T09:30:00.000"), (" 01:02:03.000004",) * 2],
)
def test_timestamps_of_one_width_are_read_as_any_others_are(times, zone):
    stamps = [f"2024-02-29{times[0]}{zone}", f"2023-12-31{times[1]}{zone}"]
    uniform, one_by_one = Data({"t": stamps}), Data({"t": [*stamps, "NA"]})
    assert uniform.coords == one_by_one.coords and uniform.coords["t"][0].startswith("2023")
    assert as_given(uniform, "t", uniform.coords["t"]) == stamps[::-1]
    with pytest.raises(ValueError, match="holds dates, but has '2023-02-29"):
        read_entry(Data({"t": [*stamps, stamps[0].replace("2024", "2023")]}), "t", torch.float64)

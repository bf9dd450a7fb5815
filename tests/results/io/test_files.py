"""Saving and loading."""

import datetime as dt
import errno
import math
import os
import resource
import signal
import stat
import tracemalloc
from decimal import Decimal
from pathlib import Path
from zoneinfo import ZoneInfo

import h5netcdf
import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr

from cobnut._results import check_writable, load
from cobnut._results.io import netcdf
from tests.results.builders import assert_same_fit, autoregressive, make_fit

NAMES = [
    *["", " ", ".", "..", "/", "a/b", "a_b", "\0", "a\0b", "a\n", "x ", "\ud800", "größe", "树" * 200],
    *["chain", "draw", "chain_2", "posterior", "lp", "[bold]", "x", "x_dim_0", "_nc4_non_coord_x"],
    *["name", "dtype", "values", "_FillValue", "phony_dim_0"],
]
LABELS = {
    "text": ["b", "", "1", "é"],
    "unstorable text": ["a\0", "\ud800"],
    "repeated": ["a", "a"],
    "ints": [3, -1, 2**62 + 1],
    "huge ints": [2**70, 1],
    "floats": [0.1, -0.0, math.nan, math.inf],
    "bools": [True, False],
    "mixed": [1, 1.0, True, "1", None],
    "timestamps": [pd.Timestamp("2020-01-01"), pd.Timestamp("2020-01-01 00:00:00.000000001")],
    "zoned": [pd.Timestamp("2020-06-01", tz="Europe/Oslo"), pd.Timestamp("2020-06-01", tz="UTC")],
    "datetimes": [dt.datetime(2020, 1, 2, 3), dt.datetime(2020, 1, 2, tzinfo=ZoneInfo("Asia/Tokyo"))],
    "dates": [dt.date(2020, 1, 2), dt.date(1, 1, 1)],
    "spans": [pd.Timedelta("1h"), dt.timedelta(days=-1, microseconds=1), dt.time(3, 4)],
    "numpy": [np.int32(1), np.float32(0.1), np.bool_(True), np.str_("a"), np.datetime64("2020-01-02")],
    "bins": list(pd.cut([1, 5, 9], 2).categories),
    "months": list(pd.period_range("2020-01", periods=2, freq="M")),
    "others": [("a", 1), b"\xff", Decimal("1.10")],
}


ADDED_IN = {1: {}, 2: {"metric": "dense", "choices": {"metric": "dense, as asked."}}}
ADDED_IN[5] = ADDED_IN[4] = ADDED_IN[3] = ADDED_IN[2] | {"warmup": 7}


def small_fit(version=5):
    """The contents of each version-N.nc, which must load for good."""
    x = torch.arange(24, dtype=torch.float64).view(2, 3, 4) / 8
    return make_fit(
        {"mu": x[..., 0], "a/b": x[..., :2].float(), "n": x.long().view(2, 3, 2, 2), "yes": x[..., 1] > 1},
        stats={"lp": -x[..., 3]},
        dims={"a/b": ("county",), "n": ("day", None)},
        coords={"county": ["Aitkin", "Anoka"], "day": [pd.Timestamp(2020, 1, 1), pd.Timestamp(2020, 1, 2)]},
        seed=2**64 - 1,
        complete=False,
        warnings=["A warning."],
        timings={"warmup": 0.1, "compile": 2.0},
        **ADDED_IN[version],
    )


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.nc"


def assert_round_trip(fit, path):
    fit.save(path)
    loaded = load(path)
    assert_same_fit(loaded, fit)
    assert all(loaded[name].device.type == "cpu" for name in loaded)
    assert len(loaded.summary()) == sum(math.prod(fit[name].shape[2:]) for name in fit)
    with xr.open_datatree(path, engine="h5netcdf") as opened:
        for tree in (fit.to_xarray(), opened):
            for name, array in zip(fit, tree["posterior"].data_vars.values(), strict=True):
                np.testing.assert_array_equal(array.values, fit[name].cpu().numpy(), strict=True)


@pytest.mark.parametrize("version", ADDED_IN)
def test_every_version_still_loads(version):
    loaded = load(Path(__file__).with_name(f"version-{version}.nc"))
    assert_same_fit(loaded, small_fit(version))
    assert loaded.metric == ("diagonal" if version == 1 else "dense")


def test_xarray_reads_the_same_tree(path):
    assert_round_trip(small_fit(), path)
    with xr.open_datatree(path, engine="h5netcdf") as opened:
        xr.testing.assert_equal(opened, small_fit().to_xarray())


@pytest.mark.slow
@pytest.mark.parametrize("draws", [0, 1, 5])
def test_dtypes_strides_and_empty_axes(draws, path, device):
    x = autoregressive(2, 5, 3, 2)[:, :draws].to(device)
    variables = {
        "strided": x.transpose(2, 3),
        "single": x.float(),
        "long": x.long() + 2**62 + 1,
        "flag": x > 0,
        "empty": x[:, :, :0],
        "not finite": x.log() / 0,
        "expanded": x[..., :1].expand_as(x),
    }
    assert_round_trip(make_fit(variables, dims={"empty": ("none", None)}, coords={"none": []}), path)


@pytest.mark.slow
def test_any_string_is_a_name(path):
    x = autoregressive(2, 5, len(NAMES), 2, 2, 2)
    fit = make_fit(
        {name: x[:, :, i] for i, name in enumerate(NAMES)},
        dims={name: (name, None, name) for name in NAMES},
        coords={name: [name, "other"] for name in NAMES},
        warnings=NAMES,
    )
    assert_round_trip(fit, path)


@pytest.mark.slow
def test_any_string_is_a_dimension(path):
    x = autoregressive(2, 5, 2)
    dims = {f"v{i}": (name,) for i, name in enumerate(NAMES)}
    assert_round_trip(make_fit(dict.fromkeys(dims, x), dims=dims), path)


def test_an_unlabelled_dimension_may_have_two_sizes(path):
    x = autoregressive(2, 5, 3)
    assert_round_trip(make_fit({"a": x, "b": x[..., :2]}, dims={"a": ("k",), "b": ("k",)}), path)


@pytest.mark.slow_except("dates", "mixed", "others")
@pytest.mark.parametrize("labels", LABELS.values(), ids=LABELS)
def test_labels_keep_their_types(labels, path):
    coords = {"unused": labels, "k": labels}
    assert_round_trip(make_fit({"x": autoregressive(2, 5, len(labels))}, dims={"x": ("k",)}, coords=coords), path)


def test_unknown_labels_are_saved_as_text(path):
    with pytest.warns(UserWarning, match="complex"):
        make_fit({"x": torch.zeros(1, 1, 1)}, dims={"x": ("k",)}, coords={"k": [1j]}).save(path)
    assert load(path).coords == {"k": ["1j"]}


def test_a_manifest_may_be_large(path):
    coords = {"k": [f"label {i}" for i in range(20_000)]}
    make_fit({"x": torch.zeros(1, 1, 20_000)}, dims={"x": ("k",)}, coords=coords).save(path)
    assert load(path).coords == coords


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_file_and_no_litter(failure, path, monkeypatch):
    def fail(*_):
        raise failure

    path.write_bytes(b"old")
    monkeypatch.setattr(netcdf, "_storable", fail)
    with pytest.raises(type(failure)):
        small_fit().save(path)
    assert path.read_bytes() == b"old"
    assert list(path.parent.iterdir()) == [path]


def test_running_out_of_space_at_any_point(path):
    fit = small_fit()
    fit.save(path)
    old = path.read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for room in (*range(0, len(old), 2000), len(old) - 1):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            with pytest.raises(OSError, match=r"Cannot save to .*fit\.nc.*too large"):
                fit.save(path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert path.read_bytes() == old
        assert list(path.parent.iterdir()) == [path]


def test_ctrl_c_inside_hdf5_waits_until_that_has_returned(path, monkeypatch):
    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        returned.append(write(*arguments))
        return returned[-1]

    write, returned = os.pwrite, []
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "pwrite", interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background ignores it.
    try:
        with pytest.raises(KeyboardInterrupt):
            small_fit().save(path)
    finally:
        assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert returned
    assert path.read_bytes() == b"old"
    assert list(path.parent.iterdir()) == [path]


def test_saving_copies_a_block_at_a_time(path, monkeypatch):
    monkeypatch.setattr(netcdf, "_BLOCK_BYTES", 2**18)
    draws = autoregressive(3, 1001, 700)
    fit = make_fit({"wide": draws[..., 30:], "narrow": draws[..., :13], "flags": draws[..., ::2] > 0})
    tracemalloc.start()
    try:
        fit.save(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < draws.nbytes / 4
    assert_same_fit(load(path), fit)


def test_permissions_are_ordinary_and_kept(path):
    plain = path.with_name("plain")
    plain.touch()
    small_fit().save(path)
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    small_fit().save(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def test_saving_through_a_link_updates_its_file(path):
    link = path.with_name("link.nc")
    link.symlink_to(path)
    small_fit().save(link)
    assert link.is_symlink() and "mu" in load(path)


@pytest.mark.parametrize("attempt", [check_writable, lambda path: small_fit().save(path)])
def test_unwritable_paths_are_explained(attempt, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(FileNotFoundError, match=r"fit\.nc.*folder does not exist"):
        attempt(tmp_path / "absent" / "fit.nc")
    for folder in (tmp_path, f"{tmp_path}/new/"):
        with pytest.raises(IsADirectoryError, match="it is a folder"):
            attempt(folder)
    with pytest.raises(OSError, match="not a regular file"):
        attempt(tmp_path / "pipe")
    with pytest.raises(OSError, match="too long"):
        attempt(tmp_path / ("x" * 300))
    assert os.listdir(tmp_path) == ["pipe"]


def test_a_read_only_file_is_refused(path, monkeypatch):
    path.touch()
    # Not chmod, which does not bind root.
    monkeypatch.setattr(os, "access", lambda *_: False)
    with pytest.raises(PermissionError, match="read-only"):
        check_writable(path)


def test_check_writable_changes_nothing(path):
    check_writable(path)
    assert not list(path.parent.iterdir())
    path.write_bytes(b"old")
    check_writable(path)
    assert path.read_bytes() == b"old"


def test_missing_and_foreign_files(path):
    with pytest.raises(FileNotFoundError, match=r"fit\.nc.*no such file"):
        load(path)
    path.write_text("a,b\n1,2\n")
    with pytest.raises(ValueError, match="not a cobnut fit"):
        load(path)
    small_fit().to_xarray().to_netcdf(path, engine="h5netcdf")
    with pytest.raises(ValueError, match="not a cobnut fit"):
        load(path)


def test_truncated_files(path):
    small_fit().save(path)
    whole = path.read_bytes()
    for size in (0, 5, 100, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="truncated or damaged"):
            load(path)


def test_a_newer_format(path):
    small_fit().save(path)
    with h5netcdf.File(path, "a") as root:
        root.attrs["cobnut_format_version"] = 6
    with pytest.raises(ValueError, match=r"version 6.*Upgrade cobnut"):
        load(path)

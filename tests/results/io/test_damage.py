"""A saved fit that has been damaged, or that asks too much of its reader."""

import json
import shutil
import tracemalloc
from pathlib import Path

import h5netcdf
import h5py
import pytest

from cobnut._results import load
from cobnut._results.io import checksums
from cobnut._results.io.limits import parse_json
from tests.results.builders import assert_same_fit, autoregressive, make_fit


@pytest.fixture
def path(tmp_path):
    make_fit({"x": autoregressive(2, 5, 3)}).save(tmp_path / "fit.nc")
    return tmp_path / "fit.nc"


@pytest.fixture
def old_path(tmp_path):
    return Path(shutil.copy(Path(__file__).with_name("version-3.nc"), tmp_path))


def assert_damaged(path, cause=""):
    with pytest.raises(ValueError, match=f"{path.name}.*damaged.*{cause}"):
        load(path)


def test_a_flipped_bit_in_any_byte(path):
    whole = path.read_bytes()
    flips = [(place, place % 8) for place in range(len(whole))]
    flips += [(place, bit) for place in range(len(whole) - 12, len(whole)) for bit in range(8)]
    with open(path, "r+b", buffering=0) as file:
        for place, bit in flips:
            file.seek(place)
            file.write(bytes([whole[place] ^ 1 << bit]))
            assert_damaged(path)
            file.seek(place)
            file.write(whole[place : place + 1])
    assert "x" in load(path)


def test_a_changed_end(path):
    whole = path.read_bytes()
    cut = [whole[:-count] for count in (*range(1, 26), 512, 4096)]
    for changed in (*cut, whole + b"\n", whole * 2, whole[:-4096] + bytes(4096)):
        path.write_bytes(changed)
        assert_damaged(path)


@pytest.mark.parametrize("version", [0, 2, 3, 4])
def test_no_version_number_turns_the_check_off(version, path):
    with h5py.File(path, "a") as root:
        root.attrs["cobnut_format_version"] = version
        root["posterior/x"][0, 0, 0] = 7
    assert_damaged(path, "checksum")


@pytest.mark.parametrize("is_sealed", [False, True])
@pytest.mark.parametrize(
    ("shape", "dtype"), [((2, 10**9), "float64"), ((0, 2 * 10**9), "float64"), ((2, 8), "V999999999")]
)
def test_a_small_file_that_declares_16_gb(shape, dtype, is_sealed, old_path):
    with h5netcdf.File(old_path, "a") as root:
        manifest = json.loads(root.attrs["cobnut_manifest"])
        manifest["groups"]["posterior"]["arrays"][0].update(stored_as="huge", shape=shape, dtype=dtype)
        root.attrs["cobnut_manifest"] = json.dumps(manifest)
        root["posterior"].dimensions["one"], root["posterior"].dimensions["other"] = shape
        root["posterior"].create_variable("huge", ("one", "other"), "f8", chunks=(1, 8))
    if is_sealed:
        with open(old_path, "r+b") as file:
            checksums.seal(file)
    tracemalloc.start()
    try:
        assert_damaged(old_path, "'mu' it declares .* the limit is 100 times")
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


def test_an_old_file_that_another_program_has_compressed(old_path):
    before = load(old_path)
    with h5netcdf.File(old_path, "a") as root:
        manifest = json.loads(root.attrs["cobnut_manifest"])
        manifest["groups"]["posterior"]["arrays"][0]["stored_as"] = "packed"
        root.attrs["cobnut_manifest"] = json.dumps(manifest)
        root["posterior"].create_variable("packed", ("chain", "draw"), data=before["mu"].numpy(), compression="gzip")
    assert_same_fit(load(old_path), before)


def test_a_deep_manifest(old_path):
    with h5py.File(old_path, "a") as root:
        root.attrs["cobnut_manifest"] = '{"run": ' + "[" * 10**5 + "]" * 10**5 + "}"
    assert_damaged(old_path, "nested 100,001 deep, and the limit is 100")


def test_brackets_in_text_are_not_nesting():
    contents = {"labels": ["\\", "[" * 200, '"' + "{" * 200, '\\"' + "[" * 200], "many": [[]] * 200}
    assert parse_json(json.dumps(contents)) == contents
    with pytest.raises(ValueError, match="nested 101 deep"):
        parse_json('{"\\\\": "' + "]" * 200 + '", "deep": ' + "[" * 100 + "]" * 100 + "}")


def test_an_array_that_is_larger_than_its_dimensions(old_path):
    with h5py.File(old_path, "a") as root:
        group = root["posterior"]
        del group["mu"]
        huge = group.create_dataset("mu", (2, 10**9), "f8", chunks=(1, 8))
        for axis, name in zip(huge.dims, ("chain", "draw"), strict=True):
            axis.attach_scale(group[name])
    assert_damaged(old_path, r"'mu' has shape \(2, 1000000000\)")

import os
import subprocess
import sys

import pytest

from cobnut._runtime import cache


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("COBNUT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def never():
    raise AssertionError("built again")


def test_an_entry_is_built_once_for_each_key():
    assert cache.cached(("a", "b"), lambda: b"first") == b"first"
    assert cache.cached(("a", "b"), never) == b"first"
    assert cache.cached(("ab",), lambda: b"second") == b"second"


@pytest.mark.parametrize("damage", [lambda old: b"", lambda old: old[:-1], lambda old: old[:-1] + b"?"])
def test_a_damaged_entry_is_rebuilt(folder, damage):
    cache.cached(("key",), lambda: b"binary")
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.cached(("key",), lambda: b"rebuilt") == b"rebuilt"
    assert cache.cached(("key",), never) == b"rebuilt"


def test_the_least_recently_used_entries_go_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 3500)
    for age, key in enumerate("abc"):
        before = set(folder.glob("*"))
        cache.cached((key,), lambda: bytes(1000))
        os.utime((set(folder.glob("*")) - before).pop(), (age, age))
    (folder / "notes.txt").write_bytes(bytes(9000))
    cache.cached(("a",), never)
    cache.cached(("d",), lambda: bytes(1000))
    assert len(list(folder.iterdir())) == 4 and (folder / "notes.txt").exists()
    cache.cached(("a",), never)
    assert cache.cached(("b",), lambda: b"evicted") == b"evicted"


def test_an_unusable_folder_warns_and_still_builds(folder):
    folder.write_text("a file is in the way")
    with pytest.warns(UserWarning, match="COBNUT_CACHE_DIR"):
        assert cache.cached(("key",), lambda: b"binary") == b"binary"


WORKER = """
import runpy, sys
cache = runpy.run_path(sys.argv[1])
cache["cached"].__globals__["MAX_BYTES"] = 300_000
for round in range(300):
    expected = bytes([round % 7]) * 100_000
    assert cache["cached"]((str(round % 7),), lambda: expected) == expected
"""


@pytest.mark.slow
def test_processes_that_fill_and_evict_at_once_never_read_a_wrong_entry(folder):
    command = [sys.executable, "-W", "error", "-c", WORKER, cache.__file__]
    workers = [subprocess.Popen(command) for _ in range(6)]
    assert [worker.wait(120) for worker in workers] == [0] * 6
    assert sum(path.stat().st_size for path in folder.iterdir()) <= 300_000

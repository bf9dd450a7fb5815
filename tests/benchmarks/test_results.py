"""What a results file keeps when rows are added."""

import json
import math

import pytest

from benchmarks import results
from tests.benchmarks.rows import failed, timed


def after(folder, *rows):
    for row in rows:
        results.add(folder, "cpu", [row])
    return results.read_folder(folder)["cpu"]


def test_a_run_replaces_only_what_it_measured(tmp_path):
    first, second, again = timed("gp", "a", 1, 2), timed("gp", "b", 1, 3), timed("gp", "a", 1, 4, day=2)
    assert after(tmp_path, first, second, again) == [again, second]
    assert after(tmp_path, first) == [again, second]  # A stale copy in a merged file loses.


@pytest.mark.parametrize("name", ["a", results.WHOLE_PART])
def test_a_failure_keeps_the_measurement_and_stands_until_a_later_success(tmp_path, name):
    good, bad, mended = timed("gp", "a", 1, 2), failed("gp", name, day=2), timed("gp", "a", 1, 3, day=3)
    assert after(tmp_path, good, bad) == [good, bad]
    assert bad in after(tmp_path, timed("gp", "a", 1, 2, day=2), timed("inverse", "a", 1, 2, day=3))
    assert bad not in after(tmp_path, mended)


def test_an_error_or_a_figure_that_json_cannot_hold_is_a_failure():
    assert results.attempt("a", lambda: {"x": 1 / 0})["error"].startswith("ZeroDivisionError")
    assert "error" in results.attempt("a", lambda: {"x": math.nan})


def test_another_format_is_refused(tmp_path):
    (tmp_path / "cpu.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(ValueError, match="format 2"):
        results.read_folder(tmp_path)

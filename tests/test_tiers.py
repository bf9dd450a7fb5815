"""Each test is in one tier, and a mark cannot name a case that is gone."""

from pathlib import Path

import pytest

from tests.tiers import EXHAUSTIVE

CASES = """
import pytest

@pytest.mark.{mark}
@pytest.mark.parametrize("name", ["a", "ab", "b-c"])
@pytest.mark.parametrize("size", [1])
def test_it(name, size):
    pass
"""


@pytest.fixture(autouse=True)
def settings(pytester, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    pytester.makeini("[pytest]\naddopts = -p tests.tiers\nmarkers =\n slow\n slow_in\n slow_except")


@pytest.fixture
def selected(pytester):
    def select(mark, *options):
        pytester.makepyfile(CASES.format(mark=mark))
        run = pytester.inline_run("--collect-only", "--disable-plugin-autoload", *options)
        failures = [str(report.longrepr) for report in run.getfailedcollections()]
        items = run.getcall("pytest_collection_finish").session.items
        return failures or [item.callspec.params["name"] for item in items]

    return select


@pytest.mark.parametrize("mark", ['slow_in("a", "c")', 'slow_except("ab")'])
def test_the_named_cases_go_to_their_tier(mark, selected):
    assert selected(mark, "-m", "slow") == ["a", "b-c"]
    assert selected(mark, "-m", "not slow") == ["ab"]
    assert selected(mark) == ["a", "ab", "b-c"]


def test_an_unknown_case_is_an_error(selected):
    assert selected('slow_except("a", "d")') == ["slow_except names ['d'], but test_it has no such case."]


@pytest.mark.slow
def test_several_workers_report_each_deselected_test_once(pytester):
    pytester.makepyfile("import hypothesis  # Its plug-in reads the reports." + CASES.format(mark='slow_except("a")'))
    result = pytester.runpytest_subprocess("-n", "2", "-m", "not slow")
    assert result.ret == 0
    result.assert_outcomes(passed=1, deselected=2)


def test_each_exhaustive_test_exists():
    for line in EXHAUSTIVE:
        path, _, name = line.partition("::")
        assert f"def {name.partition('[')[0]}" in (Path(__file__).parent / path).read_text(), line

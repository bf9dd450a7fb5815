"""Each test is in one tier, and a mark cannot name a case that is gone."""

import pytest

from tests import conftest

CASES = """
import pytest

@pytest.mark.{mark}
@pytest.mark.parametrize("name", ["a", "ab", "b-c"])
@pytest.mark.parametrize("size", [1])
def test_it(name, size):
    pass
"""


@pytest.fixture
def selected(pytester):
    class Tiers:
        pytest_pycollect_makeitem = staticmethod(conftest.pytest_pycollect_makeitem)

    def select(mark, *options):
        pytester.makeini("[pytest]\nmarkers =\n slow\n slow_in\n slow_except")
        pytester.makepyfile(CASES.format(mark=mark))
        run = pytester.inline_run("--collect-only", "--disable-plugin-autoload", *options, plugins=[Tiers()])
        failures = [str(report.longrepr) for report in run.getfailedcollections()]
        return failures or [
            item.callspec.params["name"] for item in run.getcall("pytest_collection_finish").session.items
        ]

    return select


@pytest.mark.parametrize("mark", ['slow_in("a", "c")', 'slow_except("ab")'])
def test_the_named_cases_go_to_their_tier(mark, selected):
    assert selected(mark, "-m", "slow") == ["a", "b-c"]
    assert selected(mark, "-m", "not slow") == ["ab"]
    assert selected(mark) == ["a", "ab", "b-c"]


def test_an_unknown_case_is_an_error(selected):
    assert selected('slow_except("a", "d")') == ["slow_except names ['d'], but test_it has no such case."]

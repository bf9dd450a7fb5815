"""The tiers of tests. `make test` leaves out the slow ones; `make test-all` and plain `pytest` run them all.

A test is slow if it:

- compares with a reference posterior, checks calibration, kills a process or runs under a sanitizer;
- starts another Python that imports torch; or
- has a case that takes over a second of processor time, with an empty kernel cache.

But each public function, engine and target keeps a quick test, whatever that takes. So does the planted bug of each
check that quick tests use. `pytest --durations=10 PATH` shows the times.

Mark a whole test with `@pytest.mark.slow`. For some of its cases, use `@pytest.mark.slow_in("a", "b")` or
`@pytest.mark.slow_except("a", "b")`, with the names that pytest shows in brackets: `"a"` names `[a]` and `[cpu-a]`.

The slow tests that exhaustive.txt lists are left out of `make test-slow`, so that CI stays under 35 minutes. Each takes
long, and a shorter test or another of its cases covers the same code.
"""

from pathlib import Path
from types import SimpleNamespace

import pytest

EXHAUSTIVE = tuple(Path(__file__).with_name("exhaustive.txt").read_text().splitlines())


def is_named(case, name):
    return hasattr(case, "callspec") and f"-{name}-" in f"-{case.callspec.id}-"


def mark_slow_cases(cases):
    """Turns `slow_in` and `slow_except` into `slow`, on the cases of one test."""
    for kind, named_are_slow in [("slow_in", True), ("slow_except", False)]:
        for mark in list(cases[0].iter_markers(kind)):
            if unknown := [name for name in mark.args if not any(is_named(case, name) for case in cases)]:
                pytest.fail(f"{kind} names {unknown}, but {cases[0].originalname} has no such case.", pytrace=False)
            for case in cases:
                if any(is_named(case, name) for name in mark.args) == named_are_slow:
                    case.add_marker(pytest.mark.slow)


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    cases = yield
    if cases and isinstance(cases, list):
        mark_slow_cases(cases)
    return cases


def pytest_itemcollected(item):
    if item.nodeid.removeprefix("tests/").startswith(EXHAUSTIVE):
        item.add_marker(pytest.mark.exhaustive)
        item.add_marker(pytest.mark.slow)


def pytest_deselected(items):
    """pytest-xdist does not report what its workers deselect, so each passes it on, for the hook below."""
    if items and hasattr(items[0].config, "workeroutput"):
        items[0].config.workeroutput.setdefault("deselected", []).extend(item.nodeid for item in items)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    """Every worker deselects the same tests. The last line of the report counts them once."""
    if names := getattr(node, "workeroutput", {}).get("deselected"):
        reporter = node.config.pluginmanager.get_plugin("terminalreporter")
        reporter.stats["deselected"] = [SimpleNamespace(nodeid=name) for name in names]

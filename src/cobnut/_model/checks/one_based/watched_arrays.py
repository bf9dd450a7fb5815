"""NumPy arrays that report what is computed from them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cobnut._compiler.ir.graph import map_leaves

Report = Callable[[np.ufunc, np.ndarray, list[Any], Any], Any]
"""Is given a ufunc, the watched array's values, the other operands and the result. Returns the result."""


def watched(array: Any, report: Report) -> Any:
    """A watched view of a plain array. Anything else is returned as it is."""
    if type(array) not in (np.ndarray, _WatchedArray):
        return array
    view = array.view(_WatchedArray)
    view.report = report
    return view


class _WatchedArray(np.ndarray):
    """Its views, copies and selections are watched too. The result of a ufunc, which includes a reduction, is not."""

    report: Report | None

    def __array_finalize__(self, source: Any) -> None:
        self.report = getattr(source, "report", None)

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *inputs: Any, **kwargs: Any) -> Any:
        plain = map_leaves(_WatchedArray, np.asarray, inputs)
        reports = {place: each.report for place, each in enumerate(inputs) if isinstance(each, _WatchedArray)}
        before = [np.copy(each) for each in plain] if "out" in kwargs else plain
        result = getattr(ufunc, method)(*plain, **map_leaves(_WatchedArray, np.asarray, kwargs))
        for place, report in reports.items():
            if report and not (method in ("at", "reduceat") and place == 1):  # There it is an index.
                result = report(ufunc, before[place], [*before[:place], *before[place + 1 :]], result)
        return result

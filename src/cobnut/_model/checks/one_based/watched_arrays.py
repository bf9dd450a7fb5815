"""NumPy arrays that report what is computed from them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cobnut._compiler.ir.graph import map_leaves

Report = Callable[[Any, np.ndarray, list[Any], Any], Any]
"""Is given a NumPy function, the watched array's values, the other operands and the result. Returns the result."""

# The floats that these give are not made of their first argument's values.
_PLACERS = (np.bincount, np.choose, np.empty_like, np.zeros_like, np.ones_like, np.full_like)


def watched(array: Any, report: Report) -> Any:
    """A watched view of a plain array. Anything else is returned as it is."""
    if type(array) not in (np.ndarray, _WatchedArray):
        return array
    view = array.view(_WatchedArray)
    view.report = report
    return view


def _are_floats(result: Any) -> bool:
    return isinstance(result, np.ndarray | np.generic) and result.dtype.kind == "f"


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

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """Most report only floats made of their first operand, since a later one may be an index, as in `take`."""
        result, operands = super().__array_function__(func, types, args, kwargs), [*args, *kwargs.values()]
        if func is np.isin or (func not in _PLACERS and _are_floats(result)):
            for place, each in enumerate(operands[: {np.isin: 2, np.interp: 3}.get(func, 1)]):
                if isinstance(each, _WatchedArray) and each.report:
                    each.report(
                        func, np.asarray(each), [np.asarray(operands[1 - place])] if func is np.isin else [], result
                    )
        return result

    def astype(self, *args: Any, **kwargs: Any) -> Any:
        result = super().astype(*args, **kwargs)
        return (
            self.report(np.ndarray.astype, np.asarray(self), [], result)
            if self.report and _are_floats(result)
            else result
        )

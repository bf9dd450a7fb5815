"""Functions that return a value for each row but read them all, split into a summary and a formula for one row."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cobnut._prediction.freezing.calls import Call

_RETURNS: Any = torch.return_types  # Its stubs lack some.


class RowFormula(NamedTuple):
    summary: Callable[[Call, Any, Collection[int]], list[Tensor] | None]
    """From the call, its result and the row axes of its first operand. None if this use works row by row."""
    rows: Callable[..., Any]
    """From the call on other rows, and the summary."""


def _sums_the_rows(x: Tensor, dim: int, axes: Collection[int]) -> bool:
    """Not so in a matrix of pairs of rows, where each row has a total of its own, which no new row could use."""
    return [axis for axis in axes if x.shape[axis] == x.shape[dim]] == [dim % x.dim()]


def _log_total(call: Call, result: Any, axes: Collection[int]) -> list[Tensor] | None:
    x, dim = call.operands[0], call.argument(1, "dim")
    dim = 0 if dim is None and x.dim() == 1 else dim
    return [x.logsumexp(dim, keepdim=True)] if dim is not None and _sums_the_rows(x, dim, axes) else None


def _norm(call: Call, result: Any, axes: Collection[int]) -> list[Tensor] | None:
    x, dim = call.operands[0], call.argument(2, "dim", 1)
    if not isinstance(dim, int) or not _sums_the_rows(x, dim, axes):
        return None
    return [x.norm(call.argument(1, "p", 2), dim, keepdim=True).clamp(min=call.argument(3, "eps", 1e-12))]


def _factors(call: Call, result: Any, axes: Collection[int]) -> list[Tensor] | None:
    """The factors after the first, in the QR or SVD of a design matrix."""
    x = call.operands[0]
    return list(result[1:]) if x.dim() == 2 and set(axes) == {0} and len(x) >= x.shape[1] else None


def _qr(call: Call, r: Tensor) -> Any:
    q = torch.linalg.solve_triangular(r[: r.shape[1]], call.operands[0], upper=True, left=False)
    return _RETURNS.linalg_qr([q, r])


def _svd(call: Call, values: Tensor, vectors: Tensor) -> Any:
    kind, right = (_RETURNS.svd, vectors) if call.name == "svd" else (_RETURNS.linalg_svd, vectors.T)
    return kind([call.operands[0] @ right / values, values, vectors])


def _spacing(call: Call, result: Any, axes: Collection[int]) -> list[Tensor] | None:
    return [result[0], (result[-1] - result[0]) / (len(result) - 1)] if len(result) > 1 else None


def _distinct(call: Call, result: Any, axes: Collection[int]) -> list[Tensor] | None:
    if call.kwargs.get("dim") is not None:
        return None
    return list(call.operands[0].unique(return_counts=True))


def _runs(call: Call, result: Any, axes: Collection[int]) -> list[Tensor] | None:
    """The runs of a sorted column are its distinct values."""
    x = call.operands[0]
    return _distinct(call, result, axes) if x.dim() == 1 and (x[1:] >= x[:-1]).all() else None


def _coded(call: Call, values: Tensor, counts: Tensor) -> Any:
    wanted = [values]
    if call.kwargs.get("return_inverse"):
        wanted.append(torch.searchsorted(values, call.operands[0].to(values.dtype).contiguous()))
    if call.kwargs.get("return_counts"):
        wanted.append(counts)
    return tuple(wanted) if wanted[1:] else values


def _classes(call: Call, result: Any, axes: Collection[int]) -> list[Tensor] | None:
    return [torch.tensor(result.shape[-1])] if call.argument(1, "num_classes", -1) == -1 else None


_SOFTMAX = RowFormula(_log_total, lambda call, total: (call.operands[0] - total).exp())
_LOG_SOFTMAX = RowFormula(_log_total, lambda call, total: call.operands[0] - total)
ROW_FORMULAS = {
    "softmax": _SOFTMAX,
    "special_softmax": _SOFTMAX,
    "log_softmax": _LOG_SOFTMAX,
    "special_log_softmax": _LOG_SOFTMAX,
    "normalize": RowFormula(_norm, lambda call, norm: call.operands[0] / norm),
    "linalg_qr": RowFormula(_factors, _qr),
    "linalg_svd": RowFormula(_factors, _svd),
    "svd": RowFormula(_factors, _svd),
    "linspace": RowFormula(_spacing, lambda call, start, step: start + step * torch.arange(call.argument(2, "steps"))),
    "one_hot": RowFormula(_classes, lambda call, classes: call.func(call.operands[0], int(classes))),
    "unique": RowFormula(_distinct, _coded),
    "unique_consecutive": RowFormula(_runs, _coded),
}

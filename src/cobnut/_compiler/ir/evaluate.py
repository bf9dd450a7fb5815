"""Computes on the host, once, an expression that does not depend on the inputs."""

from collections import Counter
from collections.abc import Sequence

import torch

from cobnut._compiler.ir.expr import Axis, Expr, Kind, contents, size, walk
from cobnut._compiler.ir.functions import FUNCTIONS

_SMALL = 4096


def is_table(node: Expr) -> bool:
    """Whether the host computes `node`. It declines where that would take far more memory than the data do."""
    if node.varies or not node.data_size or node.kind is Kind.BUFFER:
        return False
    return size(node.axes) <= max(_SMALL, 4 * node.data_size)


def evaluate(root: Expr, axes: Sequence[Axis]) -> torch.Tensor:
    """The value of `root` at every point of `axes`: float64, bool or int64, by its kind."""
    nodes = list(walk([root], lambda node: True))
    uses = Counter(arg for node in nodes for arg in node.args)
    values: dict[Expr, torch.Tensor] = {}
    for node in nodes:
        values[node] = _value(node, [values[arg] for arg in node.args], list(axes))
        for arg in node.args:
            uses[arg] -= 1
            if not uses[arg]:
                del values[arg]
    return values[root].expand([axis.extent for axis in axes])


def _value(node: Expr, args: list[torch.Tensor], axes: list[Axis]) -> torch.Tensor:
    match node.op:
        case "literal":
            return torch.tensor(node.attr, dtype=torch.bool if node.kind is Kind.BOOL else torch.float64)
        case "constant":
            return contents(node)
        case "load":
            return args[0][tuple(args[1:])].to(torch.float64)
        case "axis":
            return torch.arange(node.attr.extent).reshape([-1 if axis == node.attr else 1 for axis in axes])
        case "affine":
            factors, offset = node.attr
            return sum((arg * factor for arg, factor in zip(args, factors, strict=True)), torch.tensor(offset))
        case "quotient":
            return args[0] // node.attr
        case "within":
            return (args[0] >= node.attr[0]) & (args[0] <= node.attr[1])
        case "from_index":
            return args[0].to(torch.float64)
        case "to_index":
            return torch.where(args[0] < 0, args[0] + node.attr, args[0]).long().clamp(0, node.attr - 1)
        case "select":
            return torch.where(args[0], args[1], args[2])
    return FUNCTIONS[node.op].in_torch(*args)

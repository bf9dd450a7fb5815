"""The constants of a program, packed into the three arrays that its kernel takes."""

from collections.abc import Hashable, Sequence

import torch

from cobnut._compiler.ir.evaluate import evaluate
from cobnut._compiler.ir.expr import Axis, Expr, Kind, contents

ALIGNMENT = 16  # Elements: a whole SIMD register or memory sector.
_BITS = 31
_ROWS_AT_ONCE = 8  # A row count is rounded up to this, so that a SIMD loop has no remainder to run one by one.


class Tables:
    def __init__(self, dtype: torch.dtype, wide: torch.dtype = torch.float64) -> None:
        self._dtypes = {"scalars": wide, "reals": dtype, "indices": torch.int32}
        self.itemsize = dtype.itemsize
        self._parts: dict[str, list[torch.Tensor]] = {name: [] for name in self._dtypes}
        self._sizes = dict.fromkeys(self._dtypes, 0)
        self._places: dict[Hashable, tuple[str, int]] = {}
        self._bits: dict[Hashable, tuple[str, int, int]] = {}
        self._words: dict[Hashable, tuple[int, int, int]] = {}  # By axes, the latest: offset, part and bits in use.

    def of_expression(self, node: Expr, axes: Sequence[Axis], block: int = 0) -> tuple[str, int]:
        """The array and offset at which `node` is tabulated, row-major over `axes`, or as `_in_blocks` has it."""
        key = (node, block, *axes)
        if key not in self._places:
            name = "indices" if node.kind is Kind.INDEX else "reals" if axes else "scalars"
            self._places[key] = self._append(name, _in_blocks(evaluate(node, axes), block))
        return self._places[key]

    def of_flag(self, node: Expr, axes: Sequence[Axis], simd: bool, block: int = 0) -> tuple[str, int, int]:
        """The same for a truth, and its bit. Those over the same axes share a word, which one load then serves.

        A SIMD loop is quickest if its numbers have one width, so in float64 its words are the low bits of 2^52.
        """
        name, empty = ("reals", 2**52) if simd and self._dtypes["reals"] == torch.float64 else ("indices", 0)
        key, shape = (node, block, *axes), (block, *axes)
        if key not in self._bits:
            flags = _in_blocks(evaluate(node, axes), block).flatten()
            if shape not in self._words or self._words[shape][2] == _BITS:
                _, offset = self._append(name, torch.full(flags.shape, empty))
                self._words[shape] = offset, len(self._parts[name]) - 1, 0
            offset, part, used = self._words[shape]
            self._parts[name][part] += flags * 2**used
            self._words[shape], self._bits[key] = (offset, part, used + 1), (name, offset, 2**used)
        return self._bits[key]

    def of_buffer(self, node: Expr, name: str) -> tuple[str, int]:
        if (name, node) not in self._places:
            self._places[name, node] = self._append(name, contents(node))
        return self._places[name, node]

    def of_row_count(self, masks: Sequence[Expr], rows: Axis) -> tuple[str, int]:
        """The place of a number of rows beyond which every one of `masks` is false."""
        key = ("row count", *dict.fromkeys(masks))
        if key not in self._places:
            is_used = torch.stack([evaluate(mask, [rows]) for mask in dict.fromkeys(masks)]).any(0)
            count = (is_used * torch.arange(1, rows.extent + 1)).amax()
            self._places[key] = self._append("indices", (count + -count % _ROWS_AT_ONCE).clamp(max=rows.extent))
        return self._places[key]

    def packed(self) -> tuple[torch.Tensor, ...]:
        """Scalars, reals and indices. None is empty, so each has an address."""
        return tuple(
            torch.cat([*self._parts[name], torch.zeros(1, dtype=dtype)]) for name, dtype in self._dtypes.items()
        )

    def _append(self, name: str, tensor: torch.Tensor) -> tuple[str, int]:
        padding = -self._sizes[name] % ALIGNMENT if tensor.numel() >= ALIGNMENT else 0
        offset = self._sizes[name] + padding
        self._parts[name] += [
            torch.zeros(padding, dtype=self._dtypes[name]),
            tensor.to(self._dtypes[name]).flatten(),
        ]
        self._sizes[name] = offset + tensor.numel()
        return name, offset


def _in_blocks(table: torch.Tensor, block: int) -> torch.Tensor:
    """Cuts the last axis into pieces of that length, and puts the number of the piece first."""
    if not block:
        return table
    padded = torch.cat([table, table.new_zeros(*table.shape[:-1], -table.shape[-1] % block)], -1)
    return padded.unflatten(-1, (-1, block)).movedim(-2, 0)

"""The QR factorisation of a few columns of data, separately for each group of rows, on the host.

It is modified Gram-Schmidt, whose R is backward stable even where columns depend on each other or a group has fewer
rows than columns (Björck and Paige, 1992). Sizes depend on shapes alone.
"""

import torch
from torch import Tensor


class GroupedQR:
    """Columns are float64 vectors of the rows. Each result has one number for each group."""

    def __init__(self, group_of_row: Tensor | None, groups: int) -> None:
        self._group_of_row, self._groups = group_of_row, groups
        self._q_columns: list[Tensor] = []

    def totals(self, column: Tensor) -> Tensor:
        if self._group_of_row is None:
            return column.sum(0, keepdim=True)
        return column.new_zeros(self._groups).scatter_add(0, self._group_of_row, column)

    def coordinates(self, column: Tensor) -> list[Tensor]:
        """Qᵀ times the column: one coordinate for each column of Q."""
        return self._project(column)[0]

    def extend(self, column: Tensor) -> list[Tensor]:
        """Adds a column, and returns its column of R, as far as the diagonal."""
        coordinates, rest = self._project(column)
        scale = self.totals(rest.abs())  # The squares themselves might overflow or underflow.
        length = scale * self.totals(self._divided(rest, scale).square()).sqrt()
        self._q_columns.append(self._divided(rest, length))
        return [*coordinates, length]

    def _project(self, column: Tensor) -> tuple[list[Tensor], Tensor]:
        """The coordinates along Q's columns, and the remainder that is orthogonal to them."""
        coordinates = []
        for unit in self._q_columns:
            along = torch.zeros((), dtype=column.dtype)
            # A group's rows are added one by one, which loses digits of a large mean. A second pass recovers them.
            for _ in range(1 if self._group_of_row is None else 2):
                part = self.totals(unit * column)
                along, column = along + part, torch.addcmul(column, unit, self._by_row(part), value=-1)
            coordinates.append(along)
        return coordinates, column

    def _by_row(self, values: Tensor) -> Tensor:
        return values if self._group_of_row is None else values.gather(0, self._group_of_row)

    def _divided(self, column: Tensor, sizes: Tensor) -> Tensor:
        return column / self._by_row(torch.where(sizes == 0, 1, sizes))

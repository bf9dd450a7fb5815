"""The sweep between two kernels of the batched engine, for every matrix of every chain at once. See _sweep.py.

A matrix of one block takes one launch. A larger one is swept a band of rows at a time, by BLAS. Each band comes to hold
its rows of inv(L) on the left and of Lᵀ on the right, and the inverse is the Gram matrix of inv(L).
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from cobnut._runtime import defines, kernel_source, open_target, prelude

BLOCK = 128
"""The most rows that one team keeps in its registers."""
_COPYING_LANES = 256
_MANY_MATRICES = 32  # With fewer, narrow products do not fill the device.


def triangle(n: int, side: int) -> int:
    """How many squares of this side cover the lower triangle."""
    across = -(-n // side)
    return across * (across + 1) // 2


def host_block(n: int, dtype: torch.dtype) -> int:
    """How many pivots make a panel on the host: enough to repay a pass over the matrix, and whole vectors."""
    return max(64 // dtype.itemsize, 8 if n < 64 else 16 if n < 400 else 48)


class Record(NamedTuple):
    """The memory of one matrix: its inverse, in a square of `pitch`; its pivots; its asymmetries; and room to work."""

    n: int
    pitch: int
    asymmetries: int  # One for each piece of the matrix that is checked.
    work: int
    size: int

    @classmethod
    def of(cls, n: int, dtype: torch.dtype, asymmetries: int, room: Callable[[int], int]) -> "Record":
        """`room` gives the numbers to work in, from the pitch. Rows start on lines of a cache: a GPU's, if long."""

        def aligned(count: int) -> int:
            return count + -count % ((64 if n <= BLOCK else 128) // dtype.itemsize)

        pitch = aligned(n) if aligned(n) % 256 else aligned(aligned(n) + 1)  # Or all rows would share a cache's sets.
        work = pitch * pitch + pitch + aligned(asymmetries)
        return cls(n, pitch, asymmetries, work, work + aligned(room(pitch)))

    @classmethod
    def in_blocks(cls, n: int, dtype: torch.dtype) -> "Record":
        if n <= BLOCK:
            return cls.of(n, dtype, triangle(n, 4), lambda _: 0)
        return cls.of(n, dtype, triangle(n, 32), lambda pitch: pitch * pitch + 2 * BLOCK * BLOCK)

    @property
    def pivots_at(self) -> int:
        return self.pitch**2

    @property
    def asymmetries_at(self) -> int:
        return self.pivots_at + self.pitch

    @property
    def factors_at(self) -> int:
        """Where a block's inv(L) and Lᵀ lie, after the bands."""
        return self.work + self.pitch**2


def source(record: Record, dtype: torch.dtype, dialect: tuple[str, ...], lanes: int, name: str) -> str:
    names = ("n", "pitch", "size", "pivots_at", "asymmetries_at", "factors_at")
    sizes = {each.upper(): getattr(record, each) for each in names} | {"BLOCK": min(record.n, BLOCK)}
    start = prelude(dialect, dtype, lanes) + defines(
        {"WORK": "GLOBAL", "PANEL": "SHARED", "SWEEPS_A_BLOCK": int(name == "sweep_block"), **sizes}
    )
    return start + kernel_source("cobnut.linalg", "sweep_tiles.h", "sweep_kernels.h")


def gpu_lanes(record: Record, name: str) -> int:
    rows = min(record.n, BLOCK)
    return sum(count + -count % 32 for count in (rows, triangle(rows, 4))) if name == "sweep_block" else _COPYING_LANES


def bound_sweep(matrices: Tensor, records: Tensor) -> Callable[[], None]:
    """A call that fills `records`, (rows, count, size), from `matrices`, (rows, count, n, n). Rows are contiguous."""
    record, target = Record.in_blocks(matrices.shape[-1], records.dtype), open_target(records.device)
    members = len(records) * records.shape[1]
    arguments = members, records.shape[1], matrices, matrices.stride(0), records, records.stride(0)

    def launch(name: str, tasks: int) -> Callable[..., None]:
        lanes = 1 if target.simd else gpu_lanes(record, name)
        kernel = target.load(source(record, records.dtype, target.dialect, lanes, name), name, lanes)
        return functools.partial(kernel, target.workers(tasks, 1) if target.simd else min(tasks, 2**20), *arguments)

    block = launch("sweep_block", members)
    if record.n <= BLOCK:
        return functools.partial(block, 0)
    # A batch of products has a single stride, so the shorter of the two axes is a loop.
    batches = [_Bands(record, each) for each in records.unbind(int(len(records) >= records.shape[1]))]
    start, mirror = (launch(name, members * record.asymmetries) for name in ("start_blocks", "mirror"))

    def run() -> None:
        start(int(not batches[0].are_many))
        for first in range(0, record.n, BLOCK):
            for each in batches:
                each.update(first)
            block(first)
            for each in batches:
                each.solve(first)
        for each in batches:
            each.gram()
        mirror()

    return run


class _Bands:
    def __init__(self, record: Record, records: Tensor) -> None:
        def square(start: int, pitch: int, n: int) -> Tensor:
            return records[:, start : start + pitch * pitch].unflatten(1, (pitch, pitch))[:, :n, :n]

        self.are_many = len(records) >= _MANY_MATRICES
        self._matrix, self._bands = (square(start, record.pitch, record.n) for start in (0, record.work))
        self._inverse, self._upper = (square(record.factors_at + k * BLOCK**2, BLOCK, BLOCK) for k in (0, 1))

    def update(self, first: int) -> None:
        """Subtracts from a band what the bands above it explain. Their part of Lᵀ over its block is then spent.

        Few matrices take one product, for which zeros must replace what is spent. Many take one for each block of
        inv(L), and so skip those.
        """
        above, band = self._bands[:, :first], self._matrix[:, first : first + BLOCK]
        spent = above[:, :, first : first + BLOCK]
        if first and self.are_many:
            band[:, :, first:].baddbmm_(spent.mT, above[:, :, first:], alpha=-1)
            for left in range(0, first, BLOCK):
                columns = slice(left, left + BLOCK)
                band[:, :, columns].baddbmm_(spent[:, left:].mT, above[:, left:, columns], beta=0, alpha=-1)
        elif first:
            band.baddbmm_(spent.mT, above, alpha=-1)
            spent.zero_()

    def solve(self, first: int) -> None:
        """Solves a band by its block's factor.

        A product with the inverse is not backward stable: alone, it loses two or three digits of a smooth kernel's
        density, and can make a positive definite matrix fail. One step of refinement on Lᵀ restores them.
        """
        given, band = self._matrix[:, first : first + BLOCK], self._bands[:, first : first + BLOCK]
        inverse = self._inverse[:, : band.shape[1], : band.shape[1]]
        band.baddbmm_(inverse, given, beta=0)
        if (right := band[:, :, first + BLOCK :]).numel():
            right.baddbmm_(inverse, given[:, :, first + BLOCK :].baddbmm_(self._upper.mT, right, alpha=-1))

    def gram(self) -> None:
        """The lower triangle of the inverse, in panels that leave out most of the zeros."""
        width = BLOCK if self.are_many else 2 * BLOCK
        for top in range(0, self._bands.shape[1], width):
            reached = self._bands[:, top:, : top + width]
            self._matrix[:, top : top + width, : top + width].baddbmm_(reached[:, :, top:].mT, reached, beta=0)

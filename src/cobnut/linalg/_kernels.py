"""Launches the kernels of the triangular inverse."""

import functools

import torch
from torch import Tensor

from cobnut._runtime import Kernel, Target, defines, flags, kernel_source, open_target, prelude
from cobnut.linalg._blocked_sweep import Record, host_block

BLOCK = 32
"""Rows of the largest diagonal block, and of a tile of a product."""
GPU_LANES = 64
# Rounding errors are multiplied by T = inv(A2) A3. On the factors of smooth kernels, which are the hardest that we
# know, entries up to this size leave the residual below n eps |A| |inv(A)|, as substitution does.
SAFE_GROWTH = 128
HEADERS = {
    "diagonal": ("_runtime/flags.h", "linalg/diagonal_blocks.h"),
    "products": ("linalg/tiles.h", "linalg/block_products.h"),
    "substitution": ("linalg/tiles.h", "linalg/substitution.h"),
}


def source(name: str, block: int, dtype: torch.dtype, dialect: tuple[str, ...], lanes: int) -> str:
    start = prelude(dialect, dtype, lanes) + defines({"BLOCK": block, "SAFE_GROWTH": SAFE_GROWTH})
    return start + kernel_source("cobnut", "linalg/matrices.h", *HEADERS[name])


@functools.cache
def _loaded(name: str, block: int, dtype: torch.dtype, device: torch.device) -> tuple[Target, Kernel]:
    target = open_target(device)
    lanes = 1 if target.simd else GPU_LANES
    return target, target.load(source(name, block, dtype, target.dialect, lanes), "run", lanes)


def _singular(operation: str) -> int:
    message = f"{operation}: a matrix has a zero on its diagonal, so it has no inverse. Give a non-zero diagonal."
    return flags.first_row((message,))


@functools.cache
def _host_kernel(dtype: torch.dtype) -> tuple[Target, Kernel]:
    target, names = open_target(torch.device("cpu")), ("linalg/sweep_vectors.h", "linalg/factor_inverse.h")
    text = prelude(target.dialect, dtype, 1) + kernel_source("cobnut", "_runtime/flags.h", *names)
    return target, target.load(text, "run", 1)


def inverse_by_sweep(lower: Tensor, operation: str) -> Tensor:
    """inv(L Lᵀ) on the host, a matrix to a thread."""
    size, (target, kernel) = lower.shape[-1], _host_kernel(lower.dtype)
    factors, result = lower.resolve_neg().reshape(-1, size, size), lower.new_empty(lower.shape)
    pitch, block = Record.of(size, lower.dtype, 0, lambda _: 0).pitch, host_block(size, lower.dtype)
    workers = min(len(factors), target.streaming_workers(len(factors) * pitch**3 // BLOCK**3))
    room, flag_table = lower.new_empty(workers, pitch * pitch + block * (pitch + block)), flags.table_for(lower.device)
    arguments = len(factors), size, factors, *factors.stride(), result, room, pitch, block
    kernel(workers, *arguments, flag_table.address, _singular(operation))
    flag_table.poll()
    return result


class Job:
    """The work of inverting lower triangular `matrices`, of shape (count, size, size), into contiguous `inverses`."""

    def __init__(self, matrices: Tensor, inverses: Tensor, unit_diagonal: bool) -> None:
        self.matrices, self.inverses, self._unit_diagonal = matrices, inverses, unit_diagonal
        self.count, self.size, _ = matrices.shape
        self._kind, growth = (matrices.dtype, matrices.device), 0
        if self.size > BLOCK:
            self.products = inverses.new_empty(inverses.numel() // 4)
            # For each matrix, this exceeds SAFE_GROWTH if any entry of any of its products T does.
            self.growth = inverses.new_empty(self.count)
            growth = self.growth.data_ptr()
        self._arguments = self.count, self.size, matrices.data_ptr(), *matrices.stride(), inverses.data_ptr(), growth

    def _launch(self, name: str, block: int, tiles: int, *own: int) -> None:
        target, kernel = _loaded(name, block, *self._kind)
        kernel(target.streaming_workers(tiles), *self._arguments, *own)

    def invert_diagonal_blocks(self, operation: str) -> None:
        flag_table, on_host = flags.table_for(self.matrices.device), self.matrices.is_cpu
        if not on_host:
            flag_table.poll()
        block = min(BLOCK, 1 << (self.size - 1).bit_length())
        tiles = -(-self.count * -(-self.size // block) * block // GPU_LANES)
        self._launch("diagonal", block, tiles, self._unit_diagonal, flag_table.address, _singular(operation))
        if on_host:
            flag_table.poll()

    def join(self, width: int) -> None:
        """Turns inverted blocks of `width` rows into ones of twice that."""
        pairs, rest = divmod(self.size, 2 * width)
        height = pairs * width + max(0, rest - width)
        tiles = self.count * -(-height // BLOCK) * (width // BLOCK)
        for finishing in (0, 1):
            self._launch("products", BLOCK, tiles, self.products.data_ptr(), height, width, finishing)

    def redo_inaccurate_inverses(self) -> None:
        """Inverts again, by substitution, each matrix whose `growth` is too large.

        On a GPU the kernel is always launched and checks `growth` itself, so that the host need not wait.
        """
        strips = (self.size - 1) // BLOCK
        if not self.matrices.is_cpu:
            self._launch("substitution", BLOCK, self.count * strips, self._unit_diagonal)
        elif (self.growth.numpy() > SAFE_GROWTH).any():
            self._launch("substitution", BLOCK, self.count * strips**2, self._unit_diagonal)

"""The usual statistics of a chunk on the CPU, by the kernel of columns.h and NumPy's sort."""

import functools
import math
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from cobnut._results.diagnostics import ranks
from cobnut._runtime import Kernel, defines, kernel_source, prelude
from cobnut._runtime.host import Host

KERNEL_COLUMNS = (
    "lowest", "highest", "mean", "sd", "q5", "q50", "q95", "mcse_mean", "mcse_sd", "ess_bulk", "ess_tail", "r_hat",
)  # fmt: skip
_PADDING = 16  # Zeros after each half of a chain.
_VALUES_PER_THREAD = 2**16


class Measured(NamedTuple):
    """Each has a row for each element. One whose `ess_bulk` is NaN is unfinished, and needs the slow way."""

    columns: Tensor
    bulk: Tensor  # The normal scores, (element, half of a chain, draw), if they are kept.
    folded: Tensor


class CompiledMeasures:
    """For chunks of so many chains and draws. Making one raises RuntimeError if there is no C compiler."""

    def __init__(self, chains: int, draws: int, keeps_scores: bool) -> None:
        self._chains, self._draws, self.keeps_scores, half = chains, draws, keeps_scores, draws // 2
        self._make_keys, self._measure_rows = _kernels()
        self._scores = ranks.score_table(2 * chains * half, Host.device)
        self._places = torch.full((chains, draws), -1, dtype=torch.int32, device="cpu")
        halves = torch.arange(2 * chains * half, device="cpu").view(chains, 2, half)
        self._places[:, :half], self._places[:, -half:] = halves.unbind(1)

    def __call__(self, draws: Tensor) -> Measured:
        """`draws` are contiguous float64, (element, chain, draw)."""
        halves = (len(draws), 2 * self._chains, self._draws // 2)
        columns = draws.new_full((len(draws), len(KERNEL_COLUMNS)), math.nan)
        measured = Measured(columns, *draws.new_empty(2, *halves if self.keeps_scores else (len(draws), 0)))
        threads = max(1, min(torch.get_num_threads(), len(draws), draws.numel() // _VALUES_PER_THREAD))
        if threads == 1:
            self._fill(draws, *measured)
        else:
            with ThreadPoolExecutor(threads) as pool:  # The kernels and the sort release the GIL.
                list(pool.map(self._fill, *(each.tensor_split(threads) for each in (draws, *measured))))
        return measured

    def _fill(self, draws: Tensor, columns: Tensor, bulk: Tensor, folded: Tensor) -> None:
        chains, size = self._chains, self._chains * self._draws
        keys, mask = draws.new_empty(len(draws), size, dtype=torch.int64), 2 ** size.bit_length() - 1
        self._make_keys(1, len(draws), size, mask, draws, keys)
        keys.numpy().sort()  # It uses SIMD, and is several times as quick as any sort that also returns the order.
        ranked, series = draws.new_empty(2 * size, 2), draws.new_empty(size + 2 * chains)
        centred = draws.new_zeros(2 * chains, self._draws // 2 + _PADDING)
        if not self.keeps_scores:  # Every element then uses the same row, which stays in the cache.
            bulk, folded = draws.new_empty(2, 1, size).expand(-1, 2, -1)
        inputs = bulk.stride(0), draws, keys, self._places, self._scores
        outputs = columns, bulk, folded, ranked, series, centred
        self._measure_rows(1, len(draws), chains, self._draws, mask, *inputs, *outputs)


@functools.cache
def _kernels() -> tuple[Kernel, Kernel]:
    host = Host()
    source = prelude(host.dialect, torch.float64, 1) + defines({"PADDING": _PADDING})
    source += f"enum {{ {', '.join(KERNEL_COLUMNS).upper()}, COLUMNS }};\n"
    source += kernel_source("cobnut._results.diagnostics", "columns.h")
    return host.load(source, "make_keys", 1), host.load(source, "measure_rows", 1)

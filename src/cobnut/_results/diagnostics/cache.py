"""Statistics that a fit computes once, and computes again only for a variable whose draws have changed."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cobnut._results.diagnostics.chunks import CPU_VALUES, GPU_VALUES
from cobnut._results.diagnostics.measures import SUMMARY, measure

Columns = Mapping[str, np.ndarray]
"""Statistics by name, each with a value for every element."""

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MULTIPLIER = 0x2545F4914F6CDD1D


class _Entry(NamedTuple):
    fingerprint: tuple[object, ...]
    table: np.ndarray  # (column, element)


class SummaryCache:
    """Any draws may be given to it, since it knows those that it has seen by their bits."""

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}

    def note(self, draws: Mapping[str, Tensor], columns: Columns) -> None:
        """`columns` include the summary's, for these draws as they are now."""
        self._note(draws, _fingerprints(draws), columns)

    def columns(self, draws: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
        """The summary's, in arrays that the caller may change."""
        prints, entries = _fingerprints(draws), self._entries
        stale = {name: each for name, each in draws.items() if entries.get(name, (None,))[0] != prints[name]}
        if stale:
            measured = measure(list(stale.values()), SUMMARY)
            self._note(stale, prints, {name: values.cpu().numpy() for name, values in measured.items()})
        table = np.concatenate([np.empty((len(SUMMARY), 0)), *(entries[name].table for name in draws)], 1)
        return dict(zip(SUMMARY, table, strict=True))

    def _note(self, draws: Mapping[str, Tensor], prints: Mapping[str, tuple[object, ...]], columns: Columns) -> None:
        table, end = np.stack([columns[name] for name in SUMMARY]), 0
        for name, values in draws.items():
            start, end = end, end + math.prod(values.shape[2:])
            self._entries[name] = _Entry(prints[name], table[:, start:end])


def _fingerprints(draws: Mapping[str, Tensor]) -> dict[str, tuple[object, ...]]:
    """A tensor's version would not do, since it misses what is written through NumPy or xarray."""
    sums = [_hash(values.detach()) for values in draws.values()]
    on_host = torch.stack([each.to(sums[0].device) for each in sums]).tolist() if sums else []
    return {name: (each.shape, each.dtype, own) for (name, each), own in zip(draws.items(), on_host, strict=True)}


def _hash(values: Tensor) -> Tensor:
    """A weighted sum of the bits, modulo 2^64. Each place has its own weight, so that a change of order shows."""
    values = torch.view_as_real(values) if values.is_complex() else values
    most = CPU_VALUES if values.device.type == "cpu" else GPU_VALUES
    axis = 0 if math.prod(values.shape[1:]) <= most else 1
    step = max(1, most * values.shape[axis] // max(1, values.numel()))
    blocks, total = values.split(step, axis), values.new_zeros((), dtype=torch.int64)
    weights = torch.arange(1, blocks[0].numel() + 1, device=values.device).mul_(_MULTIPLIER)
    weights = (weights ^ (weights >> 29)).bitwise_or_(1)
    for block in blocks:
        bits = block.view(_BITS[block.itemsize]).long()
        # Without the shift, two changes of sign would cancel.
        mixed = (bits >> 32).bitwise_xor_(bits).mul_(weights[: bits.numel()].view(bits.shape))
        total = total * _MULTIPLIER + mixed.sum()
    return total

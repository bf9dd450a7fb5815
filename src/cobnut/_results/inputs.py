"""How a fit's model read its data, so that new rows can be read alike, and the checksums that identify the model."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cobnut._density.old_keys import migrate_fit_sums
from cobnut._results import labels

# A model is compared with a fit at up to this many draws, since one at the edge of its support cannot be unconstrained.
FIRST_DRAWS = 3


@dataclass(frozen=True)
class Inputs:
    """The arrays themselves are the fit's group `constant_data`."""

    entries: list[str]  # The names of those that the model took. One that was None has no array.
    levels: dict[str, list[Any]]  # The labels of each entry that holds codes.
    one_based: list[str]  # The indices that count from 1.
    outcomes: list[str]  # The entries from which the observed values come.
    spelling: dict[str, Any]  # Options for a CSV file.
    parameters: list[str]
    parameter_dims: list[str]
    sums: dict[str, float]  # Of the density's terms at a fixed point, if known.
    constants: dict[str, str]  # For each `m.constant`, the name of its array.
    numbers: dict[str, Any]  # The value of each `m.constant` that was a Python number.
    columns: dict[str, list[str]] | None = None  # The column names of each data frame. None before version 4.
    first_draws: float | None = None  # From `sum_of_first_draws`.

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle has no format version, and one from an earlier release names its terms in words.
        vars(self).update(state, sums=migrate_fit_sums(state["sums"]))

    def as_json(self) -> dict[str, Any]:
        numbers = {name: labels.encode(number) for name, number in self.numbers.items()}
        return asdict(self) | {"levels": labels.encode_all(self.levels), "numbers": numbers}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Inputs":
        numbers = {name: labels.decode(number) for name, number in saved["numbers"].items()}
        return replace(cls(**saved), levels=labels.decode_all(saved["levels"]), numbers=numbers)


def sum_of_first_draws(draws: Mapping[str, Tensor]) -> float:
    """A checksum of the first chain's first draws, which tells later whether the user has edited them.

    Each element has a weight of its own, so that order counts. Saved fits hold the sum, so the weights cannot change.
    """
    total = 0.0
    with np.errstate(over="ignore", invalid="ignore"):
        for values in draws.values():
            first = values[:1, :FIRST_DRAWS]
            real = torch.view_as_real(first) if first.is_complex() else first
            flat = real.to("cpu", torch.float64).numpy(force=True).ravel()
            weights = 1 + np.arange(len(flat)) * 0.618034 % 1
            total += float(np.where(np.isfinite(flat), flat, 0) @ weights)
    return total

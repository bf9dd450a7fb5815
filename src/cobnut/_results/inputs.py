"""What a fit remembers of its data, so that new rows can be read as the old ones were."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from torch import Tensor

from cobnut._density.identity import rough_sums
from cobnut._density.old_keys import migrate_fit_sums
from cobnut._results import labels

# A model is compared with a fit at up to this many draws, since one at the edge of its support cannot be unconstrained.
FIRST_DRAWS = 3


@dataclass(frozen=True)
class Inputs:
    """The arrays themselves are the fit's group `constant_data`."""

    entries: list[str]  # That the model took. One that was None has no array.
    levels: dict[str, list[Any]]  # Of the entries that hold codes.
    one_based: list[str]
    outcomes: list[str]  # The entries behind the observed values.
    spelling: dict[str, Any]  # Options for a CSV file.
    parameters: list[str]
    parameter_dims: list[str]
    sums: dict[str, float]  # Of the density's terms at a fixed point, if known.
    constants: dict[str, str]  # For each `m.constant`, the name of its array.
    numbers: dict[str, Any]  # Those that were Python numbers.
    columns: dict[str, list[str]] | None = None  # Of the matrices that came as frames. None before version 4.
    first_draws: float | None = None  # Their sum, which tells whether they still go with their `lp`.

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
    """A checksum of the first chain's first draws, which tells later whether the user has edited them."""
    return sum(rough_sums(values[:1, :FIRST_DRAWS].cpu())[0] for values in draws.values())

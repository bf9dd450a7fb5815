"""The options that are NUTS's own."""

import numbers
from dataclasses import dataclass

from cobnut._inference.engines.settings import checked_count


@dataclass(frozen=True)
class NutsSettings:
    max_depth: int = 10
    target_accept: float = 0.8
    fixed_step: float = 0.0  # If not zero: this step size and a unit metric, with no search.

    def __post_init__(self) -> None:
        object.__setattr__(self, "max_depth", checked_count("max_depth", self.max_depth, 1, 30))
        if not (isinstance(self.target_accept, numbers.Real) and 0 < float(self.target_accept) < 1):
            raise ValueError(
                f"target_accept={self.target_accept!r} is not possible. Give a number between 0 and 1, such as 0.9."
            )

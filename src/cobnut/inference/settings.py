"""What a run of NUTS is asked to do."""

import numbers
from dataclasses import dataclass

_MAX_COUNT = 2**30


@dataclass(frozen=True)
class Settings:
    chains: int
    warmup: int
    draws: int
    seed: int
    thin: int = 1
    max_depth: int = 10
    target_accept: float = 0.8
    fixed_step: float = 0.0  # If not zero: this step size and a unit metric, with no search.

    def __post_init__(self) -> None:
        self._whole("chains", 1, _MAX_COUNT)
        self._whole("warmup", 0, _MAX_COUNT - 1)
        self._whole("draws", 1, _MAX_COUNT)
        self._whole("seed", 0, 2**64 - 1)
        self._whole("thin", 1, self.draws)
        self._whole("max_depth", 1, 30)
        if not (isinstance(self.target_accept, numbers.Real) and 0 < float(self.target_accept) < 1):
            raise ValueError(
                f"target_accept={self.target_accept!r} is not possible. Give a number between 0 and 1, such as 0.9."
            )

    @property
    def kept(self) -> int:
        return self.draws // self.thin

    def _whole(self, name: str, low: int, high: int) -> None:
        value = getattr(self, name)
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
            raise ValueError(f"{name}={value!r} is not possible. Give a whole number from {low} to {high:,}.")
        object.__setattr__(self, name, int(value))  # NumPy's integers overflow.

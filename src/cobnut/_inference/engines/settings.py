"""What a run of NUTS is asked to do."""

import hashlib
import numbers
import secrets
from dataclasses import dataclass
from typing import Any

_MAX_COUNT, _MAX_SEED = 2**30, 2**64 - 1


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
    streams: bool = False  # Whether draws leave for a store as they come.
    pools: bool = True  # Whether the chains have one posterior, and so may adapt together.

    def __post_init__(self) -> None:
        self._whole("chains", 1)
        self._whole("warmup", 0, _MAX_COUNT - 1)
        self._whole("draws", 1)
        self._whole("seed", 0, _MAX_SEED)
        self._whole("thin", 1, self.draws)
        self._whole("max_depth", 1, 30)
        if not (isinstance(self.target_accept, numbers.Real) and 0 < float(self.target_accept) < 1):
            raise ValueError(
                f"target_accept={self.target_accept!r} is not possible. Give a number between 0 and 1, such as 0.9."
            )

    @property
    def kept(self) -> int:
        return self.draws // self.thin

    def _whole(self, name: str, low: int, high: int = _MAX_COUNT) -> None:
        object.__setattr__(self, name, checked_count(name, getattr(self, name), low, high))


def checked_count(name: str, value: Any, low: int, high: int = _MAX_COUNT) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise ValueError(f"{name}={value!r} is not possible. Give a whole number from {low} to {high:,}.")
    return int(value)  # NumPy's integers overflow.


def checked_seed(seed: int | None) -> int:
    return secrets.randbits(32) if seed is None else checked_count("seed", seed, 0, _MAX_SEED)


def derived_seed(seed: int, *purpose: Any) -> int:
    """The seed of an unrelated stream."""
    return int.from_bytes(hashlib.sha256(repr((seed, *purpose)).encode(errors="backslashreplace")).digest()[:8])

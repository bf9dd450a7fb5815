"""What a run of any sampler is asked to do."""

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
    streams: bool = False  # Whether draws leave for a store as they come.
    is_one_fit: bool = True  # Whether all chains have the same posterior, and so may adapt together.
    may_extend: bool = False  # Whether the run may be given more draws once it has these.
    batches: int = 32  # An even number, for each chain: those in which dropped parameters are summarised.

    def __post_init__(self) -> None:
        self._whole("chains", 1)
        self._whole("warmup", 0, _MAX_COUNT - 1)
        self._whole("draws", 1)
        self._whole("seed", 0, _MAX_SEED)
        self._whole("thin", 1, self.draws)

    @property
    def iterations(self) -> int:
        return self.warmup + self.draws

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

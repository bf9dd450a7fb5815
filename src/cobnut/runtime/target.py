"""What every target offers.

A kernel is run by *workers*. A worker is a team of lanes that share barriers and sums: a thread block on
CUDA, and one thread (a single lane, with SIMD loops) on the host. Each target's header spells the same macros.
"""

from collections.abc import Callable, Mapping, Sequence
from importlib.resources import files
from typing import Protocol

import torch

Argument = torch.Tensor | int
Kernel = Callable[..., None]
"""`kernel(workers, *arguments)`. Tensors arrive as pointers and integers as `i64`."""


class Target(Protocol):
    device: torch.device
    dialect: tuple[str, ...]
    """The headers that begin every kernel."""
    simd: bool
    """Whether a loop over lanes is a SIMD loop, and so can hold only short loops."""
    alignment: int
    """Bytes between the boundaries on which a block of a buffer starts."""
    shared_bytes: int
    """The most that one worker should keep in `SHARED` arrays."""

    def load(self, source: str, name: str, lanes: int) -> Kernel:
        """Compile `source`, or find it in the cache, and return its kernel `name`."""

    def lanes(self, tasks: int, width: int, work: int) -> int:
        """The team size for `tasks` tasks of about `work` operations, in loops at most `width` long."""

    def workers(self, tasks: int, lanes: int) -> int:
        """How many workers to start for `tasks` tasks."""

    def streaming_workers(self, tiles: int) -> int:
        """How many workers to start for one pass over `tiles` pieces of a few microseconds each."""

    def free_bytes(self) -> int:
        """Memory that can still be allocated."""


def as_integers(arguments: Sequence[Argument]) -> list[int]:
    """Each tensor's address, and each number. Most are plain integers, which are the quickest to recognise."""
    return [
        each if type(each) is int else each.data_ptr() if isinstance(each, torch.Tensor) else int(each)
        for each in arguments
    ]


def kernel_source(package: str, *names: str) -> str:
    """The text of kernel files that lie in `package`."""
    return "\n".join(files(package).joinpath(name).read_text(encoding="utf-8") for name in names)


def defines(values: Mapping[str, int | str]) -> str:
    return "".join(f"#define {name} {value}\n" for name, value in values.items())


def prelude(dialect: tuple[str, ...], dtype: torch.dtype, lanes: int) -> str:
    """The start of every kernel: the target's dialect, for one precision and team size."""
    real = {torch.float64: "double", torch.float32: "float"}[dtype]
    return defines({"REAL": real, "LANES": lanes}) + kernel_source("cobnut.runtime", *dialect)

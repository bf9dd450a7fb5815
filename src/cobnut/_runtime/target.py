"""What every target offers.

A kernel is run by *workers*. A worker is a team of lanes that share barriers and sums: a thread block on
CUDA, a work-group on OpenCL, and one thread (a single lane, with SIMD loops) on the host.
Each target's header spells the same macros.
"""

from collections.abc import Callable, Mapping, Sequence
from importlib.resources import files
from typing import Any, Protocol

import torch

Memory = Any
"""An array on a target's device: a tensor or, on OpenCL, a pyopencl array."""
Argument = Memory | int
Kernel = Callable[..., None]
"""`kernel(workers, *arguments)`. Arrays arrive as pointers and integers as `i64`."""


class Target(Protocol):
    device: torch.device
    """Where tensors go in and come out."""
    wide: torch.dtype
    """The type of scalars and sums: float64, unless the device has none."""
    dialect: tuple[str, ...]
    """The headers that begin every kernel."""
    simd: bool
    """Whether a loop over lanes is a SIMD loop, and so can hold only short loops."""
    alignment: int
    """Bytes between the boundaries on which a block of a buffer starts."""
    shared_bytes: int
    """The most that one worker should keep in `SHARED` arrays."""

    @property
    def name(self) -> str:
        """As `device=` spells it."""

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

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype, zeroed: bool = False) -> Memory: ...

    def upload(self, tensor: torch.Tensor) -> Memory: ...

    def overwrite(self, array: Memory, tensor: torch.Tensor) -> None:
        """`tensor` broadcasts to the array's shape. Here and in `download`, the array may be sliced on two axes."""

    def download(self, array: Memory) -> torch.Tensor:
        """A tensor on `device`. It may share the array's memory."""


class TorchMemory:
    """The memory of a device that torch knows."""

    device: torch.device
    wide = torch.float64

    @property
    def name(self) -> str:
        return str(self.device)

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype, zeroed: bool = False) -> torch.Tensor:
        return (torch.zeros if zeroed else torch.empty)(shape, dtype=dtype, device=self.device)

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device)

    def overwrite(self, array: torch.Tensor, tensor: torch.Tensor) -> None:
        array.copy_(tensor)

    def download(self, array: torch.Tensor) -> torch.Tensor:
        return array


class TeamTooLarge(Exception):
    """A compiled kernel needs so many registers that a team can have at most `args[0]` lanes."""


def load_fitting(target: Target, source: Callable[[int], str], name: str, lanes: int) -> tuple[Kernel, int]:
    """The kernel for `lanes`, or for the largest team that the device can give it, and that size."""
    try:
        return target.load(source(lanes), name, lanes), lanes
    except TeamTooLarge as error:
        return load_fitting(target, source, name, 2 ** (error.args[0].bit_length() - 1))


def team_size(most: int, width: int, work: int) -> int:
    """A GPU's team: a power of two from a warp up, as long as each lane has enough to do between barriers."""
    lanes = 32
    while 2 * lanes <= min(most, width, work // 400):
        lanes *= 2
    return lanes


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
    return defines({"REAL": real, "LANES": lanes}) + kernel_source("cobnut._runtime", *dialect)

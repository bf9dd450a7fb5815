"""The CUDA target: NVRTC through cuda.core, launched on torch's current stream."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from cobnut._runtime import cache
from cobnut._runtime.target import Argument, Kernel, TorchMemory, as_integers, team_size

_MAX_LANES = 512  # Leaves 128 registers a lane.
_LANES_PER_MULTIPROCESSOR = 512  # Enough to hide the latency of float64 arithmetic.
_thread = threading.local()


class Cuda(TorchMemory):
    dialect: tuple[str, ...] = ("cuda.h", "elementary.h")
    simd = False
    alignment = 256
    shared_bytes = 24 * 2**10  # Eight workers then fit on a multiprocessor of a data-centre card.

    def __init__(self, device: torch.device) -> None:
        self.device = device
        properties = torch.cuda.get_device_properties(device)
        self._architecture = f"sm_{properties.major}{properties.minor}"
        self.multiprocessors = properties.multi_processor_count
        self._full = self.multiprocessors * _LANES_PER_MULTIPROCESSOR

    def load(self, source: str, name: str, lanes: int, cooperative: bool = False) -> Kernel:
        """The blocks of a `cooperative` kernel all run at once, so they may wait for each other."""
        kernel = _kernel(source, name, self._architecture)
        return functools.partial(_launch, self.device.index, kernel, lanes, cooperative)

    def lanes(self, tasks: int, width: int, work: int) -> int:
        return team_size(min(_MAX_LANES, self._full // tasks), width, work)

    def workers(self, tasks: int, lanes: int) -> int:
        return min(tasks, 2 * self._full // lanes)

    def streaming_workers(self, tiles: int) -> int:
        return min(tiles, 2**20)  # Many more than fit at once, so that the hardware balances the load.

    def free_bytes(self) -> int:
        unused = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + unused


def _launch(index: int, kernel: Any, lanes: int, cooperative: bool, workers: int, *arguments: Argument) -> None:
    if torch.cuda.current_device() != index:
        with torch.cuda.device(index):
            return _launch(index, kernel, lanes, cooperative, workers, *arguments)
    if getattr(_thread, "index", None) != index:  # A thread that has only allocated has no context yet.
        from cuda.core import Device

        Device(index).set_current()
        _thread.index = index
    # cuda.core passes a Python integer in the width of a pointer.
    stream = torch.cuda.current_stream(index).cuda_stream
    _launcher(index, stream, workers, lanes, cooperative)(kernel, *as_integers(arguments))


@functools.lru_cache(maxsize=1024)
def _launcher(index: int, stream: int, workers: int, lanes: int, cooperative: bool) -> Callable[..., None]:
    """Kept, since making these objects takes longer than a launch. Stream 0 is another one on each device."""
    from cuda.core import LaunchConfig, Stream, launch

    config = LaunchConfig(grid=workers, block=lanes, is_cooperative=cooperative)
    return functools.partial(launch, Stream.from_handle(stream), config)


def compile_cubin(source: str, architecture: str) -> bytes:
    """Machine code for `architecture`, such as "sm_90". Needs NVRTC, but no device."""
    from cuda.bindings import nvrtc
    from cuda.core import Program, ProgramOptions

    def build() -> bytes:
        options = ProgramOptions(arch=architecture, std="c++17")
        return bytes(Program(source, code_type="c++", options=options).compile("cubin").code)

    return cache.cached((source, architecture, "c++17", str(nvrtc.nvrtcVersion()[1:])), build)


@functools.lru_cache(maxsize=256)
def _kernel(source: str, name: str, architecture: str) -> Any:
    return _module(source, architecture).get_kernel(name)


@functools.lru_cache(maxsize=256)
def _module(source: str, architecture: str) -> Any:
    from cuda.core import ObjectCode

    return ObjectCode.from_cubin(compile_cubin(source, architecture))

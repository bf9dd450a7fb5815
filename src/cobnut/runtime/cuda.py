"""The CUDA target: NVRTC through cuda.core, launched on torch's current stream."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from cobnut.runtime import cache
from cobnut.runtime.target import Argument, Kernel, as_integers

_WARP = 32
_MAX_LANES = 512  # Leaves 128 registers a lane.
_LANES_PER_MULTIPROCESSOR = 512  # Enough to hide the latency of float64 arithmetic.
_WORK_PER_LANE = 400  # Below this many operations, a wider team spends more on barriers than it saves.
_thread = threading.local()


class Cuda:
    dialect: tuple[str, ...] = ("cuda.h",)
    simd = False
    alignment = 256
    shared_bytes = 24 * 2**10  # Eight workers then fit on a multiprocessor of a data-centre card.

    def __init__(self, device: torch.device) -> None:
        self.device = device
        properties = torch.cuda.get_device_properties(device)
        self._architecture = f"sm_{properties.major}{properties.minor}"
        self._full = properties.multi_processor_count * _LANES_PER_MULTIPROCESSOR

    def load(self, source: str, name: str, lanes: int) -> Kernel:
        return functools.partial(_launch, self.device.index, _kernel(source, name, self._architecture), lanes)

    def lanes(self, tasks: int, width: int, work: int) -> int:
        lanes = _WARP
        while 2 * lanes <= min(_MAX_LANES, self._full // tasks, width, work // _WORK_PER_LANE):
            lanes *= 2
        return lanes

    def workers(self, tasks: int, lanes: int) -> int:
        return min(tasks, 2 * self._full // lanes)

    def streaming_workers(self, tiles: int) -> int:
        return min(tiles, 2**20)  # Many more than fit at once, so that the hardware balances the load.

    def free_bytes(self) -> int:
        unused = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + unused


def _launch(index: int, kernel: Any, lanes: int, workers: int, *arguments: Argument) -> None:
    if torch.cuda.current_device() != index:
        with torch.cuda.device(index):
            return _launch(index, kernel, lanes, workers, *arguments)
    if getattr(_thread, "index", None) != index:  # A thread that has only allocated has no context yet.
        from cuda.core import Device

        Device(index).set_current()
        _thread.index = index
    # cuda.core passes a Python integer in the width of a pointer.
    _launcher(index, torch.cuda.current_stream(index).cuda_stream, workers, lanes)(kernel, *as_integers(arguments))


@functools.lru_cache(maxsize=1024)
def _launcher(index: int, stream: int, workers: int, lanes: int) -> Callable[..., None]:
    """Kept, since making these objects takes longer than a launch. Stream 0 is another one on each device."""
    from cuda.core import LaunchConfig, Stream, launch

    return functools.partial(launch, Stream.from_handle(stream), LaunchConfig(grid=workers, block=lanes))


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
    from cuda.core import ObjectCode

    return ObjectCode.from_cubin(compile_cubin(source, architecture)).get_kernel(name)

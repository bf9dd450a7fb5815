"""The CUDA target: compiled by NVRTC, and launched through cuda.core on torch's current stream."""

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from cobnut._runtime import cache
from cobnut._runtime.target import Argument, Kernel, TorchMemory, as_integers, team_size
from cobnut._support.torch_internals import current_cuda_device, current_cuda_stream

_MAX_LANES = 512  # Leaves 128 registers a lane.
_LANES_PER_MULTIPROCESSOR = 512  # Enough to hide the latency of float64 arithmetic.
# These options switch off a pass that, in NVRTC 12.6 to 13.1, can give the last store of an unrolled loop another
# array's offset.
_AVOID_WRONG_ADDRESSES = ("-Xnvvm=-Xllc", "-Xnvvm=-do-base-address-strength-reduce=0")
_PORTABLE_CLUSTER = 8  # Blocks.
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
        self.largest_cluster = _PORTABLE_CLUSTER if properties.major >= 9 else 1
        self.block_shared_bytes: int = properties.shared_memory_per_block_optin  # type: ignore[attr-defined]
        self._full = self.multiprocessors * _LANES_PER_MULTIPROCESSOR

    def load(self, source: str, name: str, lanes: int, cooperative: bool = False, shared_bytes: int = 0) -> Kernel:
        """The blocks of a `cooperative` kernel all run at once, so they may wait for each other.

        `shared_bytes` is the size of its LAUNCH_SHARED_ARRAY. With its others, that is at most `block_shared_bytes`.
        """
        kernel = _kernel(source, name, self._architecture)
        if shared_bytes:
            _allow_shared(kernel, self.device.index, shared_bytes)
        return functools.partial(_launch, self.device.index, kernel, _Block(lanes, cooperative, shared_bytes))

    def lanes(self, tasks: int, width: int, work: int) -> int:
        return team_size(min(_MAX_LANES, self._full // tasks), width, work)

    def workers(self, tasks: int, lanes: int) -> int:
        return min(tasks, 2 * self._full // lanes)

    def streaming_workers(self, tiles: int) -> int:
        return min(tiles, 2**20)  # Many more than fit at once, so that the hardware balances the load.

    def free_bytes(self) -> int:
        unused = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + unused


class _Block(NamedTuple):
    lanes: int
    cooperative: bool
    shared_bytes: int


def _allow_shared(kernel: Any, index: int, size: int) -> None:
    from cuda.bindings import driver

    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    (status,) = driver.cuKernelSetAttribute(limit, size, driver.CUkernel(int(kernel.handle)), driver.CUdevice(index))
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"CUDA refused a kernel {size:,} bytes of shared memory ({status.name}).")


def _launch(index: int, kernel: Any, block: _Block, workers: int, *arguments: Argument) -> None:
    if current_cuda_device() != index:
        with torch.cuda.device(index):
            return _launch(index, kernel, block, workers, *arguments)
    if getattr(_thread, "index", None) != index:  # A thread that has only allocated has no context yet.
        from cuda.core import Device

        Device(index).set_current()
        _thread.index = index
    # cuda.core passes a Python integer in the width of a pointer.
    _launcher(index, current_cuda_stream(index), workers, block)(kernel, *as_integers(arguments))


@functools.lru_cache(maxsize=1024)
def _launcher(index: int, stream: int, workers: int, block: _Block) -> Callable[..., None]:
    """Cached, since making these objects takes longer than a launch.

    The device's `index` is part of the cache's key, because stream 0 is a different stream on each device.
    """
    from cuda.core import LaunchConfig, Stream, launch

    config = LaunchConfig(
        grid=workers, block=block.lanes, shmem_size=block.shared_bytes, is_cooperative=block.cooperative
    )
    return functools.partial(launch, Stream.from_handle(stream), config)


def compile_cubin(source: str, architecture: str) -> bytes:
    """Machine code for `architecture`, such as "sm_90". Needs NVRTC, but no device."""
    from cuda.bindings import nvrtc

    version = nvrtc.nvrtcVersion()[1:]
    options = (f"-arch={architecture}", "-std=c++17", *(_AVOID_WRONG_ADDRESSES if version < (13, 2) else ()))
    return cache.cached((source, *options, str(version)), functools.partial(_compile, source, options))


def _compile(source: str, options: tuple[str, ...]) -> bytes:
    """Calls NVRTC's bindings directly, since cuda.core passes on only the options that it knows."""
    from cuda.bindings import nvrtc

    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [each.encode() for each in options])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"NVRTC could not compile a kernel ({status.name}):\n{log[:-1].decode()}")
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@functools.lru_cache(maxsize=256)
def _kernel(source: str, name: str, architecture: str) -> Any:
    return _module(source, architecture).get_kernel(name)


@functools.lru_cache(maxsize=256)
def _module(source: str, architecture: str) -> Any:
    from cuda.core import ObjectCode

    return ObjectCode.from_cubin(compile_cubin(source, architecture))

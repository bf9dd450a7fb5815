"""The OpenCL target, through pyopencl. torch cannot allocate there, so its arrays are pyopencl's."""

import functools
import importlib.util
import math
import os
import threading
import warnings
from typing import Any

import numpy as np
import torch

from cobnut._runtime import cache
from cobnut._runtime.target import Argument, Kernel, Memory, TeamTooLarge, team_size

_MAX_LANES = 256
_LANES_PER_UNIT = 512  # For each compute unit of a GPU. On a CPU, a compute unit is one core.
_SHARED_BYTES = 24 * 2**10
_EXCHANGE_BYTES = 6 * (_MAX_LANES + 8) * 8  # The most that opencl.h takes for sums.
# PoCL has a cache of its own. Asking it for a binary compiles each kernel a second time, for any size of work-group.
_SELF_CACHING_PLATFORMS = ("Portable Computing Language",)
_launching = threading.Lock()  # A kernel's arguments are set one by one.


@functools.cache
def _devices() -> list[Any]:
    """Every OpenCL device, with the GPUs first."""
    if not importlib.util.find_spec("pyopencl"):
        return []
    import pyopencl as cl

    # PoCL's default method copies the code after each barrier in a branch, and never finishes with the sampler's.
    os.environ.setdefault("POCL_WORK_GROUP_METHOD", "cbs")
    try:
        found = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    except cl.Error:  # No driver.
        return []
    return sorted(found, key=lambda device: not device.type & cl.device_type.GPU)


def describe() -> dict[str, str]:
    return {
        f"opencl:{number}": f"{device.name.strip()}, {device.platform.name}, {device.global_mem_size / 2**30:.0f} GiB"
        + ("" if device.double_fp_config else ", float32 only")
        for number, device in enumerate(_devices())
    }


def check_available(name: str, number: int) -> None:
    if not importlib.util.find_spec("pyopencl"):
        raise ValueError(f"device={name!r} needs pyopencl. Install it with: pip install pyopencl")
    if number >= len(_devices()):
        known = "; ".join(f"{key!r} ({line})" for key, line in describe().items())
        remedy = f"Choose from {known}." if known else "pyopencl finds no device: install your GPU's OpenCL driver."
        raise ValueError(f"device={name!r} is not available. {remedy}")


def _card(number: int) -> Any:
    return _devices()[number]


@functools.cache
def _queue(number: int) -> Any:
    import pyopencl as cl

    return cl.CommandQueue(cl.Context([_devices()[number]]))


def _numpy_type(dtype: torch.dtype) -> np.dtype[Any]:
    return torch.empty(0, dtype=dtype, device="cpu").numpy().dtype


class OpenCL:
    device = torch.device("cpu")
    dialect: tuple[str, ...] = ("opencl.h", "elementary.h")
    simd = False

    def __init__(self, number: int) -> None:
        import pyopencl as cl

        self.name, self.queue, self._number = f"opencl:{number}", _queue(number), number
        card = _card(number)
        self.wide = torch.float64 if card.double_fp_config else torch.float32
        self.alignment = card.mem_base_addr_align // 8  # The driver counts bits.
        self.shared_bytes = max(0, min(_SHARED_BYTES, card.local_mem_size - _EXCHANGE_BYTES))
        most = min(_MAX_LANES, card.max_work_group_size, card.max_work_item_sizes[0], card.local_mem_size // 64)
        self._most_lanes = 2 ** (most.bit_length() - 1)
        self._full = card.max_compute_units * (_LANES_PER_UNIT if card.type & cl.device_type.GPU else 32)
        self._free, self._largest = card.global_mem_size, card.max_mem_alloc_size

    def load(self, source: str, name: str, lanes: int) -> Kernel:
        import pyopencl as cl

        options = () if self.wide == torch.float64 else ("-DNO_FLOAT64", "-cl-single-precision-constant")
        kernel = cl.Kernel(_program(self._number, source, ("-w", *options)), name)
        most = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self.queue.device)
        if most < lanes:
            raise TeamTooLarge(most)
        return functools.partial(_launch, self.queue, kernel, lanes)

    def lanes(self, tasks: int, width: int, work: int) -> int:
        return min(self._most_lanes, team_size(self._full // tasks, width, work))

    def workers(self, tasks: int, lanes: int) -> int:
        return min(tasks, max(1, 2 * self._full // lanes))

    def streaming_workers(self, tiles: int) -> int:
        return min(tiles, 2**20)

    def free_bytes(self) -> int:
        return int(self._free)  # OpenCL does not tell what others use.

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype, zeroed: bool = False) -> Memory:
        import pyopencl.array

        if (size := math.prod(shape) * dtype.itemsize) > self._largest:
            raise MemoryError(
                f"An array of {size / 2**30:,.1f} GiB is needed, and {self.name} allows {self._largest / 2**30:,.1f} "
                "GiB in one. Ask for fewer chains or draws, or use thin= or keep=."
            )
        return (pyopencl.array.zeros if zeroed else pyopencl.array.empty)(self.queue, shape, _numpy_type(dtype))

    def upload(self, tensor: torch.Tensor) -> Memory:
        array = self.allocate(tuple(tensor.shape), tensor.dtype)
        self.overwrite(array, tensor)
        return array

    def overwrite(self, array: Memory, tensor: torch.Tensor) -> None:
        values = np.ascontiguousarray(np.broadcast_to(tensor.numpy(force=True), array.shape), array.dtype)
        _transfer(array, values, is_upload=True)

    def download(self, array: Memory) -> torch.Tensor:
        values = np.empty(array.shape, array.dtype)
        _transfer(array, values, is_upload=False)
        return torch.from_numpy(values)


def _transfer(array: Memory, values: np.ndarray, is_upload: bool) -> None:
    """Copies between the host and an array that may have gaps between its rows, and waits."""
    import pyopencl as cl

    if not values.size:
        return
    ends = (array.base_data, values) if is_upload else (values, array.base_data)
    if array.flags.c_contiguous:
        cl.enqueue_copy(array.queue, *ends, **{"dst_offset" if is_upload else "src_offset": array.offset})
        return
    assert array[0].flags.c_contiguous
    pitch, width = array.strides[0], values.nbytes // len(values)
    origins = {"buffer_origin": (array.offset % pitch, array.offset // pitch), "host_origin": (0, 0)}
    cl.enqueue_copy(
        array.queue, *ends, **origins, region=(width, len(values)), buffer_pitches=(pitch,), host_pitches=(width,)
    )


def is_array(candidate: Any) -> bool:
    return type(candidate).__module__ == "pyopencl.array"


def sub_array(array: Memory, offset: int, shape: tuple[int, ...]) -> Memory:
    """A block of `shape`, `offset` bytes into each row of `array`, on a sub-buffer that starts where the block does."""
    import pyopencl.array

    whole, inner = (*array.shape[:-1], *shape), np.empty(shape, array.dtype).strides
    if not math.prod(whole):
        return pyopencl.array.empty(array.queue, whole, array.dtype)
    size = array.nbytes - (array.shape[-1] - math.prod(shape)) * array.dtype.itemsize
    region = array.base_data.get_sub_region(array.offset + offset, size)
    return pyopencl.array.Array(array.queue, whole, array.dtype, data=region, strides=(*array.strides[:-1], *inner))


@functools.lru_cache(maxsize=64)
def _program(number: int, source: str, options: tuple[str, ...]) -> Any:
    import pyopencl as cl

    context, card = _queue(number).context, _queue(number).device
    built = []

    def from_source() -> Any:
        return cl.Program(context, source).build(list(options), cache_dir=False)

    def build() -> bytes:
        built.append(from_source())
        return bytes(built[0].binaries[0])

    with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
        if card.platform.name in _SELF_CACHING_PLATFORMS:
            return from_source()
        binary = cache.cached((source, *options, card.name, card.platform.version, card.driver_version), build)
        return built[0] if built else cl.Program(context, [card], [binary]).build(list(options))


def _launch(queue: Any, kernel: Any, lanes: int, workers: int, *arguments: Argument) -> None:
    import pyopencl as cl

    with _launching:
        for place, each in enumerate(arguments):
            kernel.set_arg(place, np.int64(each) if isinstance(each, int) else each.data)
        cl.enqueue_nd_range_kernel(queue, kernel, (workers * lanes,), (lanes,))

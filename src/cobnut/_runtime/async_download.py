"""Copies an OpenCL array to the host while kernels go on filling it."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from cobnut._runtime.target import Memory

_STAGE_BYTES = 2**28


class AsyncDownload:
    """Downloads an array of shape `(rows, length, size)` that fills along its second axis.

    Between kernels the new part is gathered on the device and copied to pinned memory, each of which is quick; NVIDIA's
    driver would not copy during a kernel anyway. A thread then copies it into the result.
    """

    def __init__(self, array: Memory) -> None:
        import pyopencl as cl

        rows, length, size = array.shape
        self._array, self._copied = array, 0
        self._result = torch.from_numpy(np.empty(array.shape, array.dtype))
        self._chunk_length = max(1, min(length, _STAGE_BYTES * length // max(1, array.nbytes)))
        if count := rows * self._chunk_length * size:
            self._device_buffer, pinned = (
                cl.Buffer(array.context, flags, count * array.dtype.itemsize)
                for flags in (cl.mem_flags.READ_WRITE, cl.mem_flags.ALLOC_HOST_PTR)
            )
            access = cl.map_flags.READ | cl.map_flags.WRITE
            self._pinned_buffer, _ = cl.enqueue_map_buffer(array.queue, pinned, access, 0, (count,), array.dtype)
        self._thread = ThreadPoolExecutor(1)
        # The first touch of the host's pages takes longer than the copy, so that is done during warm-up.
        self._pending: Future[Any] = self._thread.submit(self._result.zero_)

    def offer(self, count: int) -> None:
        """Says that `array[:, :count]` is final. It never waits for the thread."""
        if self._pending.done():
            self._copy_chunk(count)

    def result(self, count: int) -> torch.Tensor:
        self._pending.result()
        while self._copied < count:
            self._copy_chunk(count)
            self._pending.result()
        self._thread.shutdown()
        return self._result

    def _copy_chunk(self, count: int) -> None:
        import pyopencl as cl

        self._pending.result()
        array, first, chunk = self._array, self._copied, min(count - self._copied, self._chunk_length)
        if array.size and chunk > 0:
            item = array.nbytes // (array.shape[0] * array.shape[1])
            cl.enqueue_copy(
                array.queue,
                self._device_buffer,
                array.data,
                src_origin=(first * item, 0),
                dst_origin=(0, 0),
                region=(chunk * item, array.shape[0]),
                src_pitches=(array.shape[1] * item,),
                dst_pitches=(chunk * item,),
            )
            place = self._result[:, first : first + chunk]
            staged = self._pinned_buffer[: place.numel()]
            cl.enqueue_copy(array.queue, staged, self._device_buffer)
            self._pending = self._thread.submit(place.copy_, torch.from_numpy(staged).view(place.shape))
        self._copied += max(0, chunk)

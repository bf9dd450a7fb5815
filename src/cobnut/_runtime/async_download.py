"""Copies an OpenCL array to the host while kernels go on filling it."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from cobnut._runtime.target import Memory

_STAGE_BYTES = 2**28


class AsyncDownload:
    """For an array `(rows, length, size)` that fills along its second axis.

    Between kernels the new part is gathered on the device and copied to pinned memory, each of which is quick; NVIDIA's
    driver would not copy during a kernel anyway. A thread moves it on from there.
    """

    def __init__(self, array: Memory) -> None:
        import pyopencl as cl

        rows, length, size = array.shape
        self._array, self._taken = array, 0
        self._whole = torch.from_numpy(np.empty(array.shape, array.dtype))
        self._most = max(1, min(length, _STAGE_BYTES * length // max(1, array.nbytes)))
        if count := rows * self._most * size:
            self._aside, pinned = (
                cl.Buffer(array.context, flags, count * array.dtype.itemsize)
                for flags in (cl.mem_flags.READ_WRITE, cl.mem_flags.ALLOC_HOST_PTR)
            )
            access = cl.map_flags.READ | cl.map_flags.WRITE
            self._stage, _ = cl.enqueue_map_buffer(array.queue, pinned, access, 0, (count,), array.dtype)
        self._helper = ThreadPoolExecutor(1)
        # The first touch of the host's pages takes longer than the copy, so that is done during warm-up.
        self._pending: Future[Any] = self._helper.submit(self._whole.zero_)

    def offer(self, count: int) -> None:
        """Says that `array[:, :count]` is final. It never waits for the thread."""
        if self._pending.done():
            self._take(count)

    def result(self, count: int) -> torch.Tensor:
        self._pending.result()
        while self._taken < count:
            self._take(count)
            self._pending.result()
        self._helper.shutdown()
        return self._whole

    def _take(self, count: int) -> None:
        import pyopencl as cl

        self._pending.result()
        array, first, some = self._array, self._taken, min(count - self._taken, self._most)
        if array.size and some > 0:
            item = array.nbytes // (array.shape[0] * array.shape[1])
            cl.enqueue_copy(
                array.queue,
                self._aside,
                array.data,
                src_origin=(first * item, 0),
                dst_origin=(0, 0),
                region=(some * item, array.shape[0]),
                src_pitches=(array.shape[1] * item,),
                dst_pitches=(some * item,),
            )
            place = self._whole[:, first : first + some]
            staged = self._stage[: place.numel()]
            cl.enqueue_copy(array.queue, staged, self._aside)
            self._pending = self._helper.submit(place.copy_, torch.from_numpy(staged).view(place.shape))
        self._taken += max(0, some)

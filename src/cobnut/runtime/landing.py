"""Copies an OpenCL array to the host while kernels go on filling it."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from cobnut.runtime.target import Memory

_STAGE_BYTES = 2**27


class Landing:
    """For an array `(rows, length, size)` that fills along its second axis.

    Between kernels the new part is set aside on the device, since two queues may not use a buffer that one writes. A
    thread brings it from there, through pinned memory.
    """

    def __init__(self, array: Memory) -> None:
        import pyopencl as cl

        rows, length, size = array.shape
        self._array, self._taken, self._queue = array, 0, cl.CommandQueue(array.context)
        self._whole = torch.from_numpy(np.empty(array.shape, array.dtype))
        self._most = max(1, min(length, _STAGE_BYTES * length // max(1, array.nbytes)))
        if count := rows * self._most * size:
            self._aside, pinned = (
                cl.Buffer(array.context, flags, count * array.dtype.itemsize)
                for flags in (cl.mem_flags.READ_WRITE, cl.mem_flags.ALLOC_HOST_PTR)
            )
            access = cl.map_flags.READ | cl.map_flags.WRITE
            self._stage, _ = cl.enqueue_map_buffer(self._queue, pinned, access, 0, (count,), array.dtype)
        self._helper = ThreadPoolExecutor(1)
        # The first touch of the host's pages takes longer than the copy, so that is done during warm-up.
        self._pending: Future[Any] = self._helper.submit(self._touch)

    def _touch(self) -> None:
        self._whole.zero_()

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
            ).wait()
            self._pending = self._helper.submit(self._bring, self._whole[:, first : first + some])
        self._taken += max(0, some)

    def _bring(self, place: torch.Tensor) -> None:
        import pyopencl as cl

        staged = self._stage[: place.numel()]
        cl.enqueue_copy(self._queue, staged, self._aside, is_blocking=False).wait()
        place.copy_(torch.from_numpy(staged).view(place.shape))

"""Copies an OpenCL array to the host while kernels go on."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from cobnut.runtime.target import Memory


class Landing:
    """A host array `(rows, length, size)`, filled by turns from a window `(rows, some, size)` on the device."""

    def __init__(self, window: Memory, length: int) -> None:
        import pyopencl.array

        self._window, self._queue = window, pyopencl.CommandQueue(window.context)
        self._spare = window if window.shape[1] == length else pyopencl.array.empty_like(window)
        self._whole = np.empty((window.shape[0], length, window.shape[2]), window.dtype)
        self._helper = ThreadPoolExecutor(1)
        # The first touch of the host's pages takes longer than the copy, so that is done during warm-up.
        self._pending: Future[Any] = self._helper.submit(torch.from_numpy(self._whole).zero_)

    def take(self, first: int, count: int) -> None:
        """Starts to copy `window[:, :count]` to `[:, first:]`. Later kernels may write the window again."""
        import pyopencl as cl

        self._pending.result()
        if not self._window.size * count:
            return
        if self._spare is not self._window:  # Two queues may not use a buffer at once, if one writes it.
            cl.enqueue_copy(self._window.queue, self._spare.data, self._window.data)
        self._window.queue.finish()
        item = self._window.strides[1]
        self._pending = self._helper.submit(
            cl.enqueue_copy,
            self._queue,
            self._whole,
            self._spare.data,
            buffer_origin=(0, 0),
            host_origin=(first * item, 0),
            region=(count * item, len(self._whole)),
            buffer_pitches=(self._window.shape[1] * item,),
            host_pitches=(self._whole.shape[1] * item,),
        )

    def result(self) -> torch.Tensor:
        self._pending.result()
        self._helper.shutdown()
        return torch.from_numpy(self._whole)

"""Copies an OpenCL array to the host while kernels go on filling it."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from cobnut._runtime.target import Memory

_STAGE_BYTES, _PIECE_BYTES = 2**28, 2**23
_MOST_CARRIERS = 8


class _Carrier:
    """Brings rows to the host through pinned memory, a piece at a time. Its own queue lets it run beside a kernel."""

    def __init__(self, array: Memory, count: int) -> None:
        import pyopencl as cl

        self._queue = cl.CommandQueue(array.context)
        pinned = cl.Buffer(array.context, cl.mem_flags.ALLOC_HOST_PTR, count * array.dtype.itemsize)
        access = cl.map_flags.READ | cl.map_flags.WRITE
        self._pinned, _ = cl.enqueue_map_buffer(self._queue, pinned, access, 0, (count,), array.dtype)

    def carry(self, stage: Any, offset: int, rows: np.ndarray) -> None:
        """Fills `rows` with what lies in `stage` from the byte `offset` on."""
        import pyopencl as cl

        at_once = self._pinned.size // rows[0].size
        for first in range(0, len(rows), at_once):
            place = rows[first : first + at_once]
            piece = self._pinned[: place.size]
            cl.enqueue_copy(self._queue, piece, stage, src_offset=offset + first * rows[0].nbytes)
            place[...] = piece.reshape(place.shape)


class AsyncDownload:
    """Downloads an array of shape `(rows, length, size)` that fills along its second axis.

    No queue may read a buffer that a kernel is writing, so between kernels the new part is gathered into a second one
    on the device. Threads then divide its rows, so that the bus works for one while the others copy on the host.
    """

    def __init__(self, array: Memory) -> None:
        import pyopencl as cl

        rows, length, size = array.shape
        self._array, self._copied = array, 0
        self._result = np.empty(array.shape, array.dtype)
        self._chunk_length = max(1, min(length, _STAGE_BYTES * length // max(1, array.nbytes)))
        row_bytes = self._chunk_length * size * array.dtype.itemsize
        self._carriers: list[_Carrier] = []
        if array.size:
            self._stage = cl.Buffer(array.context, cl.mem_flags.READ_WRITE, rows * row_bytes)
            in_piece = max(1, min(rows, _PIECE_BYTES // row_bytes))
            count = min(-(-rows // in_piece), _MOST_CARRIERS, max(2, torch.get_num_threads()))
            self._carriers = [_Carrier(array, in_piece * self._chunk_length * size) for _ in range(count)]
        self._threads = ThreadPoolExecutor(max(1, len(self._carriers)))
        # The first touch of the host's pages takes longer than the copy, so that is done during warm-up.
        self._pending: list[Future[Any]] = [self._threads.submit(torch.from_numpy(self._result).zero_)]

    def offer(self, count: int) -> None:
        """Says that `array[:, :count]` is final. It never waits for the threads."""
        if all(each.done() for each in self._pending):
            self._copy_chunk(count)

    def result(self, count: int) -> torch.Tensor:
        while self._copied < count:
            self._copy_chunk(count)
        self._wait()
        self._threads.shutdown()
        return torch.from_numpy(self._result)

    def _wait(self) -> None:
        for each in self._pending:
            each.result()

    def _copy_chunk(self, count: int) -> None:
        self._wait()
        first, chunk = self._copied, min(count - self._copied, self._chunk_length)
        if self._carriers and chunk > 0:
            self._gather(first, chunk)
            place, shares = self._result[:, first : first + chunk], len(self._carriers)
            starts = [len(place) * share // shares for share in range(shares + 1)]
            self._pending = [
                self._threads.submit(carrier.carry, self._stage, start * place[0].nbytes, place[start:end])
                for carrier, start, end in zip(self._carriers, starts, starts[1:], strict=False)
            ]
        self._copied += max(0, chunk)

    def _gather(self, first: int, chunk: int) -> None:
        import pyopencl as cl

        array = self._array
        rows, length, size = array.shape
        item = size * array.dtype.itemsize
        cl.enqueue_copy(
            array.queue,
            self._stage,
            array.data,
            src_origin=(first * item, 0),
            dst_origin=(0, 0),
            region=(chunk * item, rows),
            src_pitches=(length * item,),
            dst_pitches=(chunk * item,),
        ).wait()

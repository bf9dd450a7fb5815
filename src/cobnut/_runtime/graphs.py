"""CUDA graphs of work on fixed buffers."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

side_stream = functools.cache(torch.cuda.Stream)  # One for each device, since cuBLAS keeps a workspace for each stream.


def waits_for_device(work: Callable[[], Any], device: torch.device) -> bool:
    """Whether `work` waits for the GPU, and so cannot be captured.

    It runs `work` to find out. That is safer than a capture that fails, and lets libraries set themselves up.
    """
    side, before = side_stream(device), torch.cuda.get_sync_debug_mode()
    side.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(side), warnings.catch_warnings(action="ignore"):
        work()
        try:
            torch.cuda.set_sync_debug_mode("error")
            work()
        except RuntimeError:
            return True
        finally:
            torch.cuda.set_sync_debug_mode(before)
            side.synchronize()
    return False


def capture(work: Callable[[], Any], device: torch.device) -> Callable[[], None] | None:
    """The function that replays `work` on the current stream; None if it cannot be captured. Does not run it."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(side_stream(device)):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            work()
        except RuntimeError:
            with contextlib.suppress(RuntimeError):
                graph.capture_end()
            return None
        graph.capture_end()
    return graph.replay

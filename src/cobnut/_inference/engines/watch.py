"""Drives an engine from another thread, since Python hears no Ctrl-C in a thread that waits for a kernel."""

import contextlib
import threading
import time
from collections.abc import Callable

import torch

from cobnut._inference.engines.engine import Engine
from cobnut._inference.engines.settings import Settings
from cobnut._support.source_lines import warn_here

TYPICAL_STEPS = 20  # For each draw.
SLOW_STEP = 10.0  # Seconds, at which a default run takes days.
_GRACE = 2.0  # Seconds that the steps under way get after Ctrl-C.
_POLL = 0.05


class Abandoned(KeyboardInterrupt):
    """Ctrl-C has left a step running. Its engine must not be touched again."""


class _Stopped(Exception):
    pass


def warn_of_slow_step(finding: str, seconds: float, settings: Settings) -> None:
    """`finding` has a place for the seconds."""
    hours = seconds * TYPICAL_STEPS * settings.iterations / 3600
    warn_here(
        f"One step of all {settings.chains:,} chains {finding.format(f'{seconds:,.0f} s')}. At "
        f"{TYPICAL_STEPS} steps a draw, that makes {hours:,.1f} hours. Stop with Ctrl-C, and try fewer rows or chains, "
        "or a GPU."
    )


class Watch:
    """The caller's thread `run`s the work, which calls `advance` in the place of the engine's own."""

    def __init__(self, engine: Engine, has_other_draws: bool) -> None:
        self._engine, self._has_other_draws = engine, has_other_draws
        self._ended, self._error = threading.Event(), list[BaseException]()
        self._under_way: tuple[float, int] | None = None  # When some steps began, and how many they are.

    def advance(self, steps: int) -> None:
        self._under_way = time.perf_counter(), steps
        if not self._engine.is_halted:
            self._engine.advance(steps)
            self._engine.wait()
        self._under_way = None
        if self._engine.is_halted:
            raise _Stopped

    def run(self, work: Callable[[], None]) -> None:
        device = self._engine.device
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        thread = threading.Thread(
            target=self._work, args=(work, stream, torch.is_inference_mode_enabled()), daemon=True
        )
        try:
            thread.start()
            self._wait_for_end()
        except BaseException:
            self._stop(thread)
            raise
        if self._error:
            raise self._error.pop()

    def _work(self, work: Callable[[], None], stream: torch.cuda.Stream | None, is_inference: bool) -> None:
        """torch keeps these settings for each thread."""
        try:
            torch.get_num_threads()  # Gives this thread's BLAS the number that was set.
            with torch.inference_mode(is_inference), torch.cuda.stream(stream) if stream else contextlib.nullcontext():
                work()
        except _Stopped:
            pass
        except BaseException as error:
            self._error.append(error)
        finally:
            self._ended.set()

    def _wait_for_end(self) -> None:
        has_warned = False
        while not self._ended.wait(_POLL):
            began, steps = self._under_way or (time.perf_counter(), 1)
            if not has_warned and time.perf_counter() - began > steps * SLOW_STEP:
                warn_of_slow_step("is taking over {}", SLOW_STEP, self._engine.settings)
                has_warned = True

    def _stop(self, thread: threading.Thread) -> None:
        """Returns once the work has ended. It gives up sooner only if that loses no draws, or on a second Ctrl-C."""
        engine = self._engine
        try:
            engine.halt()
            if thread.ident is not None and not self._ended.wait(_GRACE):
                has_draws = self._has_other_draws or (engine.common_count() and not engine.settings.streams)
                if self._under_way and not has_draws:
                    raise KeyboardInterrupt
                warn_here("The draws so far come when the step under way has ended. Ctrl-C again gives them up.")
                while not self._ended.wait(_POLL):
                    pass
        except BaseException:
            raise Abandoned("A step is still under way. It ends in the background, or with this process.") from None
        engine.release()

"""The CPU target: the system's C compiler, ctypes, and a thread for each worker."""

import ctypes
import functools
import os
import platform
import shlex
import subprocess
import tempfile
import threading
import uuid
from pathlib import Path
from typing import Any

import torch

from cobnut._runtime import cache
from cobnut._runtime.target import Argument, Kernel, TorchMemory, as_integers

# Never -ffast-math: it removes NaN checks, and loading such a library makes the process flush denormals.
_FLAGS = ("-O2", "-std=gnu11", "-fPIC", "-fopenmp-simd", "-fno-math-errno", "-fno-trapping-math")
_NATIVE = ("-march=native", "-mprefer-vector-width=512") if platform.machine() == "x86_64" else ("-mcpu=native",)
_GCC_FLAGS = (
    # These move arithmetic into the arms of a select, after which GCC no longer vectorises the loop.
    *("-fno-thread-jumps", "-fno-tree-sink", "-fno-tree-pre"),
    "-fno-tree-slp-vectorize",  # It doubles the time to compile long scalar code.
    # In GCC 12 it turns a true AVX2 mask from -1 to 1, which drops a store whose condition is the same in every lane.
    "-fno-tree-dominator-opts",
)
_TILES_PER_THREAD = 128  # Fewer do not repay starting a thread.


class Host(TorchMemory):
    device = torch.device("cpu")
    dialect: tuple[str, ...] = ("host.h", "elementary.h")
    simd = True
    alignment = 64
    shared_bytes = 64 * 2**10  # Shared arrays lie on a thread's stack.

    def load(self, source: str, name: str, lanes: int) -> Kernel:
        return functools.partial(_launch, getattr(_library(_compiler(), source), name))

    def lanes(self, tasks: int, width: int, work: int) -> int:
        return 1

    def workers(self, tasks: int, lanes: int) -> int:
        return min(tasks, torch.get_num_threads())

    def streaming_workers(self, tiles: int) -> int:
        return max(1, min(tiles // _TILES_PER_THREAD, torch.get_num_threads()))

    def free_bytes(self) -> int:
        return min(_memory_bounds())


def compiler_version() -> str:
    return _run(_compiler(), "--version").splitlines()[0]


def _compiler() -> tuple[str, ...]:
    return tuple(shlex.split(os.environ.get("CC") or "cc"))


def _run(compiler: tuple[str, ...], *arguments: str, source: str = "") -> str:
    try:
        result = subprocess.run([*compiler, *arguments], input=source, capture_output=True, text=True)
    except OSError as error:
        raise RuntimeError(
            f"cobnut needs a C compiler to run on the CPU, and {shlex.join(compiler)!r} could not be "
            f"started ({error.strerror}). Install gcc or clang, or set CC to your compiler's path."
        ) from None
    if result.returncode:
        raise RuntimeError(
            f"The C compiler {shlex.join(compiler)!r} failed with status {result.returncode}. cobnut needs "
            f"gcc or clang with the C library's headers; set CC to choose one.\n{result.stderr[-2000:]}"
        )
    return result.stdout


@functools.cache
def _fingerprint(compiler: tuple[str, ...]) -> str:
    """Predefined macros name the compiler, the C library and this processor's instructions."""
    macros = _run(compiler, *_FLAGS, *_NATIVE, "-E", "-dM", "-xc", "-", source="#include <stdint.h>\n")
    return "\n".join(sorted(macros.splitlines()))


@functools.lru_cache(maxsize=256)
def _library(compiler: tuple[str, ...], source: str) -> ctypes.CDLL:
    macros = _fingerprint(compiler)
    flags = (*_FLAGS, *_NATIVE, *(() if "__clang__" in macros else _GCC_FLAGS))
    # The loader gets a private copy: another process may evict or replace the cache's file at any time.
    # It also knows libraries by their path, so no path may come twice.
    with tempfile.TemporaryDirectory(prefix="cobnut-") as folder:
        path = Path(folder, f"{uuid.uuid4().hex}.so")

        def build() -> bytes:
            _run(compiler, *flags, "-shared", "-xc", "-", "-o", str(path), "-lm", source=source)
            return path.read_bytes()

        path.write_bytes(cache.cached((source, *flags, macros), build))
        return ctypes.CDLL(str(path))


def _launch(function: Any, workers: int, *arguments: Argument) -> None:
    values = as_integers(arguments)
    if function.argtypes is None:
        function.argtypes = [ctypes.c_int64] * (2 + len(values))

    def work(worker: int) -> None:
        function(worker, workers, *values)

    if workers == 1:
        return work(0)
    # ctypes releases the GIL. Daemons do not keep a process from ending while a step that it has abandoned runs.
    threads = [threading.Thread(target=work, args=(worker,), daemon=True) for worker in range(1, workers)]
    try:
        for thread in threads:
            thread.start()
        work(0)
    finally:  # After Ctrl-C too, since the workers write to the caller's memory.
        for thread in threads:
            if thread.ident is not None:
                thread.join()


def _memory_bounds() -> list[int]:
    """Installed memory and, on Linux, what is available and what a container allows."""
    bounds = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    meminfo, limit = Path("/proc/meminfo"), Path("/sys/fs/cgroup/memory.max")
    if meminfo.exists():
        bounds.append(int(meminfo.read_text().split("MemAvailable:")[1].split()[0]) * 1024)
    if limit.exists() and (text := limit.read_text().strip()).isdigit():
        bounds.append(int(text))
    return bounds

"""A bounded store of compiled binaries on disk, shared by any number of processes.

An entry is a checksum followed by the binary. It appears by an atomic rename, so readers need no lock; two
processes that miss at once both compile, and either result is valid.
"""

import contextlib
import hashlib
import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import platformdirs

MAX_BYTES = 256 * 2**20
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_SUFFIX = ".cobnut-kernel"


def directory() -> Path:
    return Path(os.environ.get("COBNUT_CACHE_DIR") or platformdirs.user_cache_dir("cobnut"))


def cached(key: tuple[str, ...], build: Callable[[], bytes]) -> bytes:
    """The binary stored under `key`; `build` makes it if the entry is missing or damaged."""
    path = directory() / (hashlib.sha256(repr(key).encode()).hexdigest() + _SUFFIX)
    binary = _read(path)
    if binary is None:
        binary = build()
        try:
            _write(path, binary)
            _evict(path.parent)
        except OSError as error:
            warnings.warn(
                f"Compiled kernels cannot be kept in {path.parent} ({error}), so every process compiles "
                "again. Set COBNUT_CACHE_DIR to a folder that you can write to.",
                stacklevel=2,
            )
    return binary


def _checksum(path: Path, binary: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + binary).digest()


def _read(path: Path) -> bytes | None:
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    binary = entry[_CHECKSUM_BYTES:]
    if entry[:_CHECKSUM_BYTES] != _checksum(path, binary):
        return None
    with contextlib.suppress(OSError):  # A read-only cache can still be read.
        os.utime(path)
    return binary


def _write(path: Path, binary: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # The draft has the entries' suffix, so that one left by a killed process is evicted in its turn.
    with tempfile.NamedTemporaryFile(dir=path.parent, suffix=_SUFFIX, delete=False) as draft:
        draft.write(_checksum(path, binary) + binary)
    with contextlib.suppress(FileNotFoundError):  # Another process evicted the draft.
        os.replace(draft.name, path)


def _evict(folder: Path) -> None:
    """Remove the least recently used entries beyond MAX_BYTES."""
    entries = []
    for path in folder.glob("*" + _SUFFIX):
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            entries.append((status.st_mtime_ns, status.st_size, path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > MAX_BYTES:
            path.unlink(missing_ok=True)

"""Replace a file whole or not at all."""

import errno
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

_REMEDIES = {
    errno.ENOENT: "its folder does not exist. Create the folder first",
    errno.EISDIR: "it is a folder. Name a file inside it",
    errno.EEXIST: "it is not a regular file. Choose another path",
}


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raise the OSError that saving to `path` would, short of a full disk. Nothing is changed."""
    with _explained(path), _scratch(_target(path)):
        pass


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a new file, which takes the place of `path` only if the block finishes."""
    with _explained(path):
        target = _target(path)
        with _scratch(target) as file:
            if target.exists():
                os.chmod(file.name, stat.S_IMODE(target.stat().st_mode))
            yield file
            file.flush()
            # Otherwise a power cut could leave the new name on an empty file.
            os.fsync(file.fileno())
            file.close()
            os.replace(file.name, target)


def _target(path: str | os.PathLike[str]) -> Path:
    """Follow links, so that saving through one updates its file, and refuse what must not be replaced."""
    target = Path(os.path.realpath(os.path.expanduser(path)))
    if os.fspath(path).endswith(os.sep):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    try:
        mode = target.stat().st_mode
    except FileNotFoundError:
        return target
    if not stat.S_ISREG(mode):
        code = errno.EISDIR if stat.S_ISDIR(mode) else errno.EEXIST
        raise OSError(code, os.strerror(code))
    if not os.access(target, os.W_OK):
        raise OSError(errno.EACCES, "The file is read-only")
    return target


@contextmanager
def _scratch(target: Path) -> Iterator[BinaryIO]:
    # Beside the target, since a rename cannot cross file systems. Not tempfile, whose files are private.
    scratch = target.with_name(f".cobnut-{secrets.token_hex(8)}.tmp")
    with open(scratch, "x+b") as file:
        try:
            yield file
        finally:
            scratch.unlink(missing_ok=True)


@contextmanager
def _explained(path: str | os.PathLike[str]) -> Iterator[None]:
    """Name the user's path, not the scratch file, and keep the error's type and number."""
    try:
        yield
    except OSError as error:
        reason = _REMEDIES.get(error.errno or 0, f"{error.strerror or error}. Choose another path")
        explained = type(error)(f"Cannot save to {os.fspath(path)!r}: {reason}.")
        explained.errno = error.errno
        raise explained from error

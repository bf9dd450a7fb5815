"""A store's folder: its locks, and errors that name it."""

import contextlib
import errno
import fcntl
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from cobnut._results.io import checksums
from cobnut._results.io.atomic import replacing

# These say nothing about what a file holds.
_NOT_DAMAGE = (errno.EACCES, errno.EPERM, errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class StoreFolder:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder, self._shown = Path(folder).expanduser().absolute(), repr(os.fspath(folder))

    def __str__(self) -> str:
        return self._shown

    @contextlib.contextmanager
    def _lock(self, part: int) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with self._writing():
                self.folder.mkdir(parents=True, exist_ok=True)
                lock = stack.enter_context(open(self.folder / f".cobnut-{part}.lock", "w"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise BlockingIOError(
                    f"store={self} is being written by another run. Wait for it, or give another folder."
                ) from None
            yield

    @staticmethod
    def _write_json(path: Path, contents: Mapping[str, Any]) -> None:
        as_read = json.loads(json.dumps(contents))
        with replacing(path) as file:
            file.write(json.dumps(as_read | {"checksum": checksums.of_json(as_read)}, indent=1).encode())

    @staticmethod
    def _sync(path: Path) -> None:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            explained = type(error)(
                f"Cannot write to store={self}: {os.strerror(error.errno) if error.errno else error}. What it held is "
                "safe. Mend that, or move the folder, and run again with resume=True."
            )
            explained.errno = error.errno
            raise explained from error

    @contextlib.contextmanager
    def _reading(self, path: Path) -> Iterator[None]:
        """The libraries that parse these files report damage as almost any type of error."""
        try:
            yield
        except FileNotFoundError as error:
            raise self.damaged(path, "it is missing") from error
        except Exception as error:
            if isinstance(error, MemoryError) or getattr(error, "errno", None) in _NOT_DAMAGE:
                raise
            raise self.damaged(path, f"it lacks {error}" if isinstance(error, KeyError) else str(error)) from error

    def damaged(self, path: Path, cause: str) -> ValueError:
        return ValueError(
            f"The store {self} is damaged ({path.name}: {cause}). Copy the whole folder again, or run in a new one."
        )

"""The folder that `store=` names. docs/file-format.md describes it.

A checkpoint says how many draws each chain has. Those are on the disk before the checkpoint replaces the last one,
and whatever lies beyond them is written again on resuming. So the folder is sound at every moment.
"""

import contextlib
import fcntl
import json
import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cobnut._results.atomic import replacing
from cobnut._results.fit import Fit, from_contents
from cobnut._results.mapped import map_array

FORMAT_VERSION = 1
_DESCRIPTION, _TEMPLATE, _ENDING = "cobnut-store.json", "cobnut-model.nc", "ending.json"


class Store:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder, self._shown = Path(folder).expanduser().absolute(), repr(os.fspath(folder))
        self._starts: dict[int, int] = {}  # Where each array begins in its file.

    def __str__(self) -> str:
        return self._shown

    @contextlib.contextmanager
    def locked(self, part: int) -> Iterator[None]:
        """Makes the folder if need be. The system drops the lock when its process dies."""
        if self.folder.exists() and not self.folder.is_dir():
            raise NotADirectoryError(f"store={self} is a file. Give a folder, or a path that does not exist yet.")
        if self.folder.exists() and not self.description() and (found := self._foreign_files()):
            raise FileExistsError(f"store={self} holds other files, such as {found[0]!r}. Give a new or empty folder.")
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

    def _foreign_files(self) -> list[str]:
        return sorted(name for name in os.listdir(self.folder) if not name.startswith((".cobnut-", _TEMPLATE)))

    def description(self) -> dict[str, Any] | None:
        """What `describe` was given, if it has been called."""
        if not (path := self.folder / _DESCRIPTION).exists():
            return None
        with self._reading():
            description = json.loads(path.read_bytes())
            version = description["format_version"]
        if version > FORMAT_VERSION:
            raise ValueError(
                f"The store {self} has format version {version}, and this cobnut reads up to version "
                f"{FORMAT_VERSION}. Upgrade cobnut."
            )
        return dict(description)

    def describe(self, description: Mapping[str, Any], template: Fit | None) -> None:
        """`template` is the fit with no draws yet. `description["parts"]` counts the chains of each writer."""
        with self._writing():
            if template is not None:
                template.save(self.folder / _TEMPLATE)
            self._write_json(_DESCRIPTION, {"format_version": FORMAT_VERSION, **description})

    def make_room(self, template: Fit, draws: int) -> None:
        """Makes each array's file, with holes for its draws, and clears away what a killed run was writing."""
        with self._writing():
            for leftover in self.folder.glob(".cobnut-*.tmp"):
                leftover.unlink()
            if any(self.folder.glob("checkpoint-*.npz")):
                return
            for number, array in enumerate(arrays_of(template)):
                header = {"descr": array.numpy(force=True).dtype.str, "fortran_order": False}
                shape = (len(array), draws, *array.shape[2:])
                with replacing(self._array(number)) as file:
                    np.lib.format.write_array_header_1_0(file, header | {"shape": shape})
                    file.truncate(file.tell() + torch.Size(shape).numel() * array.itemsize)
            self._sync(self.folder)

    def write_draws(self, arrays: Sequence[Tensor], origin: tuple[int, int], spans: np.ndarray, length: int) -> None:
        """`arrays` start at the (chain, draw) `origin`. `spans` gives each chain's first draw and end."""
        first_chain, first_draw = origin
        with self._writing():
            for number, array in enumerate(arrays):
                if not (draw_bytes := array.shape[2:].numel() * array.itemsize):
                    continue
                if number not in self._starts:
                    self._starts[number] = np.load(self._array(number), mmap_mode="r").offset
                values = array.contiguous().numpy(force=True)
                with open(self._array(number), "r+b") as file:
                    for chain, (start, end) in enumerate(spans.tolist()):
                        if end > start:
                            file.seek(self._starts[number] + ((first_chain + chain) * length + start) * draw_bytes)
                            file.write(values[chain, start - first_draw : end - first_draw].data)

    def write_checkpoint(self, part: int, arrays: Mapping[str, np.ndarray], facts: Mapping[str, Any]) -> None:
        """`facts["draws"]` counts the draws that all of this part's chains have."""
        with self._writing():
            for number in self._starts:
                self._sync(self._array(number))
            with replacing(self._checkpoint(part)) as file:
                np.savez(file, facts=np.frombuffer(json.dumps(facts).encode(), np.uint8), **arrays)  # type: ignore[arg-type]

    def read_checkpoint(self, part: int, names: Sequence[str] = ()) -> dict[str, Any] | None:
        """Its facts, with the arrays of these names."""
        if not self._checkpoint(part).exists():
            return None
        with self._reading(), np.load(self._checkpoint(part)) as saved:
            return dict(json.loads(saved["facts"].tobytes())) | {name: saved[name] for name in names}

    def write_ending(self, fit: Fit) -> None:
        with self._writing():
            self._write_json(_ENDING, fit._run())

    @property
    def has_ended(self) -> bool:
        return (self.folder / _ENDING).exists()

    def load(self) -> Fit:
        """The draws that every chain has, at this moment."""
        from cobnut._results.netcdf import read

        if not (description := self.description()):
            raise ValueError(f"Cannot load {self}: no run has been stored in this folder. Check the path.")
        if "parts" not in description:
            raise ValueError(f"{self} is a store of cn.sample_many. To open it, repeat that call with resume=True.")
        fit, has_ended = read(self.folder / _TEMPLATE, from_contents), self.has_ended
        checkpoints = [self.read_checkpoint(part) or {} for part, chains in enumerate(description["parts"]) if chains]
        length = min(each.get("draws", 0) for each in checkpoints)
        with self._reading():
            if length:
                self._fill(fit, length)
            ending = json.loads((self.folder / _ENDING).read_bytes()) if has_ended else None
        wanted = description["options"]["draws"] // description["options"]["thin"]
        unfinished = f"The run has not ended: it holds {length:,} of {wanted:,} draws a chain. resume=True goes on."
        vars(fit).update(ending or {"warnings": [unfinished]})
        return fit

    def _fill(self, fit: Fit, length: int) -> None:
        places = [(group, name) for group in (fit._draws, fit.stats) for name in group]
        for number, (group, name) in enumerate(places):
            array = map_array(self._array(number))[:, :length]
            if array.shape != (fit._chains, length, *group[name].shape[2:]) or array.dtype != group[name].dtype:
                raise ValueError(f"{self._array(number).name} is another array's file")
            group[name] = array
        fit._length = length

    def _array(self, number: int) -> Path:
        return self.folder / f"{number}.npy"

    def _checkpoint(self, part: int) -> Path:
        return self.folder / f"checkpoint-{part}.npz"

    def _write_json(self, name: str, contents: Mapping[str, Any]) -> None:
        with replacing(self.folder / name) as file:
            file.write(json.dumps(contents, indent=1).encode())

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
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, KeyError, EOFError, FileNotFoundError, zipfile.BadZipFile) as error:
            raise ValueError(f"The store {self} is damaged ({error}). Copy the whole folder again.") from error


def arrays_of(fit: Fit) -> list[Tensor]:
    """In the order of their files."""
    return [*fit._draws.values(), *fit.stats.values()]

"""The folder that `store=` names. docs/file-format.md describes it.

A checkpoint says how many draws each chain has, and their checksums. Those draws are on the disk before the checkpoint
replaces the last one, and whatever lies beyond them is written again on resuming. So the folder is sound at every
moment. A file that does not match its checksum, or the run's `id`, or that is missing, is therefore damage.
"""

import contextlib
import dataclasses
import json
import math
import os
import secrets
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cobnut._results.contents import Contents, RunFacts
from cobnut._results.inputs import sum_of_first_draws
from cobnut._results.io import checksums, numpy_files
from cobnut._results.io.atomic import replacing
from cobnut._results.io.limits import parse_json
from cobnut._results.io.mapped import map_array
from cobnut._results.io.numpy_files import Header
from cobnut._results.io.store_folder import StoreFolder

FORMAT_VERSION = 6
_DESCRIPTION, _TEMPLATE, _ENDING = "cobnut-store.json", "cobnut-model.nc", "ending.json"
_ANOTHER_RUN = "it belongs to another run"


class _Snapshot(NamedTuple):
    """A store at one moment, with all but its draws verified."""

    template: Contents
    checkpoints: dict[int, dict[str, Any] | None]  # By each part's first chain.
    wanted: int  # Draws a chain: with `ess=`, as far as the run has been extended,
    room: int  # and as far as it may be.

    @property
    def length(self) -> int:
        return min(each["draws"] if each else 0 for each in self.checkpoints.values())


class Store(StoreFolder):
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        super().__init__(folder)
        self._generated: dict[str, int] = {}  # The checksum of each generated quantity that this process has written.
        self._headers: dict[int, Header] = {}  # Of the arrays that this process has written to.
        self._description, self._template, self._ending = (
            self.folder / name for name in (_DESCRIPTION, _TEMPLATE, _ENDING)
        )

    def locked(self, part: int) -> contextlib.AbstractContextManager[None]:
        """Makes the folder if need be. The system drops the lock when its process dies."""
        if self.folder.exists() and not self.folder.is_dir():
            raise NotADirectoryError(f"store={self} is a file. Give a folder, or a path that does not exist yet.")
        if self.folder.exists() and (found := self._foreign_files()) and not self.description():
            raise FileExistsError(f"store={self} holds other files, such as {found[0]!r}. Give a new or empty folder.")
        return self._lock(part)

    def _foreign_files(self) -> list[str]:
        """The folder's files, less those that `describe` writes before the description."""
        own = (".cobnut-", _TEMPLATE, *(["checkpoint-"] if self._template.exists() else []))
        return sorted(name for name in os.listdir(self.folder) if not name.startswith(own))

    def description(self) -> dict[str, Any] | None:
        """The run's description, as `describe` wrote it. None if no run has begun here."""
        # These files come after the description, so with them it must be there.
        has_run = self._template.exists() and self._array(0).exists()
        has_run = has_run or any(self.folder.glob(f"launch-*/{_DESCRIPTION}"))
        if not has_run and not self._description.exists():
            return None
        with self._reading(self._description):
            description = parse_json(self._description.read_bytes())
            version = description["format_version"]
            is_checked = version != 1 or "checksum" in description or "id" in description
            is_sound = not is_checked or description.get("checksum") == checksums.of_json(description)
            is_newer = version > FORMAT_VERSION
        if is_newer:
            raise ValueError(
                f"The store {self} {'' if is_sound else 'is damaged, or '}has format version {version}, and this "
                f"cobnut reads up to version {FORMAT_VERSION}. Upgrade cobnut."
            )
        if not is_sound:
            raise self.damaged(self._description, checksums.MISMATCH)
        if "parts" not in description and self._template.exists():
            raise self.damaged(self._description, _ANOTHER_RUN)
        return description

    def describe(self, description: Mapping[str, Any], template: Contents | None) -> None:
        """Begins a run. `template` is its fit with no draws; `description["parts"]` counts each writer's chains."""
        from cobnut._results.io import netcdf  # It imports xarray, which would lengthen every start-up.

        own: dict[str, Any] = {"format_version": FORMAT_VERSION, "id": secrets.token_hex(8)}
        with self._writing():
            if template is not None:
                netcdf.write(self._template, template)
                with open(self._template, "rb") as file:
                    own["template"] = checksums.verified_seal(file)
                # With an empty checkpoint from the start, a lost one cannot pass for one that is yet to come.
                for part in range(len(description["parts"])):
                    self._write_archive(part, {}, {"id": own["id"], "part": part})
                self._sync(self.folder)
            self._write_json(self._description, own | dict(description))

    def has_run_of(self, owner: str | None) -> bool:
        """Whether a launch's folder holds a run. One that names another owner is damage."""
        if (description := self.description()) and description.get("owner") != owner:
            raise self.damaged(self._description, _ANOTHER_RUN)
        return bool(description)

    def make_room(self, template: Contents) -> None:
        """Makes each array's file, with holes for its draws, and clears away what a killed run was writing."""
        has_begun = any(map(self.read_checkpoint, range(len(self._described()["parts"]))))
        with self._writing():
            for leftover in self.folder.glob(".cobnut-*.tmp"):
                leftover.unlink()
            if has_begun:
                return
            for number, array in enumerate(arrays_of(template)):
                with replacing(self._array(number)) as file:
                    numpy_files.write_empty(file, *_layout(array, _room(self._described()["options"])))
            self._sync(self.folder)

    def write_draws(
        self, arrays: Sequence[Tensor], origin: tuple[int, int], spans: np.ndarray, sums: np.ndarray
    ) -> None:
        """`arrays` start at the (chain, draw) `origin`. `spans` gives each chain's first draw and end.

        `sums`, by array and chain, are the checksums of the earlier draws. They are brought up to date.
        """
        first_chain, first_draw = origin
        for number, array in enumerate(arrays):
            if number not in self._headers:
                with self._reading(self._array(number)), open(self._array(number), "rb") as file:
                    self._headers[number] = numpy_files.read_header(file)
            header, values, own = self._headers[number], array.contiguous().numpy(force=True), sums[number].tolist()
            start_of_part, row_bytes, length = header.place(first_chain, 0), header.row_bytes, header.shape[1]
            with self._writing(), open(self._array(number), "r+b") as file:
                for chain, (start, end) in enumerate(spans.tolist() if row_bytes else ()):
                    if end > start:
                        rows = values[chain, start - first_draw : end - first_draw].data
                        file.seek(start_of_part + (chain * length + start) * row_bytes)
                        file.write(rows)
                        own[chain] = zlib.crc32(rows, own[chain])
            sums[number] = own

    def write_checkpoint(self, part: int, arrays: Mapping[str, np.ndarray], facts: Mapping[str, Any]) -> None:
        """`facts["draws"]` counts the draws that all of this part's chains have.

        `arrays["counts"]` counts each chain's own, and `arrays["checksums"]` are as `write_draws` left them.
        """
        facts = {**facts, "id": self._described().get("id"), "part": part}
        with self._writing():
            for number in self._headers:
                self._sync(self._array(number))
            self._write_archive(part, arrays, facts)

    def _write_archive(self, part: int, arrays: Mapping[str, np.ndarray], facts: Mapping[str, Any]) -> None:
        with replacing(self._checkpoint(part)) as file:
            # A copy of the others would double the chains' memory, and NumPy writes those in C order anyway.
            contents = {name: each.copy("C") if np.isfortran(each) else each for name, each in arrays.items()}
            np.savez(file, facts=np.frombuffer(json.dumps(facts).encode(), np.uint8), **contents)  # type: ignore[arg-type]
            checksums.seal(file)

    def read_checkpoint(self, part: int, with_state: bool = False) -> dict[str, Any] | None:
        """Its facts, counts and checksums, and if asked its other arrays as "state". None if it holds no state yet."""
        description, path = self.description(), self._checkpoint(part)
        if not description or (description["format_version"] == 1 and self._awaits_checkpoint(description, part)):
            return None
        with self._reading(path), open(path, "rb") as file:
            is_sealed = checksums.verified_seal(file) is not None
            if "id" in description and not is_sealed:
                raise ValueError(checksums.MISSING)
            facts = parse_json(numpy_files.read_archive(file, ["facts"])["facts"].tobytes())
            if facts.get("id") != description.get("id") or facts.get("part", part) != part:
                raise ValueError(_ANOTHER_RUN)
            if is_sealed and "draws" not in facts:
                return None
            own = ["counts", "checksums"] if is_sealed else []
            if with_state:
                others = [name for name in numpy_files.names_in_archive(file) if name not in ("facts", *own)]
                facts["state"] = numpy_files.read_archive(file, others)
            return facts | {"draws": int(facts["draws"])} | numpy_files.read_archive(file, own)

    def _awaits_checkpoint(self, description: Mapping[str, Any], part: int) -> bool:
        """Version 1 began with no checkpoint. But it wrote one before any draw, so until then its arrays are zeros."""
        if self._checkpoint(part).exists():
            return False
        with self._reading(self._description):
            first_chain, chains = sum(description["parts"][:part]), description["parts"][part]
        has_draws = self.has_ended
        for path in self.folder.glob("[0-9]*.npy"):
            with self._reading(path), open(path, "rb") as file:
                header = numpy_files.read_header(file)
                first_draw = os.pread(file.fileno(), min(header.row_bytes, 8), header.place(first_chain, 0))
                has_draws |= any(first_draw)
        # Another process may have written both in the meantime, and then the checkpoint is there to be read.
        return not (chains and has_draws)

    def array_count(self) -> int:
        """How many variables and statistics the run stores."""
        return len(arrays_of(self._snapshot().template))

    def checksums_of(self, arrays: int, first_chain: int, counts: np.ndarray) -> np.ndarray:
        """The checksum of each chain's first `counts` draws as they are on the disk, by array and chain."""
        table = np.zeros((arrays, len(counts)), np.uint32)
        for number in range(arrays) if counts.any() else ():
            with self._reading(self._array(number)), open(self._array(number), "rb") as file:
                table[number] = _checksums(file, numpy_files.read_header(file), first_chain, counts)
        return table

    @contextlib.contextmanager
    def writing_generated(
        self, kinds: Mapping[str, tuple[tuple[int, ...], torch.dtype]], shape: tuple[int, int]
    ) -> Iterator[Callable[[Sequence[Tensor]], None]]:
        """Gives a function that appends draws, chain after chain. They count once the ending names them."""
        sums = [0] * len(kinds)

        def append(arrays: Sequence[Tensor]) -> None:
            for number, array in enumerate(arrays):
                rows = array.contiguous().numpy(force=True).reshape(-1).data
                with self._writing(), open(self._generated_array(number), "r+b") as file:
                    file.seek(places[number])
                    places[number] += file.write(rows)
                sums[number] = zlib.crc32(rows, sums[number])

        places = []
        with self._writing():
            for number, (own, dtype) in enumerate(kinds.values()):
                with replacing(self._generated_array(number)) as file:
                    numpy_files.write_empty(file, (*shape, *own), torch.empty(0, dtype=dtype).numpy().dtype)
                with open(self._generated_array(number), "rb") as file:
                    places.append(numpy_files.read_header(file).place(0, 0))
        yield append
        with self._writing():
            for number in range(len(kinds)):
                self._sync(self._generated_array(number))
        self._generated = dict(zip(kinds, sums, strict=True))

    def _read_generated(self, sums: Mapping[str, int], shape: tuple[int, int], verify: bool) -> dict[str, Tensor]:
        values = {}
        for number, (name, checksum) in enumerate(sums.items()):
            with self._reading(path := self._generated_array(number)), open(path, "rb") as file:
                header = numpy_files.read_header(file)
                size = math.prod(shape) * header.row_bytes
                if header.shape[:2] != shape or (
                    verify and checksums.of_bytes(file, header.place(0, 0), size) != checksum
                ):
                    raise ValueError("its draws do not match their checksum")
                values[name] = map_array(path)
        return values

    def write_ending(self, facts: RunFacts) -> None:
        """Marks the run as ended, and saves its warnings, timings and other facts."""
        description, generated = (
            self._described(),
            {"generated": list(self._generated.items())} if self._generated else {},
        )
        with self._writing():
            self._write_json(self._ending, facts.as_json() | {"id": description.get("id")} | generated)
            if "id" in description:
                self._sync(self.folder)
                self._write_json(self._description, description | {"has_ended": True})

    @property
    def has_ended(self) -> bool:
        return self._ending.exists()

    def check_description(self) -> None:
        """Raises ValueError if it is not the one that the other files were written under."""
        if "parts" in self._described():
            self._snapshot()

    def verify(self) -> int:
        """Raises ValueError if anything that a run would build on is damaged. Returns the draws of every chain."""
        self._check_arrays(snapshot := self._snapshot(), in_full=True)
        return snapshot.length

    def load(self, verify: bool = True) -> Contents:
        """The draws that every chain has, at this moment. Without `verify`, their checksums are left for later."""
        if not (description := self.description()):
            raise ValueError(f"Cannot load {self}: no run has been stored in this folder. Check the path.")
        if "parts" not in description:
            raise ValueError(f"{self} is a store of cn.sample_many. To open it, repeat that call with resume=True.")
        ending = self._read_ending(description) if self.has_ended or (verify and "has_ended" in description) else None
        snapshot = self._snapshot()
        template, length, wanted = snapshot.template, snapshot.length, snapshot.wanted
        if ending and length != wanted:
            raise self.damaged(
                self._ending, f"the run has ended, but its checkpoints count {length:,} of {wanted:,} draws"
            )
        self._check_arrays(snapshot, in_full=verify)
        draws, stats = dict(template.draws), dict(template.stats)
        places = [(group, name) for group in (draws, stats) for name in group]
        for number, (group, name) in enumerate(places if length else ()):
            with self._reading(self._array(number)):
                group[name] = map_array(self._array(number))[:, :length]
        generated = self._read_generated(dict((ending or {}).pop("generated", ())), (template.chains, length), verify)
        least = "at least " if wanted < snapshot.room else ""
        held = f"it holds {length:,} of {least}{wanted:,} draws a chain"
        unfinished = f"The run has not ended: {held}. resume=True goes on."
        with self._reading(self._ending):
            facts = RunFacts.from_json(template.facts.as_json() | (ending or {"warnings": [unfinished]}))
        inputs = template.inputs and dataclasses.replace(
            template.inputs, first_draws=sum_of_first_draws(draws | generated)
        )
        loaded = dataclasses.replace(template, draws=draws, stats=stats, facts=facts, inputs=inputs)
        return loaded.with_generated(generated) if generated else loaded

    def _read_ending(self, description: Mapping[str, Any]) -> dict[str, Any]:
        with self._reading(self._ending):
            if not self.has_ended:
                raise ValueError("it is missing, and resume=True writes it again")
            ending = parse_json(self._ending.read_bytes())
            if ("id" in description or "checksum" in ending) and ending.pop("checksum") != checksums.of_json(ending):
                raise ValueError(checksums.MISMATCH)
            if ending.pop("id", None) != description.get("id") or "complete" not in ending:
                raise ValueError(_ANOTHER_RUN)
            return ending

    def _snapshot(self) -> _Snapshot:
        from cobnut._results.io.netcdf import read_open_file

        description = self._described()
        with self._reading(self._template), open(self._template, "rb") as file:
            template, checksum = read_open_file(file)
            if checksum != description.get("template"):
                raise ValueError(_ANOTHER_RUN)
        with self._reading(self._description):
            parts, options = description["parts"], description["options"]
            least, thin, room = options["draws"], options["thin"], _room(options)
            if sum(parts) != template.chains:
                raise ValueError(_ANOTHER_RUN)
        checkpoints = {sum(parts[:part]): self.read_checkpoint(part) for part, chains in enumerate(parts) if chains}
        draws = max((each or {}).get("extended_to", least) for each in checkpoints.values())
        return _Snapshot(template, checkpoints, draws // thin, room)

    def _check_arrays(self, snapshot: _Snapshot, in_full: bool) -> None:
        saved = {first_chain: each for first_chain, each in snapshot.checkpoints.items() if each}
        for number, array in enumerate(arrays_of(snapshot.template) if saved else ()):
            with self._reading(self._array(number)), open(self._array(number), "rb") as file:
                header = numpy_files.read_header(file)
                if (header.shape, header.dtype) != _layout(array, snapshot.room):
                    raise ValueError("it is another array's file")
                for first_chain, checkpoint in saved.items():
                    if in_full and "checksums" in checkpoint:
                        found = _checksums(file, header, first_chain, checkpoint["counts"])
                        if found != checkpoint["checksums"][number].tolist():
                            raise ValueError("its draws do not match their checksums")

    def _described(self) -> dict[str, Any]:
        if not (description := self.description()):
            raise self.damaged(self._description, "it is missing")
        return description

    def _array(self, number: int) -> Path:
        return self.folder / f"{number}.npy"

    def _generated_array(self, number: int) -> Path:
        return self.folder / f"generated-{number}.npy"

    def _checkpoint(self, part: int) -> Path:
        return self.folder / f"checkpoint-{part}.npz"


def arrays_of(contents: Contents) -> list[Tensor]:
    """The variables and then the statistics, which is the order of their files."""
    return [*contents.draws.values(), *contents.stats.values()]


def _room(options: Mapping[str, Any]) -> int:
    """The draws of a chain that each array's file has room for."""
    return int((options.get("max_draws") or options["draws"]) // options["thin"])


def _layout(template: Tensor, draws: int) -> tuple[tuple[int, ...], np.dtype]:
    return (len(template), draws, *template.shape[2:]), template.numpy(force=True).dtype


def _checksums(file: BinaryIO, header: Header, first_chain: int, counts: np.ndarray) -> list[int]:
    if counts.max() > header.shape[1] or first_chain + len(counts) > header.shape[0]:
        raise ValueError("it has no room for the draws that the checkpoint counts")
    start, row_bytes, length = header.place(first_chain, 0), header.row_bytes, header.shape[1]
    return [
        checksums.of_bytes(file, start + chain * length * row_bytes, count * row_bytes)
        for chain, count in enumerate(counts.tolist())
    ]

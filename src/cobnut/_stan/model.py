"""A Stan program as a model function."""

import contextlib
import functools
import hashlib
import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cobnut._data.data import Data, Entry, find_entry, raw_entry, read_entry, read_values, was_named_a_factor
from cobnut._data.json_files import member_of
from cobnut._model.model import Model, run_of
from cobnut._model.programs import Program
from cobnut._model.running import torch_settings
from cobnut._stan.data import KnownValues
from cobnut._stan.dataflow.boxes import Array
from cobnut._stan.declared import leaves_of
from cobnut._stan.density import StanDensity
from cobnut._stan.generated import StanGenerator
from cobnut._stan.interpreter.effects import effects_of, walk
from cobnut._stan.syntax import nodes as n
from cobnut._stan.syntax.parser import parse_file, parse_text
from cobnut._stan.syntax.positions import StanError, error_at
from cobnut._stan.types.program import check_program
from cobnut._support.source_lines import Line
from cobnut._support.torch_internals import as_array, unwatched


@contextlib.contextmanager
def _interpreting() -> Iterator[None]:
    with unwatched(), torch_settings(torch.float64), torch.no_grad(), np.errstate(all="ignore"):
        try:
            yield
        except RecursionError:
            raise StanError("The program's functions and expressions are nested too deeply. Write a loop.") from None


class _OnData:
    """What is kept while the data stay the same."""

    def __init__(
        self, program: n.Program, given: Mapping[str, Array | None], seed: int, unused: Collection[str]
    ) -> None:
        self._program = program
        with _interpreting(), torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            self._known = KnownValues(program, given, unused)

    @functools.cached_property
    def density(self) -> StanDensity:
        with _interpreting():
            return StanDensity(self._program, self._known)

    def generator(self, with_transformed: bool) -> StanGenerator:
        with _interpreting():
            return StanGenerator(self._program, self._known, with_transformed)


class StanModel(Program):
    def __init__(self, program: n.Program, name: str, seed: int = 0) -> None:
        self._program, self.__name__, self._seed = program, name, seed
        self._last: tuple[bytes, _OnData] | None = None
        statements = [each for block in program.blocks.values() for each in block]
        self.line = Line(name, statements[0].position.line if statements else 1, " ")
        self.generates = any(isinstance(each, n.Declaration) for each in program.blocks["generated quantities"])

    def __repr__(self) -> str:
        return f"<Stan model from {self.__name__}>"

    def seeded(self, seed: int) -> "StanModel":
        statements = self._program.blocks["transformed data"]
        draws = statements and effects_of(n.Block(statements[0].position, statements)).draws
        return StanModel(self._program, self.__name__, seed) if draws else self

    def read_entries(self, data: Data) -> dict[str, Entry]:
        entries = {}
        for declaration in self._program.blocks["data"]:
            assert isinstance(declaration, n.Declaration)
            for name, sized in leaves_of(declaration.name, declaration.sized):
                try:
                    entry = _read(data, name)
                except ValueError as error:
                    raise error_at(declaration.position, str(error)) from None
                if entry and entry.is_codes and sized.kind != "int":
                    raise error_at(declaration.position, f"{name!r} holds labels, and is declared real. Give numbers.")
                if entry and entry.is_codes and _are_quoted_numbers(data, name):
                    remedy = f"Give numbers, or pass factors=[{name!r}] to cn.Data to number its labels from 1."
                    raise error_at(declaration.position, f"{name!r} holds numbers written as text. {remedy}")
                if entry and entry.is_codes and (torch.as_tensor(entry.value) < 0).any():
                    raise error_at(declaration.position, f"{name!r} has a blank label. Fill it in, or delete its row.")
                if entry and entry.value is not None:
                    # Stan counts from 1, so nothing is asked or shifted.
                    entries[name] = Entry(entry.value + 1 if entry.one_based else entry.value, entry.is_codes)
        return entries

    def _on(self, arguments: Mapping[str, Any], labelled: Collection[str], unused: Collection[str] = ()) -> _OnData:
        """The codes of `labelled` entries are made to count from 1, as those of R's factors do."""
        given = {
            name: as_array(each) if isinstance(each, torch.Tensor) else np.array(each)
            for name, each in arguments.items()
        }
        given |= {name: given[name] + 1 for name in labelled}
        digest = hashlib.sha256(repr(unused).encode())
        for name, array in given.items():
            digest.update(f"{name}{array.shape}{array.dtype}".encode() + array.tobytes())
        last = self._last
        if not last or last[0] != digest.digest():
            self._last = last = digest.digest(), _OnData(self._program, given, self._seed, unused)
        return last[1]

    def __call__(self, m: Model, /, **arguments: Any) -> None:
        run = run_of(m)
        labelled = [name for name, each in arguments.items() if isinstance(each, torch.Tensor) and run.codes.find(each)]
        self._on(arguments, labelled).density.run(run)

    def generator(self, entries: Mapping[str, Entry], with_transformed: bool = False) -> StanGenerator:
        """Data that only the model block reads, such as the outcomes of new rows, may be left out."""
        others = [statements for name, statements in self._program.blocks.items() if name != "model"]
        used = {each.name for each in walk(others) if isinstance(each, n.Variable)}
        unused = [
            each.name
            for each in self._program.blocks["data"]
            if isinstance(each, n.Declaration)
            and each.name not in used
            and entries.keys().isdisjoint(dict(leaves_of(each.name, each.sized)))
        ]
        values, labelled = (
            {name: each.value for name, each in entries.items()},
            [name for name in entries if entries[name].is_codes],
        )
        return self._on(values, labelled, unused or ()).generator(with_transformed)


def _read(data: Data, name: str) -> Entry | None:
    """A tuple's member is an entry of its own in a fit's data, and a part of one in a user's."""
    whole, *members = re.findall(r"\w+", name)
    if not members or find_entry(data, name) or not (own := find_entry(data, whole)):
        return read_entry(data, name, torch.float64)
    return read_entry(Data({name: member_of(name, raw_entry(data, own))}), name, torch.float64)


def _are_quoted_numbers(data: Data, name: str) -> bool:
    """They may mean themselves, or be labels whose codes are other numbers."""
    if not (own := find_entry(data, name)) or was_named_a_factor(data, own):
        return False
    return all(re.fullmatch(r"[-+]?\d+", str(each)) for each in read_values(data, own).labels or [""])


def from_stan(program: str | os.PathLike[str]) -> StanModel:
    """A model function from a Stan program: its path, or its text.

    Parameters keep Stan's names, shapes and transforms, and indices in its data count from 1.
    """
    if not isinstance(program, str | os.PathLike):
        raise TypeError(f"program is {program!r:.60}. Give the path of a .stan file, or the program's text.")
    is_text = isinstance(program, str) and ("{" in program or "\n" in program) and not program.endswith(".stan")
    if is_text:
        return StanModel(check_program(parse_text(str(program))), "the program")
    if not (path := Path(program).expanduser()).is_file():
        raise FileNotFoundError(
            f"There is no Stan program {path}. Give the path of a .stan file, or the program's text."
        )
    return StanModel(check_program(parse_file(path)), str(path))

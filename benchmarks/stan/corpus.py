"""The programs that `programs.tsv` lists, in the folder that COBNUT_STAN_PROGRAMS names.

Its columns are a name, a source, and the paths of the program, its JSON data and any reference draws. The paths of
the two public sources lie in the git directories that POSTERIORDB and EXAMPLE_MODELS name.
"""

import csv
import io
import json
import os
import subprocess
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

_REPOSITORIES = {"posteriordb": "POSTERIORDB", "example-models": "EXAMPLE_MODELS"}


class Program(NamedTuple):
    name: str
    source: str
    program: str
    data: str
    reference: str

    def _read(self, path):
        if self.source not in _REPOSITORIES:
            return Path(os.environ["COBNUT_STAN_PROGRAMS"], path).read_bytes()
        raw = subprocess.check_output(
            ["git", "--git-dir", os.environ[_REPOSITORIES[self.source]], "show", f"HEAD:{path}"]
        )
        if not path.endswith(".zip"):
            return raw
        archive = zipfile.ZipFile(io.BytesIO(raw))
        return archive.read(min(archive.namelist(), key=len))

    def files(self, folder):
        """Writes the program and its data there."""
        paths = Path(folder, "model.stan"), Path(folder, "data.json")
        for path, own in zip(paths, (self.program, self.data), strict=True):
            path.write_bytes(self._read(own) if own else b"{}")
        return paths

    def reference_draws(self):
        """By the variable's name and the element's index from 0."""
        chains, found = json.loads(self._read(self.reference)), {}
        for column in chains[0]:
            name, _, index = column.rstrip("]").partition("[")
            found[name, tuple(int(each) - 1 for each in index.split(",") if each)] = np.array(
                [each[column] for each in chains]
            )
        return found


def programs():
    """Those whose files are at hand."""
    if "COBNUT_STAN_PROGRAMS" not in os.environ:
        return []
    with open(Path(os.environ["COBNUT_STAN_PROGRAMS"], "programs.tsv")) as table:
        found = [Program(*(row[each] for each in Program._fields)) for row in csv.DictReader(table, delimiter="\t")]
    return [each for each in found if each.source not in _REPOSITORIES or _REPOSITORIES[each.source] in os.environ]


def by_name(columns, values):
    """Arrays, from columns that are named as in Stan's CSV files. Their elements lie along the last axis."""
    values, places, found = np.asarray(values), {}, {}
    for place, column in enumerate(columns):
        name, *index = column.replace("[", ".").replace(",", ".").rstrip("]").split(".")
        places.setdefault(name, {})[tuple(int(each) - 1 for each in index)] = place
    for name, own in places.items():
        shape = tuple(each + 1 for each in max(own))
        found[name] = values[..., [own[index] for index in np.ndindex(shape)]].reshape(values.shape[:-1] + shape)
    return found

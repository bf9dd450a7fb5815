"""`init=`: starting values by name, or in CmdStan's JSON files."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch

from cobnut._data.data import Data, entry_names, raw_entry, read_entry
from cobnut._data.json_files import member_names, member_of

_One: TypeAlias = Mapping[str, Any] | str | os.PathLike[str]
Init: TypeAlias = _One | Sequence[_One] | None


def read_init(init: Any) -> Mapping[str, Any] | None:
    """A list has an item for each chain."""
    if isinstance(init, list | tuple) and init and all(isinstance(each, Mapping | str | os.PathLike) for each in init):
        chains = list(map(_of_one, init))
        if lacking := [name for each in chains for name in each if not all(name in other for other in chains)]:
            raise ValueError(f"init gives {lacking[0]!r} for some chains only. Give it for all of them, or for none.")
        return {
            name: torch.stack([torch.as_tensor(each[name], dtype=torch.float64) for each in chains])
            for name in chains[0]
        }
    return None if init is None else _of_one(init)


def _of_one(init: Any) -> Mapping[str, Any]:
    if isinstance(init, Mapping):
        return init
    if not (isinstance(init, str | os.PathLike) and os.fspath(init).lower().endswith(".json")):
        raise TypeError(
            f"init is a {type(init).__name__}. Give a dict of values by name, such as {{'mu': 0.0}}, or a JSON file."
        )
    data = Data(init)
    raw = {name: raw_entry(data, name) for name in entry_names(data)}
    leaves = Data({leaf: member_of(leaf, raw[name]) for name in raw for leaf in member_names(name, raw[name])})
    entries = {name: read_entry(leaves, name, torch.float64) for name in entry_names(leaves)}
    return {name: each.value for name, each in entries.items() if each and getattr(each.value, "shape", None) != (0,)}

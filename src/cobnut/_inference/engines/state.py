"""A chain's scalars. They are declared once, and the kernel's struct and the host's NumPy dtype are made from that."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch


class Field(NamedTuple):
    """Checkpoints know a field by its name. One that a checkpoint lacks gets its `start`, as in a new chain."""

    type: Literal["i64", "wide", "int"]
    name: str
    start: float = 0


ENGINE_FIELDS = (
    Field("i64", "iteration"),  # How many have ended, warm-up included.
    Field("i64", "evaluations"),  # Of the density.
    Field("int", "id"),  # The chain's number within its fit, which keys its random stream.
    Field("int", "failed"),  # A sampler sets it if the chain finds no starting point.
    Field("int", "awaiting"),  # In the batched engine, whether the chain has a step under way.
)


class StateLayout:
    def __init__(self, fields: Sequence[Field], wide: torch.dtype) -> None:
        """`fields` are a sampler's, which the engine's own join."""
        types = {"i64": "i8", "wide": f"f{wide.itemsize}", "int": "i4"}
        for field in fields:
            if field.type not in types:
                raise ValueError(f"Field {field.name!r} has type {field.type!r}. Choose from {', '.join(types)}.")
        # With the larger types first, no compiler puts padding between fields.
        self._fields = sorted([*ENGINE_FIELDS, *fields], key=lambda field: list(types).index(field.type))
        self.dtype = np.dtype([(field.name, types[field.type]) for field in self._fields], align=True)

    @property
    def declaration(self) -> str:
        """The struct `Chain`, in C. It does not compile if its size differs from the dtype's."""
        members = "".join(f"    {field.type} {field.name};\n" for field in self._fields)
        check = f"typedef char chain_matches_its_dtype[sizeof(Chain) == {self.dtype.itemsize} ? 1 : -1];\n"
        return f"typedef struct {{\n{members}}} Chain;\n{check}"

    def states(self, chains: int, values: Mapping[str, np.ndarray]) -> np.ndarray:
        """A record for each chain, with these values by name. The other fields have their starting values."""
        states = np.zeros(chains, self.dtype)
        for field in self._fields:
            states[field.name] = values.get(field.name, field.start)
        return states

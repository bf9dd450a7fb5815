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
    is_rare: bool = False


def rare(*fields: Field) -> tuple[Field, ...]:
    """Fields that most steps do not use. They are `c->rare->name`, and leave a GPU's registers to the density."""
    return tuple(field._replace(is_rare=True) for field in fields)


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
        """In C: `State` as it lies in memory, which must have the dtype's size, and `Chain` as a sampler sees it."""
        common = [field for field in self._fields if not field.is_rare]
        whole, some = (
            "".join(f"    {each.type} {each.name};\n" for each in fields) for fields in (self._fields, common)
        )
        return (
            f"typedef struct {{\n{whole}}} State;\n"
            f"typedef char state_matches_its_dtype[sizeof(State) == {self.dtype.itemsize} ? 1 : -1];\n"
            f"typedef struct {{\n{some}    State *rare;\n}} Chain;\n"
            f"#define EACH_COMMON_FIELD(X) {' '.join(f'X({field.name})' for field in common)}\n"
        )

    def states(self, chains: int, values: Mapping[str, np.ndarray]) -> np.ndarray:
        """A record for each chain, with these values by name. The other fields have their starting values."""
        states = np.zeros(chains, self.dtype)
        for field in self._fields:
            states[field.name] = values.get(field.name, field.start)
        return states

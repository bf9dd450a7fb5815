"""The memory of all chains on a device, in which the host finds everything by name."""

import itertools
import math
import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cobnut._density.centring.coordinates import TUNING_ROWS
from cobnut._inference.engines.state import Field, StateLayout
from cobnut._model.layout import Layout, places_in
from cobnut._runtime import Memory, Target, defines

Arrays = dict[str, tuple[tuple[int, ...], torch.dtype]]


class SharedArray(NamedTuple):
    """An array that all chains see."""

    type: str  # Of an element, in C: "real" or "wide", after "const" if no kernel writes it.
    shape: tuple[int, ...]
    is_saved: bool = True  # Whether checkpoints hold it. If not, the warm-up's `upload` writes it again.


def stride_of(layout: Layout) -> int:
    """The elements between two vectors: a whole number of SIMD registers."""
    return -(-layout.size // 8) * 8


def size_in_bytes(arrays: Arrays) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in arrays.values())


class Chains:
    """Each chain has a state, and vectors that are rows of `layout`."""

    def __init__(
        self,
        target: Target,
        count: int,
        layout: Layout,
        fields: Sequence[Field],
        work_vectors: Sequence[str],
        stored_vectors: Mapping[str, int],
        shared: Mapping[str, SharedArray],
        separate: Collection[str] = (),
    ) -> None:
        """Each `separate` vector gets an array of its own, with a row for each chain."""
        self._target, self.layout, self._shared, self._separate = target, layout, shared, separate
        self._state, self.places, self.wide = StateLayout(fields, target.wide), places_in(layout), target.wide
        self.work_vectors = ["position", "gradient", *work_vectors]
        names = [*self.work_vectors, *stored_vectors]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(
                f"The sampler has two vectors called {repeated[0]!r}. Rename one. The engine declares "
                "'position' and 'gradient'."
            )
        counts = dict.fromkeys(self.work_vectors, 1) | dict(stored_vectors)
        bounds = itertools.pairwise(itertools.accumulate(counts.values(), initial=0))
        self._rows = {name: slice(*each) for name, each in zip(counts, bounds, strict=True)}
        self.is_centred = TUNING_ROWS[0] in counts
        self.stride, self._vector_count, real = stride_of(layout), sum(counts.values()), layout.dtype
        self.states = self._state.states(count, {})
        """A record for each chain, as of the last `refresh`."""
        self.arrays: Arrays = {
            "states": ((count, self._state.dtype.itemsize // 8), torch.int64),
            "vectors": ((count, self._vector_count, self.stride), real),
            "starts": ((count, layout.size), real),
            **dict.fromkeys(separate, ((count, self.stride), real)),
            **{name: (each.shape, target.wide if "wide" in each.type else real) for name, each in shared.items()},
        }

    @property
    def declarations(self) -> str:
        """The C that `chain.h` builds on."""
        sizes = {
            "DIM": self.layout.size,
            "STRIDE": self.stride,
            "SPAN": self.stride if self._target.simd else self.layout.size,  # SIMD loops are slowed by a remainder.
            "WORK_VECTORS": len(self.work_vectors),
        }
        lists = {
            "EACH_WORK_VECTOR(X)": " ".join(f"X({name}, {name.upper()})" for name in self.work_vectors),
            "EACH_SHARED_ARRAY(X)": " ".join(f"X({each.type}, {name})" for name, each in self._shared.items()),
        }
        numbers = ", ".join(f"{name.upper()} = {rows.start}" for name, rows in self._rows.items())
        return f"{defines(sizes)}{defines(lists)}enum {{ {numbers} }};\n{self._state.declaration}"

    def allocate(self, starts: Tensor | None) -> None:
        """`starts` broadcasts to `(chains, dim)`. A sampler chooses where it is NaN, and infinity marks padding."""
        self.memory = {name: self._target.allocate(*each, zeroed=True) for name, each in self.arrays.items()}
        self.has_given_starts, layout = starts is not None and bool(starts.isfinite().any()), self.layout
        rows = torch.full((*(() if starts is None else starts.shape[:-1]), layout.size), math.inf, dtype=layout.dtype)
        rows[..., self.places] = math.nan if starts is None else starts.to(layout.dtype)
        self.write("starts", rows)

    @property
    def arguments(self) -> list[Memory | int]:
        """The end of a kernel's `CHAIN_PARAMETERS`."""
        return [self._vector_count, *(self.memory[name] for name in ("states", "vectors", "starts", *self._shared))]

    def read(self, array: str) -> Tensor:
        """It may share the device's memory."""
        return self._target.download(self.memory[array])

    def write(self, array: str, values: Tensor) -> None:
        self._target.overwrite(self.memory[array], values)

    def refresh(self) -> np.ndarray:
        """Waits for the steps under way, and returns the states."""
        self.states = self.read("states").to("cpu", copy=True).numpy().view(self._state.dtype)[:, 0]
        return self.states

    def write_states(self) -> None:
        """Sends `states`, with whatever the host has changed in them, to the device."""
        self.write("states", torch.from_numpy(self.states.view(np.int64).reshape(len(self.states), -1)))

    def _block(self, name: str) -> Memory:
        """The vectors of that name, where they lie. All vectors together are far too many to copy from OpenCL."""
        return self.memory[name][:, None] if name in self._separate else self.memory["vectors"][:, self._rows[name]]

    def vectors(self, name: str, rows: slice = slice(None), chains: int | None = None) -> Tensor:
        """Those of that name, shaped `(chains, count, stride)`; or some `rows` of them, for the first `chains`."""
        return self._target.download(self._block(name)[:chains, rows])

    def read_rows(self, name: str, count: int, chains: int | None = None) -> np.ndarray:
        """A copy on the host of the first of those vectors, for the first `chains`."""
        return self.vectors(name, slice(count), chains).to("cpu", copy=True).numpy()

    def write_rows(self, name: str, values: np.ndarray, chains: int | None = None) -> None:
        """Sets the first of those vectors, for the first `chains`. `values` broadcasts to `(chains, count, stride)`."""
        own = self._block(name)[:chains, : values.shape[1]]
        self._target.overwrite(own, torch.from_numpy(values).to(self._target.device))

    def position(self, chain: int) -> Tensor:
        """In unconstrained coordinates, without padding."""
        return self.vectors("position")[chain, 0, self.places]

    def checksum(self) -> int:
        """Of the states, which any difference in the chains' past soon reaches."""
        return zlib.crc32(b"".join(self.states[name].tobytes() for name in self._state.dtype.names or ()))

    def named_arrays(self) -> dict[str, np.ndarray]:
        """Everything that the chains go on from, for a checkpoint. Call it straight after `refresh`."""
        vectors = self.read("vectors").numpy(force=True)
        shared = [name for name, each in self._shared.items() if each.is_saved]
        return {
            **{f"state.{name}": self.states[name] for name in self._state.dtype.names or ()},
            **{f"vectors.{name}": vectors[:, rows] for name, rows in self._rows.items()},
            **{f"vectors.{name}": self.vectors(name).numpy(force=True) for name in self._separate},
            **{f"shared.{name}": self.read(name).numpy(force=True) for name in shared},
        }

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Takes up what `named_arrays` gave. Whatever that lacks has its starting value."""
        known = {"state": self._state.dtype.names or (), "vectors": self._rows, "shared": self._shared}
        saved: dict[str, dict[str, np.ndarray]] = {kind: {} for kind in known}
        for key, values in arrays.items():
            kind, _, name = key.partition(".")
            if name not in known.get(kind, ()):  # Dropping it could silently change the chains' meaning.
                raise ValueError(f"The checkpoint holds {key!r}, which this sampler does not have. Upgrade cobnut.")
            saved[kind][name] = values
        self.states = self._state.states(len(self.states), saved["state"])
        self.write_states()
        vectors = self.read("vectors")
        for name, values in saved["vectors"].items():
            vectors[:, self._rows[name]][:, : values.shape[1]] = torch.from_numpy(values)
        self.write("vectors", vectors)
        for name in self._separate:
            self.write(name, vectors[:, self._rows[name].start])
        for name, values in saved["shared"].items():
            self.write(name, torch.from_numpy(values))

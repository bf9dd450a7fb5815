"""For work that goes through a fit's draws a chunk at a time."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from cobnut._model.dimensions import Shape
from cobnut._runtime import Target
from cobnut._runtime.host import Host

_CHUNK_VALUES = {"cpu": 2**21, "cuda": 2**25}  # Fixed, so that draws do not depend on how much memory is free.


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Distributions draw from torch's own generators, whose states are put back afterwards.

    The CPU's reads only the low 32 bits of `seed`.
    """
    cards = [device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(cards):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[card] for card in cards)):
            generator.manual_seed(seed)
        yield


def chunk_of(draws: Tensor, chunk: slice, device: torch.device) -> Tensor:
    """`draws.flatten(0, 1)[chunk]`, without the copy of all the draws that flattening may make."""
    places = torch.arange(chunk.start, chunk.stop, device=draws.device)
    return draws[places // draws.shape[1], places % draws.shape[1]].to(device)


class ResultBuffer:
    """Memory for some variables' draws, on the device if they fit there. It is filled a chunk at a time."""

    def __init__(self, shape: Sequence[int], kinds: Mapping[str, tuple[Shape, torch.dtype]], target: Target) -> None:
        self._shape, self._total, self._device = tuple(shape), math.prod(shape), target.device
        self._row_values = sum(math.prod(own) for own, _ in kinds.values())
        needed = self._total * sum(math.prod(own) * dtype.itemsize for own, dtype in kinds.values())
        place = target if 3 * needed < target.free_bytes() else Host()
        if 2 * needed > (free := place.free_bytes()):
            raise MemoryError(
                f"{self._total:,} draws of {self._row_values:,} values need {2 * needed / 2**30:,.1f} GiB of memory, "
                f"and {free / 2**30:,.1f} GiB is free. Pass the rows a part at a time, or use fewer draws."
            )
        self._flat = {name: place.allocate((self._total, *own), dtype) for name, (own, dtype) in kinds.items()}

    def chunks(self, working_values: int) -> Iterator[slice]:
        """`working_values` is how many more numbers each draw needs while it is computed."""
        row_values = self._row_values + working_values
        step = max(1, _CHUNK_VALUES[self._device.type] // max(1, row_values))
        return (slice(start, min(start + step, self._total)) for start in range(0, self._total, step))

    def put(self, chunk: slice, values: Mapping[str, Tensor]) -> None:
        for name, flat in self._flat.items():
            flat[chunk] = values[name]

    def whole(self) -> dict[str, Tensor]:
        return {name: flat.view(*self._shape, *flat.shape[1:]) for name, flat in self._flat.items()}

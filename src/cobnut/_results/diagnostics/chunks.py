"""Cut draws into chunks of elements, so that working memory does not grow with the model."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from cobnut._results.io.mapped import slabs, working_device

# Values in one chunk. The CPU wants a chunk to stay in its cache; a GPU wants few launches.
CPU_VALUES = 2**16
GPU_VALUES = 2**23
COMPILED_VALUES = 2**18  # For each thread of the kernel, which takes one element at a time.


def chunks(variables: Sequence[Tensor], is_compiled: bool = False) -> Iterator[Tensor]:
    """Yield every element's draws, in order, as contiguous float64 tensors (element, chain, draw).

    The variables share their first two axes. Small ones share a chunk, so a thousand scalars cost
    what one vector does. A chunk holds at least one element, however many draws that is.
    """
    if not variables:
        return
    chains, draws = variables[0].shape[:2]
    device = working_device(list(variables))
    budget = CPU_VALUES if device.type == "cpu" else GPU_VALUES
    budget = COMPILED_VALUES * min(torch.get_num_threads(), 8) if is_compiled else budget
    limit = max(1, budget // max(1, chains * draws))
    pending: list[Tensor] = []
    count = 0
    for variable in variables:
        for piece in (piece for slab in slabs(variable) for piece in _pieces(slab.detach(), limit)):
            if count + piece.shape[2] > limit:
                yield _join(pending, device)
                pending, count = [], 0
            pending.append(piece)
            count += piece.shape[2]
    if pending:
        yield _join(pending, device)


def _pieces(variable: Tensor, limit: int) -> Iterator[Tensor]:
    """Slice before flattening: flattening a strided variable first would copy all of it."""
    size = math.prod(variable.shape[2:])
    if size > limit:
        inner = size // variable.shape[2]
        parts = variable.unbind(2) if inner > limit else variable.split(limit // inner, 2)
        for part in parts:
            yield from _pieces(part, limit)
    elif size:
        yield variable.reshape(*variable.shape[:2], size)


def _join(pieces: list[Tensor], device: torch.device) -> Tensor:
    sizes = [piece.shape[2] for piece in pieces]
    chunk = torch.empty((sum(sizes), *pieces[0].shape[:2]), dtype=torch.float64, device=device)
    for target, piece in zip(chunk.split(sizes), pieces, strict=True):
        # A CPU transposes far sooner what it has first gathered into its cache.
        target.copy_((piece.contiguous() if piece.is_cpu else piece).permute(2, 0, 1))
    return chunk

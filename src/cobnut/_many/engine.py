"""The fused engine for many fits. Each fit has its own tables and seed, and each chain its own warm-up."""

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from cobnut._compiler.emit.tables import ALIGNMENT
from cobnut._compiler.emit.template import Template
from cobnut._compiler.program import Program
from cobnut._inference.engines.draw_buffer import KeptValues, computed_names
from cobnut._inference.engines.engine import Engine, signed
from cobnut._inference.engines.fused import FusedEngine
from cobnut._inference.engines.settings import Settings
from cobnut._inference.nuts.sampler import Nuts
from cobnut._inference.nuts.settings import NutsSettings
from cobnut._inference.starts.search import Fits
from cobnut._many.groups import Group
from cobnut._many.merging import merge
from cobnut._model.layout import Layout
from cobnut._runtime import Target


class ManyEngine(FusedEngine):
    def __init__(
        self,
        groups: Sequence[Group],
        seeds: Sequence[int],
        common_seed: int,
        target: Target,
        settings: Settings,
        nuts: NutsSettings,
        names: Sequence[str],
    ) -> None:
        """`settings` are one fit's. Fits with fewer parameters than the largest are padded."""
        traced, self._own_chains = groups[0].traced, settings.chains
        dim, programs = max(group.traced.dim for group in groups), [group.program for group in groups if group.program]
        settings = dataclasses.replace(settings, chains=settings.chains * len(seeds), is_one_fit=False)
        layout = Layout({"all": dim}, traced.dtype, traced.dtype.itemsize)
        kept = kept_values(groups, names, self._own_chains)
        models = Fits([group.traced for group in groups], [len(group.members) for group in groups], common_seed)
        Engine.__init__(self, target, settings, Nuts(traced, nuts, fits=models), layout, kept)
        source, numbers = merge([program.template for program in programs])
        tables, offsets = _joined_tables(groups, numbers)
        fits = torch.cat([torch.tensor(list(map(signed, seeds)), device="cpu")[:, None], offsets], 1)
        largest = (max(getattr(program, name) for program in programs) for name in ("scratch_size", "work", "width"))
        rows = [self._starts(group, dim) for group in groups]
        self._build(Program(Template.of(source), (*tables, fits), *largest), torch.cat(rows), self._own_chains)

    def _starts(self, group: Group, dim: int) -> Tensor:
        rows = torch.full((self._own_chains, dim), math.inf, dtype=group.traced.dtype, device="cpu")
        rows[:, : group.traced.dim] = math.nan if group.starts is None else group.starts
        return rows.repeat(len(group.members), 1)


def kept_values(groups: Sequence[Group], names: Sequence[str], chains_per_fit: int) -> KeptValues:
    """One row, as long as the longest fit's. Each group names its own parts of that later."""
    sizes = [group.traced.size_of(names) for group in groups]
    ends = [group.traced.size_of(computed_names(group.traced, names)) for group in groups]
    dropped = range(min(sizes), max(ends)) if ends != sizes else range(0)
    return KeptValues(max(sizes), groups[0].traced.dtype, lambda values: {"values": values}, chains_per_fit, dropped)


def _joined_tables(groups: Sequence[Group], numbers: list[dict[str, list[float]]]) -> tuple[list[Tensor], Tensor]:
    """The three tables of all fits, and where each fit's begin."""
    tables, offsets = [], []
    for kind, table in enumerate(numbers[0]):
        parts, starts, end = [], [], 0
        for group, own in zip(groups, numbers, strict=True):
            rows = group.tables[kind]
            before = [0.0] * (-len(own[table]) % ALIGNMENT) + own[table]
            pieces = [rows.new_tensor(before), rows, rows.new_zeros(-rows.shape[1] % ALIGNMENT)]
            parts.append(torch.cat([piece.expand(len(rows), -1) for piece in pieces], 1))
            starts.append(end + len(before) + parts[-1].shape[1] * torch.arange(len(rows), device="cpu"))
            end += parts[-1].numel()
        tables.append(torch.cat([part.flatten() for part in parts]))
        offsets.append(torch.cat(starts))
    return tables, torch.stack(offsets, 1)

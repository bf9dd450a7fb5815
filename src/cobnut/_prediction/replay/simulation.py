"""Ancestral sampling: draws a model's sites in order, each given those before it."""

import functools
import itertools
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from cobnut._density.draws import ResultBuffer, chunk_of, seeded
from cobnut._inference.engines.settings import derived_seed
from cobnut._model.data_usage import as_counts
from cobnut._model.dimensions import Shape
from cobnut._model.running import BoundModel, torch_settings
from cobnut._prediction.replay.drawing import draw
from cobnut._prediction.replay.replay import Replay, WithoutOutcomes
from cobnut._prediction.replay.sites import Site, SiteRecorder
from cobnut._prediction.replay.snapshot import Snapshot
from cobnut._runtime import Target
from cobnut._support.source_lines import warn_here


class Simulation:
    def __init__(self, bound: BoundModel, shapes: Mapping[str, Shape]) -> None:
        """`shapes` are those of observations, for when their distributions have too few axes to tell."""
        self.sites: dict[str, Site] = {}
        self.replay = Replay(bound, functools.partial(SiteRecorder, sites=self.sites, shapes=shapes))
        run = self.replay.run
        self.parameters = list(run.free_shapes)
        self.outcomes = [name for name in self.sites if name not in run.free_shapes]
        self.records = {
            name: Snapshot(run.tracer, each.value) for name, each in run.variables.items() if name not in self.sites
        }
        self.dims = {name: each.dims for name, each in run.variables.items()}
        self.dims |= {name: self.sites[name].dims for name in self.outcomes}
        # None is also an index, so a predictor that is missing need not fail.
        if isinstance(bound, WithoutOutcomes) and len(bound.absent) > len(self.outcomes) - len(run.observations):
            raise bound.refusal("did not observe it")

    def needs(self, name: str) -> set[str]:
        """The parameters on which a site's distribution, or a recorded quantity, depends."""
        return (self.sites[name].snapshot if name in self.sites else self.records[name]).needs

    def run(
        self,
        names: Collection[str],
        given: Mapping[str, Tensor],
        shape: tuple[int, int],
        target: Target,
        seed: int,
    ) -> dict[str, Tensor]:
        """Draws of `names`, each with `shape` as its (chain, draw).

        A parameter that is also `given` keeps those values at the start of each axis. Only the rest are drawn.
        """
        snapshots = {name: self.sites[name].snapshot if name in self.sites else self.records[name] for name in names}
        stages = self._stages(names)
        functions = [
            self.replay.function([leaf for name in stage for leaf in snapshots[name].leaves], target)
            for stage in stages
        ]
        kinds = {
            name: (self.sites[name].shape, self.replay.dtype)
            if name in self.sites
            else (tuple(snapshot.shapes[0]), snapshot.leaves[0].dtype)
            for name, snapshot in snapshots.items()
        }
        results = ResultBuffer(shape, kinds, target)
        with torch_settings(self.replay.dtype), torch.no_grad(), seeded(derived_seed(seed), target.device):
            for chunk in results.chunks(sum(each.row_values for each in functions)):
                count = chunk.stop - chunk.start
                old = {name: chunk_of(draws, chunk, target.device) for name, draws in given.items()}
                values = {name: rows for name, rows in old.items() if name not in names}
                for stage, function in zip(stages, functions, strict=True):
                    leaves = iter(function(values, count))
                    for name in stage:
                        own = list(itertools.islice(leaves, len(snapshots[name].leaves)))
                        values[name] = draw(self.sites[name], own, count) if name in self.sites else own[0]
                        if name in old:
                            values[name] = values[name].contiguous()
                            values[name][tuple(map(slice, old[name].shape))] = old[name]
                results.put(chunk, values)
        return {name: self._finished(name, draws) for name, draws in results.whole().items()}

    def _stages(self, names: Collection[str]) -> list[list[str]]:
        """Groups of sites that depend only on earlier groups. One compiled function gives a group's arguments."""
        depths: dict[str, int] = {}
        for name in (name for name in self.parameters if name in names):
            depths[name] = max((depths.get(other, -1) + 1 for other in self.needs(name)), default=0)
        last = max(depths.values(), default=-1) + 1
        stages = [[name for name in names if depths.get(name, last) == depth] for depth in range(last + 1)]
        return list(filter(None, stages))

    def _finished(self, name: str, draws: Tensor) -> Tensor:
        if name in self.sites and (lost := int(draws.isnan().sum())):
            warn_here(
                f"{lost:,} of {draws.numel():,} values drawn for {name!r} are NaN: an argument of its distribution was "
                "blank, had overflowed or was out of range. Check the predictors, or use tighter priors."
            )
        # ArviZ plots integers only beside observed integers, which cannot have blanks.
        mask = getattr(self.replay.run.observations.get(name), "mask", None)
        is_whole = mask is None or self.replay.run.tracer.is_traced(mask) or mask.all()
        return as_counts(draws) if name in self.sites and self.sites[name].is_discrete and is_whole else draws

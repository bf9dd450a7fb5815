"""The compiled log density that the approximations work on, with a count of its evaluations."""

import functools
import math
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from cobnut._compiler.program import Signature
from cobnut._density.batches import BatchFunction
from cobnut._density.density import density_of
from cobnut._density.generating import Generation
from cobnut._density.rows import RowKernel
from cobnut._density.traced import TracedModel
from cobnut._inference.approximate.undetached import undetached
from cobnut._inference.engines.settings import Settings, derived_seed
from cobnut._inference.run.choices import quickest_device
from cobnut._model.run import Run
from cobnut._model.running import ModelOrPath
from cobnut._model.terms import Term
from cobnut._runtime import parse_device
from cobnut._stan.paths import as_model

_TYPICAL_BATCH = 16


class Objective:
    """A model's log density in float64, and one stream of random numbers on its device. Nothing waits for the device.

    Attributes:
        gradients: the number of points so far at which the density and its gradient were evaluated.
        densities: likewise, for the density alone.
    """

    def __init__(
        self,
        model: ModelOrPath,
        data: Any,
        device: str | torch.device,
        seed: int,
        counted: Callable[[Run], Iterable[Term]] = lambda run: run.terms,
    ) -> None:
        self.started, self.seed = time.perf_counter(), seed
        self.traced = traced = TracedModel(undetached(as_model(model, seed)), data, torch.float64, counted)
        self.generation = Generation.of(traced.bound)
        traced.require_parameters()
        chosen = parse_device(device) or quickest_device(traced, Settings(_TYPICAL_BATCH, 0, 10, 0), "auto")
        self.density = density_of(traced, chosen, "auto", _TYPICAL_BATCH)
        self.dim, self.target, self.device = traced.dim, self.density._target, self.density.device
        self.generator = torch.Generator(self.device).manual_seed(derived_seed(seed, "approximate"))
        self.gradients = self.densities = 0
        self.compiled = time.perf_counter()

    def with_gradient(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The log density and its gradient. Where either is not finite, they are minus infinity and zero."""
        self.gradients += points.shape[:-1].numel()
        values, gradients = self.density.log_density_and_gradient(points)
        is_sound = values.isfinite() & gradients.isfinite().all(-1)
        return values.where(is_sound, -math.inf), gradients.where(is_sound[..., None], 0)

    def __call__(self, points: Tensor) -> Tensor:
        """The log density alone, or minus infinity where it is not finite."""
        self.densities += points.shape[:-1].numel()
        return self._without_gradient(points)[1][..., 0].nan_to_num(-math.inf, -math.inf, -math.inf)

    def noise(self, *shape: int) -> Tensor:
        """Standard normal draws, shaped `(*shape, dim)`."""
        return torch.randn(*shape, self.dim, generator=self.generator, dtype=torch.float64, device=self.device)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, dtype=torch.float64, device=self.device)

    def largest_in(self, sizes: Tensor) -> str:
        """The parameter that holds the largest of `sizes`, which has one element a coordinate."""
        blocks = self.density.layout.views(self.density.layout.pack(sizes))
        return max((name for name in blocks if blocks[name].numel()), key=lambda name: blocks[name].max().item())

    @functools.cached_property
    def _without_gradient(self) -> RowKernel | BatchFunction:
        compiled = RowKernel if self.density.engine == "fused" else BatchFunction
        assert self.traced.log_density.returns is not None
        return compiled(self.traced, Signature([self.traced.log_density.returns]), self.target)

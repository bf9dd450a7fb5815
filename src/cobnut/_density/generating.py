"""Computes what a program generates from its parameters, such as Stan's generated quantities, for all draws."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping

import torch
from torch import Tensor

from cobnut._compiler.program import Signature
from cobnut._compiler.tracing.trace import Tracer
from cobnut._density.batches import BatchFunction
from cobnut._density.compilable import Compilable
from cobnut._density.draws import ResultBuffer, chunk_of, seeded
from cobnut._model.dimensions import Shape
from cobnut._model.origins import Origin
from cobnut._model.programs import Generator
from cobnut._model.running import BoundModel, torch_settings
from cobnut._runtime import Target, open_target
from cobnut._support.torch_internals import untraced

_CHUNK_VALUES = {"cpu": 2**25, "cuda": 2**28}  # Fixed, so that draws do not depend on how much memory is free.

NO_INTEGER = -(2**31)
"""An integer of a draw that has failed, whose reals are NaN. It is Stan's mark of one that has no value."""


class _Compiled(Compilable):
    """A function of one draw's tensors, as a kernel for any number of draws."""

    def __init__(self, bound: BoundModel, function: Callable[..., Tensor], first: list[Tensor], target: Target) -> None:
        tracer = Tracer()
        self.bound, self.dtype, self.graph = bound, bound.dtype, tracer.graph
        with tracer:
            with untraced():
                inputs = [tracer.input(each.cpu(), Origin("parameter", "")).requires_grad_(False) for each in first]
            result = function(*inputs)
        self._shape, self._function = result.shape, BatchFunction(self, Signature([tracer.view(result)]), target)

    def __call__(self, *tensors: Tensor) -> Tensor:
        rows = torch.cat([each.reshape(len(each), each[0].numel()) for each in tensors], 1)
        return self._function(rows)[1].view(len(rows), *self._shape)


class Generation:
    def __init__(self, bound: BoundModel, with_transformed: bool = False) -> None:
        """It finds the program's mistakes at once, before any sampling."""
        assert bound.program
        self._bound, self._compiled = bound, dict[Hashable, _Compiled]()
        self.generator: Generator = bound.program.generator(bound.entries, with_transformed)
        self.kinds: dict[str, tuple[Shape, torch.dtype]] = {
            name: (shape, torch.int64 if is_integer else bound.dtype)
            for name, (shape, is_integer) in self.generator.kinds.items()
        }

    @classmethod
    def of(cls, bound: BoundModel) -> "Generation | None":
        return cls(bound) if bound.program and bound.program.generates else None

    def wanted(self, keep: Collection[str] | None) -> list[str]:
        return [name for name in self.kinds if keep is None or name in keep]

    def collect(
        self, draws: Mapping[str, Tensor], shape: tuple[int, int], seed: int, device: torch.device, names: list[str]
    ) -> tuple[dict[str, Tensor], list[str]]:
        """Those results, each shaped (chain, draw, ...), and any warning."""
        results = ResultBuffer(shape, {name: self.kinds[name] for name in names}, open_target(device))
        warnings = self.run(draws, shape, seed, device, results.put) if names else []
        return results.whole(), warnings

    def run(
        self,
        draws: Mapping[str, Tensor],
        shape: tuple[int, int],
        seed: int,
        device: torch.device,
        put: Callable[[slice, dict[str, Tensor]], None],
    ) -> list[str]:
        """Gives `put` the results for each stretch of the flattened (chain, draw). Returns any warning."""
        target, total, failures = open_target(device), math.prod(shape), Counter[str]()
        step = max(1, _CHUNK_VALUES[device.type] // max(1, self.generator.row_values))

        def solve(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
            if (key := (function, target.name, *(each.shape[1:] for each in tensors))) not in self._compiled:
                self._compiled[key] = _Compiled(self._bound, function, [each[0] for each in tensors], target)
            return self._compiled[key](*tensors)

        with torch_settings(self._bound.dtype), torch.no_grad(), seeded(seed, target.device):
            for chunk in (slice(start, min(start + step, total)) for start in range(0, total, step)):
                count = chunk.stop - chunk.start
                given = {name: chunk_of(draws[name], chunk, target.device) for name in self.generator.parameters}
                values, checks = self.generator(given, count, target.device, solve)
                failed = torch.zeros(count, dtype=torch.bool, device=target.device)
                for message, flags in checks.items():
                    failures[message] += (flags.to(failed.device) & ~failed).sum()  # type: ignore[assignment]
                    failed |= flags.to(failed.device)
                put(
                    chunk,
                    {
                        name: _finished(each.to(failed.device), failed, self.kinds[name][1])
                        for name, each in values.items()
                    },
                )
        counts = Counter({message: int(count) for message, count in failures.items()})
        if not counts.total():
            return []
        return [
            f"The generated quantities have failed in {counts.total():,} of {total:,} draws. There they are NaN, or "
            f"{NO_INTEGER:,} if integers. The commonest cause: {counts.most_common(1)[0][0]}"
        ]


def _finished(values: Tensor, failed: Tensor, dtype: torch.dtype) -> Tensor:
    failed = failed.view(-1, *[1] * (values.dim() - 1))
    if dtype.is_floating_point:
        return torch.where(failed, math.nan, values).to(dtype)
    return torch.where(failed | ~values.isfinite(), NO_INTEGER, values).to(dtype)

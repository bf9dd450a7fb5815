"""Compiles a model as a function of its parameters' constrained values, and runs it for a chunk of draws at a time."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from cobnut._compiler.ir.graph import Call, View, needed_calls
from cobnut._compiler.program import Signature
from cobnut._compiler.tracing.trace import Tracer
from cobnut._data.data import Entry
from cobnut._density.batches import BatchFunction
from cobnut._density.compilable import Compilable
from cobnut._density.traced import probe
from cobnut._model.dimensions import Shape
from cobnut._model.layout import Layout
from cobnut._model.model import Model
from cobnut._model.origins import Origin
from cobnut._model.run import Reading, Run
from cobnut._model.running import BoundModel, ModelFunction, torch_settings
from cobnut._prediction.replay.snapshot import Leaf
from cobnut._runtime import Target, open_target, parse_device
from cobnut._runtime.host import Host
from cobnut._runtime.target import Kernel
from cobnut._support.source_lines import located, with_notes
from cobnut._support.torch_internals import untraced
from cobnut.constraints._interface import Transform


class WithoutOutcomes(BoundModel):
    """A model that gets None for an outcome that the data lack. If `outcomes` is None, any entry may be one."""

    def __init__(
        self,
        function: ModelFunction,
        data: Any,
        dtype: torch.dtype,
        frozen: Mapping[str, Any] | None = None,
        outcomes: Sequence[str] | None = None,
    ) -> None:
        self.outcomes = outcomes
        self.absent: list[str] = []
        super().__init__(function, data, dtype, frozen)

    def _absent(self, name: str) -> Entry:
        if self.outcomes is not None and name not in self.outcomes:
            return super()._absent(name)
        self.absent.append(name)
        return Entry(None)

    def refusal(self, cause: str) -> ValueError:
        names = ", ".join(map(repr, self.absent))
        return ValueError(
            f"The data lack {names}, so the model was given None, and {cause}. Only an outcome that goes straight to "
            "m.observe can be left out. Add the column (an outcome may be all blank), or test for None in the model."
        )


def torch_target(device: str | torch.device, default: str | torch.device) -> Target:
    """The target for `device`, or for `default` if that is "auto". It must be one that torch runs on."""
    chosen = parse_device(device) or parse_device(default)
    if not isinstance(chosen, torch.device):
        raise ValueError(f"device={device!r} cannot run PyTorch, which this needs. Use 'cpu' or 'cuda'.")
    return open_target(chosen)


def _read_constrained(bound: BoundModel, tracer: Tracer, name: str, shape: Shape, transform: Transform) -> Reading:
    with untraced():
        value = tracer.input(transform.forward(probe(shape, 0.5))[0], Origin("parameter", name))
        return Reading(value.requires_grad_(bound.differentiates))


class _UnoptimisedHost(Host):
    """For a kernel that runs once. Optimising an ODE's solver takes seconds, and would save milliseconds."""

    _PRAGMA = '#ifdef __clang__\n#pragma clang optimize off\n#else\n#pragma GCC optimize("O0")\n#endif\n'

    def load(self, source: str, name: str, lanes: int) -> Kernel:
        return super().load(self._PRAGMA + source, name, lanes)


class TracedRun(Compilable):
    """A traced run, any of whose tensors can be compiled as a function of the parameters."""

    def __init__(self, bound: BoundModel, run: Run) -> None:
        self.bound, self.dtype, self.run, self.graph = bound, bound.dtype, run, run.tracer.graph
        self._inputs = {
            origin.name: each
            for each in run.tracer.inputs
            for origin in run.tracer.origins(each)
            if origin.kind == "parameter"
        }
        self._layout = Layout(
            {name: each.shape for name, each in self._inputs.items()}, self.dtype, self.dtype.itemsize
        )

    def function(self, leaves: Sequence[Leaf], target: Target) -> "ChunkFunction":
        return ChunkFunction(self, self._layout, leaves, target)

    def true_values(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """A trace takes only the first step of a scan or an ODE, so the tensors that follow one are compiled."""
        tracer, values = self.run.tracer, [each.detach() for each in tensors]
        if not has_a_loop(self.graph.calls):
            return values
        views = {place: tracer.view(each) for place, each in enumerate(tensors) if tracer.is_traced(each)}
        leaves = {
            place: Leaf(view, values[place].dtype)
            for place, view in views.items()
            if values[place].numel() and has_a_loop(needed_calls(self.graph, [view]))
        }
        function = self.function(list(leaves.values()), _UnoptimisedHost())
        with torch.no_grad():
            for place, rows in zip(leaves, function(self._inputs, 1), strict=True):
                values[place] = rows[0]
        return values


def has_a_loop(calls: Sequence[Call]) -> bool:
    return any(call.name == "loop_end" for call in calls)


class Replay(TracedRun):
    """Traces the model with the constrained parameters, which are what a fit holds, as the graph's inputs."""

    def __init__(self, bound: BoundModel, make_model: Callable[[Run], Model] = Model) -> None:
        try:
            with torch_settings(bound.dtype):
                run = bound.run(functools.partial(_read_constrained, bound), make_model=make_model)
        except (AttributeError, TypeError, ValueError) as error:
            if isinstance(bound, WithoutOutcomes) and bound.absent and "None" in str(error):
                raise ValueError(f"{bound.refusal('failed')}\n{with_notes(error)}") from error
            raise
        super().__init__(bound, run)
        self.shapes = {name: run.variables[name].value.shape for name in run.free_shapes}

    def error(self, name: str, message: str) -> ValueError:
        return ValueError(located(message, self.run.lines[name]))


class ChunkFunction:
    """Computes `leaves` from the parameters, for `count` draws at once. Each tensor is `(count, ...)`."""

    def __init__(self, replay: TracedRun, inputs: Layout, leaves: Sequence[Leaf], target: Target) -> None:
        self._inputs, self._leaves, self._device = inputs, leaves, target.device
        views = {str(place): leaf.source for place, leaf in enumerate(leaves) if isinstance(leaf.source, View)}
        self._outputs = Layout({key: view.shape for key, view in views.items()}, replay.dtype, replay.dtype.itemsize)
        self._fixed = {
            str(place): leaf.source.to(target.device)
            for place, leaf in enumerate(leaves)
            if isinstance(leaf.source, Tensor)
        }
        self._compiled = BatchFunction(replay, Signature(list(views.values())), target) if views else None
        self.row_values = inputs.size + self._outputs.size + (self._compiled.row_bytes // 8 if self._compiled else 0)

    def __call__(self, parameters: Mapping[str, Tensor], count: int) -> list[Tensor]:
        found = {key: tensor.expand(count, *tensor.shape) for key, tensor in self._fixed.items()}
        if self._compiled:
            rows = torch.zeros(count, self._inputs.size, dtype=self._inputs.dtype, device=self._device)
            for name, view in self._inputs.views(rows).items():
                if name in parameters:
                    view.copy_(parameters[name])
            found |= self._outputs.views(self._compiled(rows)[1])
        return [found[str(place)].to(leaf.dtype) for place, leaf in enumerate(self._leaves)]

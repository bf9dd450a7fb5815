"""The tensors of one evaluation of a graph."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cobnut._compiler.tracing.readable import active_tracer
from cobnut._model.origins import Origin
from cobnut._stan.dataflow.boxes import Array
from cobnut._stan.dataflow.graph import Node
from cobnut._stan.dataflow.ops import Shape, as_real
from cobnut._support.source_lines import at_line
from cobnut._support.torch_internals import untraced

_FROM_DATA = Origin("constant", "Stan's data")


@dataclass
class Values:
    """Every tensor but a constant starts with the axes `lead`, such as one of draws."""

    read: Callable[..., Tensor]  # Gives an input, from its node and that node's arguments.
    lead: Shape = ()
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    solve: Callable[..., Tensor] | None = None  # Applies a solver's operation, to tensors that all start with `lead`.
    tensors: dict[Any, Tensor] = field(default_factory=dict)  # By node or by gather.
    constants: dict[int, Tensor] = field(default_factory=dict)

    def inner(self) -> "Values":
        """For one step of a recurrence."""
        return replace(self, tensors={})

    def constant(self, array: Array) -> Tensor:
        """The plan keeps `array` alive. One number is spelled out in a kernel's source, and more are its data."""
        if id(array) not in self.constants:
            tracer = active_tracer()
            with untraced() if tracer else contextlib.nullcontext():
                dtype = torch.get_default_dtype() if array.dtype == np.float64 else None
                tensor = torch.tensor(array, dtype=dtype, device=self.device)
                self.constants[id(array)] = tracer.data(tensor, _FROM_DATA) if tracer and array.size > 1 else tensor
        return self.constants[id(array)]

    def apply(self, node: Node, batch: Shape, args: Sequence[Tensor]) -> Tensor:
        whole = self.lead + batch
        if node.op.is_random:
            cores = (each.shape[len(node.batch) :] for each in node.args)
            args = [each.expand(whole + core) for each, core in zip(args, cores, strict=True)]
        with at_line(node.site.position and node.site.position.as_line()):
            if node.op.is_solver and self.solve:
                ranks = (len(batch) + rank for rank in node.op.ranks(len(args)))
                own = (as_real(x).expand(self.lead + x.shape[x.dim() - n :]) for x, n in zip(args, ranks, strict=True))
                result = self.solve(node.op, *own)
            else:
                result = node.op(*args)
        return result if result.shape == whole + node.core else result.expand(whole + node.core)

"""A model's compiled log density."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from cobnut.model.inverse import Inverse
from cobnut.model.layout import Layout
from cobnut.model.rows import RowKernel
from cobnut.model.running import ModelFunction
from cobnut.model.traced import TracedModel
from cobnut.runtime import Target, open_target, parse_device


def check_choice(argument: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{argument}={value!r} is not available. Choose one of {', '.join(map(repr, choices))}.")


def check_engine(engine: str) -> None:
    check_choice("engine", engine, ("auto", "fused"))


class Density:
    """A log density over unconstrained coordinates, with its constants and Jacobian. `cn.compile` makes one.

    A point `q` has shape `(..., dim)`: each parameter's coordinates, row-major, in the order of `layout.shapes`.
    """

    engine = "fused"

    def __init__(self, traced: TracedModel, target: Target) -> None:
        self._traced, self._target = traced, target
        self.dim, self.dtype, self.device = traced.dim, traced.dtype, target.device
        self.layout = Layout(traced.free_shapes, traced.dtype, target.alignment)
        program = traced.program({"compute": traced.log_density}, target.simd)
        self._gradient = RowKernel(program, target, self.dtype, self.dim, self.dim)

    def __repr__(self) -> str:
        return f"<Density of {self.dim} dimensions, {self.dtype} on {self.device}>"

    @property
    def source(self) -> str:
        """The whole kernel behind `log_density_and_gradient`, as C for this device."""
        return self._gradient.source

    def log_density_and_gradient(self, q: Tensor) -> tuple[Tensor, Tensor]:
        """Shapes `(...)` and `(..., dim)`, on the device, without waiting for it. Autograd does not follow them.

        Where the model is undefined the log density is NaN or minus infinity; nothing is raised.
        """
        return self._gradient(self._checked(q))

    def constrain(self, q: Tensor) -> dict[str, Tensor]:
        """Each parameter and recorded quantity, with the leading shape of `q`."""
        return self._traced.split(self._values(self._checked(q))[1], self._traced.shapes)

    def unconstrain(self, values: Mapping[str, Any]) -> Tensor:
        """The point at which the parameters take `values`. Other names are ignored."""
        if missing := [name for name in self.layout.shapes if name not in values]:
            raise ValueError(f"values lacks {', '.join(map(repr, missing))}. Give a value for every parameter.")
        return self._inverse("values", values)

    @functools.cached_property
    def _values(self) -> RowKernel:
        program = self._traced.program({"compute": self._traced.values(self._traced.shapes)}, self._target.simd)
        return RowKernel(program, self._target, self.dtype, self.dim, sum(map(math.prod, self._traced.shapes.values())))

    @functools.cached_property
    def _inverse(self) -> Inverse:
        return Inverse(self._traced, self._target)

    def _checked(self, q: Tensor) -> Tensor:
        wanted = f"a tensor of shape (..., {self.dim}) and dtype {self.dtype} on {self.device}"
        if not isinstance(q, Tensor):
            raise TypeError(f"q is a {type(q).__name__}. Give {wanted}.")
        if q.shape[-1:] != (self.dim,) or q.dtype != self.dtype or q.device != self.device:
            raise ValueError(f"q has shape {tuple(q.shape)} and dtype {q.dtype} on {q.device}. Give {wanted}.")
        return q


def compile(
    model: ModelFunction,
    data: Any = None,
    *,
    device: str | torch.device = "auto",
    dtype: torch.dtype = torch.float64,
    engine: str = "auto",
) -> Density:
    """Compiles the model's log density and gradient. `device="auto"` takes a GPU if there is one."""
    check_engine(engine)
    chosen = parse_device(device) or parse_device("cuda" if torch.cuda.is_available() else "cpu")
    assert chosen is not None
    return Density(TracedModel(model, data, dtype), open_target(chosen))

"""A model's compiled log density."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from cobnut._compiler.lowering.lower import CannotFuse
from cobnut._density.batches import BatchFunction
from cobnut._density.engines import candidates, check_engine, check_precision, quickest
from cobnut._density.failures import explain_failure
from cobnut._density.inverse import Inverse
from cobnut._density.rows import RowKernel
from cobnut._density.traced import TracedModel, probe
from cobnut._model.layout import Layout
from cobnut._model.running import ModelOrPath
from cobnut._runtime import Device, Target, open_target, opencl, parse_device

_TYPICAL_BATCH = 64


class Density:
    """A log density over unconstrained coordinates, with its constants and Jacobian. `cn.compile` makes one.

    A point `q` has shape `(..., dim)`: each parameter's coordinates, row-major, in the order of `layout.shapes`.

    Attributes:
        dim, dtype, device: what a point must have. On OpenCL `device` is the CPU, where tensors go in and come out.
        layout: each parameter's block in an aligned buffer.
        engine: "fused" or "batched".
        queue: the pyopencl queue on OpenCL, and otherwise None.
    """

    def __init__(self, traced: TracedModel, target: Target, engine: str) -> None:
        self._traced, self._target, self.engine = traced, target, engine
        self.dim, self.dtype, self.device = traced.dim, traced.dtype, target.device
        self.layout = Layout(traced.free_shapes, traced.dtype, target.alignment)
        self.queue = target.queue if isinstance(target, opencl.OpenCL) else None
        self._compiled = RowKernel if engine == "fused" else BatchFunction
        self._padded = (engine == "batched" and not target.simd) or self.queue is not None
        signature = traced.in_layout(traced.log_density, self.layout, True) if self._padded else traced.log_density
        self._gradient = self._compiled(traced, signature, target)

    def __repr__(self) -> str:
        return f"<Density of {self.dim} dimensions, {self.dtype} on {self._target.name}>"

    @property
    def source(self) -> str:
        """The kernels behind `log_density_and_gradient`, as C for this device."""
        return self._gradient.source

    def log_density_and_gradient(self, q: Tensor) -> tuple[Tensor, Tensor]:
        """Shapes `(...)` and `(..., dim)`, on the device, without waiting for it. Autograd does not follow them.

        Where the model is undefined the log density is NaN or minus infinity; nothing is raised.

        On OpenCL `q` may also be a pyopencl array `(..., layout.size)`. Both results are then such arrays, and the
        gradient stays on the device in the same layout.
        """
        if self.queue is not None and isinstance(self._gradient, RowKernel) and opencl.is_array(q):
            return self._gradient.on_device(self._checked_array(q))
        if not self._padded:
            return self._gradient(self._checked(q))
        value, gradient = self._gradient(self.layout.pack(self._checked(q).detach()))
        return value, self.layout.unpack(gradient)

    def constrain(self, q: Tensor) -> dict[str, Tensor]:
        """Each parameter and recorded quantity, with the leading shape of `q`."""
        return self._traced.split(self._values(self._checked(q))[1], self._traced.shapes)

    def unconstrain(self, values: Mapping[str, Any]) -> Tensor:
        """The point at which the parameters take `values`. Other names are ignored."""
        if missing := [name for name in self.layout.shapes if name not in values]:
            raise ValueError(f"values lacks {', '.join(map(repr, missing))}. Give a value for every parameter.")
        return self._inverse("values", values)

    @functools.cached_property
    def _values(self) -> RowKernel | BatchFunction:
        return self._compiled(self._traced, self._traced.values(self._traced.shapes), self._target)

    @functools.cached_property
    def _inverse(self) -> Inverse:
        return Inverse(self._traced, self._target)

    def _checked_array(self, q: Any) -> Any:
        self.layout._check_array(q)
        if q.context != self.queue.context or q.offset:  # type: ignore[union-attr]
            raise ValueError("q is part of another array, or belongs to another context. Make it on density.queue.")
        return q

    def _checked(self, q: Tensor) -> Tensor:
        if isinstance(q, Tensor) and q.shape[-1:] == (self.dim,) and q.dtype == self.dtype and q.device == self.device:
            return q
        wanted = f"a tensor of shape (..., {self.dim}) and dtype {self.dtype} on {self.device}"
        if not isinstance(q, Tensor):
            raise TypeError(f"q is a {type(q).__name__}. Give {wanted}.")
        raise ValueError(f"q has shape {tuple(q.shape)} and dtype {q.dtype} on {q.device}. Give {wanted}.")


def compile(
    model: ModelOrPath,
    data: Any = None,
    *,
    device: str | torch.device = "auto",
    dtype: torch.dtype = torch.float64,
    engine: str = "auto",
) -> Density:
    """Compiles the model's log density and gradient. `device="auto"` takes a GPU if there is one."""
    chosen = parse_device(device) or parse_device("cuda" if torch.cuda.is_available() else "cpu")
    assert chosen is not None
    check_engine(engine, chosen)
    traced = TracedModel(model, data, dtype)
    density = density_of(traced, chosen, engine, _TYPICAL_BATCH)
    if traced.integers_may_outgrow:  # Only running the loop can tell.
        point = probe((traced.dim,), 0.5).to(density.device, dtype)
        if density.log_density_and_gradient(point)[0].isnan():
            explain_failure(traced, point)
    return density


def density_of(traced: TracedModel, device: Device, engine: str, batch: int) -> Density:
    target = open_target(device)
    check_precision(target, traced.dtype)
    try:
        return Density(traced, target, quickest(traced, engine, device, batch))
    except CannotFuse:
        if len(candidates(traced, engine, device)) == 1:
            raise
        return Density(traced, target, "batched")

"""From parameters' values, by name, to unconstrained coordinates."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cobnut._compiler.lowering.lower import CannotFuse
from cobnut._density.batches import BatchFunction
from cobnut._density.rows import RowKernel
from cobnut._density.traced import TracedModel
from cobnut._model.layout import Layout
from cobnut._model.origins import where_in
from cobnut._runtime import Target
from cobnut.constraints._supports import factorise


def _factor(matrix: Tensor) -> Tensor:
    factor, exists = factorise(matrix)
    return torch.where(exists[..., None, None], factor, math.nan)


class Inverse:
    def __init__(self, traced: TracedModel, target: Target) -> None:
        self._traced, self._device = traced, target.device
        self._shapes = {name: traced.shapes[name] for name in traced.free_shapes}
        signature, graph = traced.inverse()
        self._kernel: RowKernel | BatchFunction
        try:
            self._kernel = RowKernel(traced, signature, target, graph)
        except CannotFuse:
            self._kernel = BatchFunction(traced, signature, target, graph)

    def __call__(self, argument: str, values: Mapping[str, Any]) -> Tensor:
        """Coordinates `(..., dim)`; NaN for the parameters that `values` leaves out."""
        given = {name: self._as_tensor(argument, name, values[name]) for name in self._shapes if name in values}
        batches = {name: tuple(value.shape[: value.dim() - len(self._shapes[name])]) for name, value in given.items()}
        try:
            batch = np.broadcast_shapes(*batches.values())
        except ValueError:
            raise ValueError(
                f"The entries of {argument} have different leading shapes, {batches}. Make them agree."
            ) from None
        dtype = self._traced.dtype
        layout = Layout(self._shapes, dtype, dtype.itemsize)
        rows = torch.full((*batch, layout.size), math.nan, dtype=dtype, device=self._device)
        for name, view in layout.views(rows).items():
            if name in given:
                view.copy_(_factor(given[name]) if name in self._traced.factored else given[name])
        q = self._kernel(rows)[1]
        for name, view in Layout(self._traced.free_shapes, dtype, dtype.itemsize).views(q).items():
            if name in given and (bad := ~view.isfinite()).any():
                is_partial = len(given) < len(self._shapes)
                others = " If its bounds depend on other parameters, give those too." if is_partial else ""
                raise ValueError(
                    f"{argument}[{name!r}] is not strictly inside the parameter's support{where_in(bad)}. "
                    f"Give finite values that meet its constraint.{others}"
                )
        return q

    def _as_tensor(self, argument: str, name: str, value: Any) -> Tensor:
        tensor, shape = torch.as_tensor(value, dtype=self._traced.dtype).detach(), self._shapes[name]
        if not tensor.dim():
            return tensor.expand(shape)
        if tensor.dim() < len(shape) or tensor.shape[tensor.dim() - len(shape) :] != shape:
            raise ValueError(
                f"{argument}[{name!r}] has shape {tuple(tensor.shape)}. It must end in the parameter's shape, {shape}."
            )
        return tensor

"""A covariance, given as itself, as a precision or as a Cholesky factor, with no wait for the device."""

import math
from typing import Any

import torch
from torch import Tensor

from cobnut._compiler.tracing.factors import note_factor
from cobnut._operators.strided import computing_dtype
from cobnut.distributions._base.arguments import as_tensors, exactly_one
from cobnut.distributions._base.continuous import Continuous


def cholesky(matrix: Tensor) -> Tensor:
    """NaN where the matrix is not positive definite. Half types are factorised in float32."""
    factor, failed_at = torch.linalg.cholesky_ex(matrix.to(computing_dtype(matrix.dtype)))
    return torch.where((failed_at == 0)[..., None, None], factor, math.nan)


class ByCovariance(Continuous):
    _unbroadcasted_scale_tril: Tensor
    _unbroadcasted_covariance: Tensor | None  # None unless the user gave `covariance_matrix`.

    def _declare_covariance(
        self,
        first: dict[str, Any],
        matrices: tuple[Tensor | None, Tensor | None, Tensor | None],
        validate_args: bool | None,
    ) -> dict[str, Tensor]:
        """`first` holds the family's other arguments. With a `loc` its events are vectors, and otherwise matrices.

        Returns the tensors before broadcasting.
        """
        family = type(self).__name__
        choices = dict(zip(("covariance_matrix", "precision_matrix", "scale_tril"), matrices, strict=True))
        exactly_one(family, **choices)
        name, matrix = next(iter(as_tensors(family, choices).items()))
        if matrix.dim() < 2 or matrix.shape[-1] != matrix.shape[-2]:
            raise ValueError(f"{family}: {name} has shape {tuple(matrix.shape)}. Give square matrices.")
        event_shape = matrix.shape[-1:] if "loc" in first else matrix.shape[-2:]
        given = self._declare(first | choices, validate_args, event_dims={"loc": 1, name: 2}, event_shape=event_shape)
        if "loc" in first and given["loc"].shape[-1:] != event_shape:
            raise ValueError(
                f"{family}: loc has shape {tuple(given['loc'].shape)}, and {name} has size {event_shape[0]}. "
                "Make them agree."
            )
        matrix = given[name]
        self._unbroadcasted_covariance = matrix if name == "covariance_matrix" else None
        if name == "precision_matrix":
            # With both axes reversed, the Cholesky factor of a precision gives the inverse of the covariance's factor.
            inverse = cholesky(matrix.flip(-2, -1)).flip(-2, -1).mT
            identity = torch.eye(matrix.shape[-1], dtype=inverse.dtype, device=inverse.device)
            matrix = torch.linalg.solve_triangular(inverse, identity, upper=False)
        elif name == "covariance_matrix":
            note_factor(matrix := cholesky(matrix), given[name])
        self._unbroadcasted_scale_tril = matrix.to(self._dtype)
        return given

"""The log marginal likelihood, with gradients derived by hand. Those of `eigh` divide by gaps between eigenvalues.

For a covariance Σ and a = inv(Σ) y, the gradient in Σ is (a aᵀ - inv(Σ)) / 2. Each of K, B and D gets a partial trace
of that, which is cheap after the rotation of _system.py.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cobnut._operators.define import Derivatives, define
from cobnut.gp._system import Spectrum, System, spectrum, task_spectrum


def log_marginal_likelihood(
    data_covariance: Tensor, task_covariance: Tensor, noise: Tensor | float, y: Tensor, *, mean: Tensor | float = 0.0
) -> Tensor:
    """The log density of `y`, of shape (..., n, tasks), when Cov(y[i, a], y[j, b]) is K[i, j] B[a, b] plus noise.

    `data_covariance` is K, (..., n, n), and `task_covariance` is B, (..., tasks, tasks). Both are symmetric. `noise`
    holds the tasks' noise variances, (..., tasks), and `mean` broadcasts to `y`. Batch axes broadcast. A NaN in `y` is
    marginalised. A noise or a whole covariance that is not positive gives NaN for its member of the batch.
    """
    noise = noise if isinstance(noise, Tensor) else y.new_full((), noise, dtype=torch.float64)
    noise = noise.expand(*noise.shape[:-1], *y.shape[-1:]) if noise.shape[-1:] in ((), (1,)) else noise
    _check_shapes(data_covariance, task_covariance, noise, y, mean)
    dtype = functools.reduce(torch.promote_types, (data_covariance.dtype, task_covariance.dtype, y.dtype))
    missing, data_covariance = y.isnan(), data_covariance.double()
    residuals = torch.where(missing, 0.0, y.double() - mean)
    arguments = data_covariance, task_covariance.double(), noise.double(), residuals, missing
    return from_spectrum(spectrum(data_covariance), *arguments).to(torch.promote_types(dtype, torch.float32))


def _check_shapes(points: Tensor, tasks: Tensor, noise: Tensor, y: Tensor, mean: Tensor | float) -> None:
    if y.dim() < 2:
        raise ValueError(f"log_marginal_likelihood: y has shape {tuple(y.shape)}. Give (..., n, tasks).")
    n, t = y.shape[-2:]
    shapes = {"data_covariance": (points, (n, n)), "task_covariance": (tasks, (t, t)), "noise": (noise, (t,))}
    if isinstance(mean, Tensor):
        ends = zip(reversed(mean.shape), (t, n), strict=False)
        shapes["mean"] = mean, tuple(1 if size == 1 else wanted for size, wanted in ends)[::-1]
    for name, (tensor, end) in shapes.items():
        if end and tensor.shape[-len(end) :] != end:
            raise ValueError(
                f"log_marginal_likelihood: {name} has shape {tuple(tensor.shape)}, and y has {n} points of {t} tasks. "
                f"Give a shape that ends in {end}."
            )


def from_spectrum(points: Spectrum, k: Tensor, b: Tensor, noise: Tensor, residuals: Tensor, missing: Tensor) -> Tensor:
    """For float64 tensors that fit each other, `points` being the spectrum of `k`. Missing residuals are zero."""
    tensors: tuple[Tensor, ...] = k, b, noise, residuals, missing, *points, *task_spectrum(b, noise)
    event_dims = 2, 2, 1, 2, 2, 1, 2, 1, 2
    batches = [each.shape[:-event_dim] for each, event_dim in zip(tensors, event_dims, strict=True)]
    if any(batches):
        batch = torch.broadcast_shapes(*batches)
        tensors = tuple(
            each.expand(batch + each.shape[-event_dim:]) for each, event_dim in zip(tensors, event_dims, strict=True)
        )
    return _log_likelihood(*tensors)


def _by_mask(compute: Callable[..., tuple[Any, ...]], *tensors: Tensor) -> tuple[Any, ...]:
    """`compute(system, noise)` for the operation's tensors: at once if the batch shares its mask, or else in turn."""
    _, _, noise, residuals, missing, *spectra = tensors
    if missing.dim() > 2:
        masks = missing.flatten(0, -3)
        if (masks != masks[:1]).any():
            members = [_by_mask(compute, *member) for member in zip(*tensors, strict=True)]
            return tuple(None if parts[0] is None else torch.stack(parts) for parts in zip(*members, strict=True))
        missing = masks[:1].any(0)
    return compute(System(Spectrum(*spectra[:2]), Spectrum(*spectra[2:]), residuals, missing), noise)


def _gradients(wanted: Sequence[bool], system: System, _: Tensor) -> tuple[Any, ...]:
    (s, u), (lam, w), precisions = system.points, system.tasks, system.precisions
    # The gradient in K is the costly one, and most steps of a fit keep K fixed and do not need it.
    of_k = (-(precisions * lam.unsqueeze(-2)).sum(-1)).diag_embed() if wanted[0] else None
    of_b, of_d = (-(precisions * s.unsqueeze(-1)).sum(-2)).diag_embed(), (-precisions.sum(-2)).diag_embed()
    for stack in itertools.chain([system.solution.unsqueeze(-3)], system.corrections()):
        if of_k is not None:
            side_by_side = stack.movedim(-3, -2)
            of_k += (side_by_side * lam[..., None, None, :]).flatten(-2) @ side_by_side.flatten(-2).mT
        end_to_end = stack.flatten(-3, -2).mT
        of_b += end_to_end @ (stack * s[..., None, :, None]).flatten(-3, -2)
        of_d += end_to_end @ end_to_end.mT
    if of_k is not None:
        of_k = u @ of_k.mul_(0.5)
        of_k = of_k @ u.mT
    return of_k, w @ of_b @ w.mT / 2, (w @ of_d * w).sum(-1) / 2, -(u @ system.solution @ w.mT)


def _fake_gradients(wanted: Sequence[bool], *tensors: Tensor) -> tuple[Any, ...]:
    of_k, *others = (each.new_empty(each.shape) for each in tensors[:4])
    return of_k if wanted[0] else None, *others


_TENSORS = ", ".join(f"Tensor {name}" for name in ("k", "b", "noise", "residuals", "missing", "s", "u", "lam", "w"))
_gradient_operation = define(
    f"kronecker_likelihood_gradient(bool[1] wanted, {_TENSORS}) -> (Tensor, Tensor, Tensor, Tensor)",
    lambda wanted, *tensors: _by_mask(functools.partial(_gradients, wanted), *tensors),
    _fake_gradients,
)


def _backward(grad: Tensor, wanted: Sequence[bool], *tensors: Tensor) -> list[Tensor | None]:
    return [
        each * grad.reshape(*grad.shape, *[1] * (each.dim() - grad.dim())) if wants else None
        for each, wants in zip(_gradient_operation(wanted[:1], *tensors), wanted, strict=False)
    ]


def _jvp(tangents: Sequence[Tensor | None], *tensors: Tensor) -> Tensor:
    pairs = zip(_gradient_operation([tangents[0] is not None], *tensors), tangents, strict=False)
    batch_ndim = tensors[0].dim() - 2
    terms = [(each * tangent).flatten(batch_ndim).sum(-1) for each, tangent in pairs if tangent is not None]
    return functools.reduce(torch.add, terms)


_log_likelihood = define(
    f"kronecker_likelihood({_TENSORS}) -> Tensor",
    lambda *tensors: _by_mask(lambda system, noise: (system.log_density(noise),), *tensors)[0],
    lambda k, *_: k.new_empty(k.shape[:-2]),
    Derivatives(_backward, _jvp),
)

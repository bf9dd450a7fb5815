"""Loader's form of the Poisson log mass (see _special/stirling.py), from which those of other counts are made.

It takes over a hundred of torch's operations. A compiled model fuses them; elsewhere one kernel replaces them.
"""

import math

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from cobnut._operators.define import by_partials
from cobnut._operators.pointwise import define_pointwise
from cobnut._operators.strided import has_kernels
from cobnut._special.stirling import LOG_ROOT_TWO_PI, deviance, stirling_remainder
from cobnut._special.tails import kernel_with_tails
from cobnut._support.torch_internals import tracer_is_active, transforms_are_active

KERNEL = kernel_with_tails("distributions/_discrete/saddle_point.h", "poisson_mass_element")


def poisson_mass(count: Tensor, mean: Tensor, log_mean: Tensor, gap: Tensor) -> Tensor:
    """The log mass of any count >= 0, whole or not. `gap` is count - mean, to all the digits that are known."""
    if _uses_kernel(gap):
        return _poisson_mass(*torch.broadcast_tensors(count, log_mean, gap))
    return poisson_peak(count) - deviance(count, mean, gap, log_mean)


def poisson_peak(count: Tensor) -> Tensor:
    """The log mass of a count that equals the mean."""
    if _uses_kernel(count):
        zero = count.new_zeros(()).expand(count.shape)
        return _poisson_mass(count, zero, zero)  # With no gap, the mean's logarithm is not read.
    positive = torch.where(count == 0, 1.0, count)
    return torch.where(count == 0, 0.0, -LOG_ROOT_TWO_PI - 0.5 * positive.log() - stirling_remainder(positive))


def _uses_kernel(tensor: Tensor) -> bool:
    if not has_kernels(tensor.device) or tracer_is_active():
        return False
    # Outside `torch.func`, a kernel would drop a forward tangent.
    return torch.compiler.is_compiling() or transforms_are_active() or unpack_dual(tensor).tangent is None


def _is_near(count: Tensor, gap: Tensor) -> Tensor:
    """Whether the count is near its mean. There the mass is differentiated through the count and the gap alone.

    Going through `log_mean` as well would give large derivatives that cancel.
    """
    return gap.abs() < 0.5 * count


def _peak_slope(count: Tensor) -> Tensor:
    """log(count) - digamma(count + 1), by DLMF 5.11.2 where they cancel."""
    large = count > 100
    inverse, small = torch.where(large, count, 1.0).reciprocal(), torch.where(large, 1.0, count)
    series = inverse * (inverse * (1 / 12 - inverse.square() / 120) - 0.5)
    return torch.where(large, series, small.log() - (small + 1).digamma())


def _in_count(count: Tensor, log_mean: Tensor, gap: Tensor) -> Tensor:
    near, positive = _is_near(count, gap), torch.where(count == 0, 1.0, count)
    share = torch.where(near, gap, 0.0) / positive
    slope = _peak_slope(positive) + torch.where(
        near, (-share).log1p() + share / (1 - share), log_mean - positive.log() - 1
    )
    return torch.where((count == 0) | (log_mean.abs() == math.inf), 0.0, slope)


def _in_log_mean(count: Tensor, log_mean: Tensor, gap: Tensor) -> Tensor:
    return torch.where(_is_near(count, gap), 0.0, count)


def _in_gap(count: Tensor, log_mean: Tensor, gap: Tensor) -> Tensor:
    near = _is_near(count, gap)
    return torch.where(near, gap, 1.0) / torch.where(near, gap - count, 1.0)


_poisson_mass = define_pointwise(
    "poisson_mass(Tensor count, Tensor log_mean, Tensor gap) -> Tensor",
    KERNEL,
    torch.float64,
    by_partials(_in_count, _in_log_mean, _in_gap),
)

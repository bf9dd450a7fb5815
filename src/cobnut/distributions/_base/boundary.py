"""Gradients at the closed end of an argument's range, such as a rate of 0 or a probability of 1.

The formulas pass through the logarithm of zero there, and lose the slope. So the value is taken at the end, and the
gradient from just inside it. Where the value is minus infinity, the slope in that argument is made infinite.
"""

import torch
from torch import Tensor

from cobnut._compiler.tracing.readable import known_false
from cobnut._support.torch_internals import transforms_are_active


def needs_boundary_gradient(argument: Tensor, ends: tuple[float, ...]) -> bool:
    """Whether `argument` is being differentiated, and may equal one of `ends`."""
    is_differentiated = argument.requires_grad and torch.is_grad_enabled()
    if not is_differentiated and (torch.compiler.is_compiling() or not transforms_are_active()):
        return False
    return not all(known_false(argument == end) for end in ends)


def moved_inside(argument: Tensor, ends: tuple[float, ...], is_steep: Tensor) -> Tensor:
    """`argument`, a rounding error away from the `ends`, 0 or 1. `is_steep` belongs to its leading axes."""
    limits = torch.finfo(argument.dtype)
    is_steep = is_steep.reshape(is_steep.shape + (1,) * (argument.dim() - is_steep.dim()))
    # Two finite factors overflow any gradient but zero, which one infinite factor would turn into NaN.
    factor = torch.where(is_steep, argument.new_full((), limits.max), 1.0)
    change = (argument - argument.detach()) * factor * factor
    for end in ends:
        argument = torch.where(argument == end, change + (1 - limits.eps if end else limits.eps**2), argument)
    return argument

"""Gradients where an argument is on the boundary of its range, such as a rate of 0 or a probability of 1.

There the formulas take the logarithm of zero, and autograd gives a wrong gradient. So `Family` takes the value on the
boundary, and the gradient from just inside it. Where the value is minus infinity, the gradient in that argument is made
infinite.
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


def moved_off_boundary(argument: Tensor, ends: tuple[float, ...], is_steep: Tensor) -> Tensor:
    """`argument`, with each element that equals one of `ends`, 0 or 1, moved inside by a rounding error.

    Where `is_steep`, which lines up with the leading axes of `argument`, such an element's gradient is made infinite.
    """
    limits = torch.finfo(argument.dtype)
    is_steep = is_steep.reshape(is_steep.shape + (1,) * (argument.dim() - is_steep.dim()))
    # Two huge factors make every gradient infinite but leave zero as zero. One infinite factor would turn zero into
    # NaN.
    factor = torch.where(is_steep, argument.new_full((), limits.max), 1.0)
    change = (argument - argument.detach()) * factor * factor
    for end in ends:
        argument = torch.where(argument == end, change + (1 - limits.eps if end else limits.eps**2), argument)
    return argument

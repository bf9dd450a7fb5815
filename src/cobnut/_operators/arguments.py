"""The checks of an operation's arguments that need no values: their types, devices and shapes."""

import functools
import numbers

import torch
from torch import Tensor

from cobnut._operators.strided import computing_dtype

Number = Tensor | float


def broadcast(operation: str, arguments: dict[str, Number]) -> tuple[torch.dtype, list[Tensor]]:
    """The floating-point dtype of the result, and views of the arguments with one shape, on one device.

    As in torch, a Python number or a CPU scalar joins any device, and a scalar does not widen the result.
    """
    if len(arguments) == 1:
        (only,) = arguments.values()
        if isinstance(only, Tensor) and only.is_floating_point():
            return only.dtype, [only]
    for name, value in arguments.items():
        if value.is_complex() if isinstance(value, Tensor) else not isinstance(value, numbers.Real):
            kind = value.dtype if isinstance(value, Tensor) else type(value).__name__
            raise TypeError(f"{operation}: {name} is of type {kind}. Give a real tensor or a number.")
    given = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    floating = [each for each in given.values() if each.is_floating_point()]
    deciding = [each.dtype for each in floating if each.dim()] or [each.dtype for each in floating]
    dtype = functools.reduce(torch.promote_types, deciding) if deciding else torch.get_default_dtype()
    device = _device(operation, given)
    tensors = [
        _moved(value, device)
        if isinstance(value, Tensor)
        else torch.full((), value + 0.0, dtype=computing_dtype(dtype), device=device)
        for value in arguments.values()
    ]
    if all(each.shape == tensors[0].shape for each in tensors):
        return dtype, tensors
    try:
        return dtype, list(torch.broadcast_tensors(*tensors))
    except RuntimeError:
        shapes = " and ".join(f"{name} has shape {tuple(each.shape)}" for name, each in given.items())
        raise ValueError(f"{operation}: {shapes}. Give shapes that broadcast.") from None


def broadcast_floating(operation: str, arguments: dict[str, Number]) -> list[Tensor]:
    """`broadcast`, with every argument in the result's dtype."""
    dtype, tensors = broadcast(operation, arguments)
    return [each if each.dtype == dtype else each.to(dtype) for each in tensors]


def _device(operation: str, tensors: dict[str, Tensor]) -> torch.device | None:
    devices = [each.device for each in tensors.values() if each.dim() or not each.is_cpu]
    if any(each != devices[0] for each in devices):
        places = " and ".join(f"{name} is on {each.device}" for name, each in tensors.items())
        raise ValueError(f"{operation}: {places}. Move them to one device.")
    if devices:
        return devices[0]
    return torch.device("cpu") if tensors else None


def _moved(tensor: Tensor, device: torch.device | None) -> Tensor:
    return tensor if tensor.device == device else tensor.to(device, non_blocking=True)

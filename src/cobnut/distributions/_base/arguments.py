"""Brings the arguments of a family to one dtype and device, without waiting for that device."""

import numbers
from typing import Any

import torch
from torch import Tensor

Parameter = Tensor | float


def moved(value: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`value` in `dtype`, and on `device` if it is a CPU scalar. Any other tensor stays where it is.

    The scalar is added to a zero on the device, which passes it as a kernel's argument. A copy would wait for the GPU.
    """
    if value.device != device and value.device.type == "cpu" and not value.dim():
        return torch.zeros((), dtype=dtype, device=device) + value
    return value if value.dtype == dtype else value.to(dtype)


def as_tensors(family: str, arguments: dict[str, Any], other: Tensor | None = None) -> dict[str, Tensor]:
    """The arguments other than None, in the widest floating dtype among them and `other`. Shapes are kept.

    torch gives a number the dtype of the first tensor beside it, so `Gamma(counts, 1.5)` would get rate 1.
    """
    given = {name: value for name, value in arguments.items() if value is not None}
    for name, value in given.items():
        if value.is_complex() if isinstance(value, Tensor) else not isinstance(value, numbers.Real):
            raise ValueError(f"{family}: {name} is {value!r:.60}. Give a real tensor or a number.")
    tensors = [each for each in (*given.values(), other) if isinstance(each, Tensor)]
    dtype, device = _common_dtype(tensors), _common_device(family, tensors)
    return {
        name: moved(value, dtype, device or value.device)
        if isinstance(value, Tensor)
        else torch.full((), float(value), dtype=dtype, device=device)
        for name, value in given.items()
    }


def _common_dtype(tensors: list[Tensor]) -> torch.dtype:
    dtype = None
    for each in tensors:
        if each.is_floating_point():
            dtype = each.dtype if dtype is None else torch.promote_types(dtype, each.dtype)
    return torch.get_default_dtype() if dtype is None else dtype


def _common_device(family: str, tensors: list[Tensor]) -> torch.device | None:
    devices = [each.device for each in tensors if each.dim() or each.device.type != "cpu"]
    for device in devices[1:]:
        if device != devices[0]:
            raise ValueError(f"{family} has tensors on {devices[0]} and on {device}. Move them to one device.")
    return devices[0] if devices else tensors[0].device if tensors else None


def broadcast_shape(family: str, shapes: dict[str, torch.Size]) -> torch.Size:
    """`torch.broadcast_shapes`, with an error that names the arguments, and without importing sympy."""
    sizes: list[Any] = [None] * max([0, *(len(shape) for shape in shapes.values())])
    for shape in shapes.values():
        for axis, size in enumerate(shape, len(sizes) - len(shape)):
            # Equal sizes are never compared with 1, which would tell `cn.sample_many`'s data sets apart.
            if sizes[axis] is None or (size != sizes[axis] and sizes[axis] == 1):
                sizes[axis] = size
            elif size != sizes[axis] and size != 1:
                listed = ", ".join(f"{name} {tuple(shape)}" for name, shape in shapes.items())
                raise ValueError(f"{family}: these shapes do not broadcast: {listed}. Make them agree.")
    return torch.Size(sizes)


def exactly_one(family: str, **arguments: Any) -> None:
    """Raises unless exactly one of some alternative arguments, such as `probs` and `logits`, is given."""
    if sum([value is not None for value in arguments.values()]) != 1:
        raise ValueError(f"{family} takes exactly one of {' and '.join(arguments)}. Give one, by name.")

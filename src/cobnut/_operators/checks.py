"""Validation of values that never waits for a GPU."""

import torch
from torch import Tensor

from cobnut._operators.define import define
from cobnut._operators.strided import StridedKernel, has_kernels
from cobnut._runtime.flags import describe
from cobnut._support.torch_internals import keep_in_graphs

KERNEL = StridedKernel(("_operators/checks.h",))
_TILE = 512


def _run(holds: Tensor, value: Tensor, message: str) -> None:
    if holds.is_cpu:
        if not holds.all():
            raise ValueError(describe(message, value[~holds][0].item()))
    elif has_kernels(holds.device) and holds.numel():
        tiles = -(-holds.numel() // _TILE)
        KERNEL._replace(messages=(message,)).launch(torch.float64, torch.float64, (holds, value), tiles, holds.numel())


_require = define("require(Tensor holds, Tensor value, str message) -> ()", _run, lambda holds, value, message: None)
keep_in_graphs(torch.ops.cobnut.require.default)


def require(holds: Tensor, value: Tensor, message: str) -> None:
    """Raises `ValueError` unless `holds` is true everywhere: at once on the CPU, and at a later poll on a GPU.

    `message` is a fixed string whose `{}` stands for an element of `value` where `holds` is false.
    """
    value = value.detach().to(holds.device, non_blocking=True)
    _require(*((holds, value) if holds.shape == value.shape else torch.broadcast_tensors(holds, value)), message)

"""What every sampler shares: its key, and its launch. The kernels' side is sampler.h.

A sampler's operation takes its parameters, of one shape, then a key and the result's dtype. The key is a scalar or,
under vmap, has the parameters' leading axes.
"""

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cobnut._operators.arguments import Number, broadcast
from cobnut._operators.define import Derivatives, define
from cobnut._operators.strided import StridedKernel, computing_dtype, on_host_without_kernels

Key = int | Tensor | None


def negative_message(operation: str, argument: str) -> str:
    return f"cobnut.random.{operation}: {argument} holds {{}}. Give values that are not negative."


def tile_size(dtype: torch.dtype) -> int:
    """Elements in a tile. Larger tiles would leave too few teams room in a multiprocessor's shared memory."""
    return 256 if dtype == torch.float64 else 512


def open_unit_interval(dtype: torch.dtype) -> tuple[float, float]:
    """The results nearest to 0 and to 1 that a sampler gives. Only float16, whose range is short, uses subnormals."""
    limits = torch.finfo(dtype)
    return 2**-24 if dtype == torch.float16 else limits.tiny, 1 - limits.eps / 2


def prepare(
    operation: str, arguments: dict[str, Number], generator: torch.Generator | None, key: Key
) -> tuple[list[Tensor], Tensor, torch.dtype]:
    """Checks and broadcasts a user's arguments. Returns the parameters, the key and the result's dtype."""
    operation = f"cobnut.random.{operation}"
    dtype, parameters = broadcast(operation, arguments)
    return parameters, _key(operation, parameters[0].device, generator, key), dtype


def _key(operation: str, device: torch.device, generator: torch.Generator | None, key: Key) -> Tensor:
    if key is None:
        if generator is None:
            # Drawn on the device and outside our operation, so a graph's replay or a compiled call draws again.
            return torch.randint(2**63 - 1, (), device=device)
        if not isinstance(generator, torch.Generator) or generator.device.type != device.type:
            found = f"is on {generator.device}" if isinstance(generator, torch.Generator) else f"is {generator!r:.60}"
            raise ValueError(
                f"{operation}: generator {found}. Give a torch.Generator on {device}, like the parameters."
            )
        return torch.randint(2**63 - 1, (), device=device, generator=generator)
    if generator is not None:
        raise ValueError(f"{operation}: both generator and key were given. Give one of them.")
    if isinstance(key, Tensor):
        if key.dim() or key.dtype != torch.int64 or not (key.is_cpu or key.device == device):
            raise ValueError(
                f"{operation}: key has shape {tuple(key.shape)} and dtype {key.dtype}, on {key.device}. "
                f"Give an integer, or an int64 scalar on the CPU or on {device}."
            )
        return key.to(device, non_blocking=True)
    if not isinstance(key, numbers.Integral) or not -(2**63) <= int(key) < 2**64:
        raise ValueError(f"{operation}: key is {key!r:.60}. Give an integer from -2**63 to 2**64 - 1.")
    return torch.full((), int(key) if key < 2**63 else int(key) - 2**64, dtype=torch.int64, device=device)


def sampler_kernel(*headers: str, messages: tuple[str, ...], **settings: int | str) -> StridedKernel:
    paths = tuple(f"random/{name}" for name in ("philox.h", "sampler.h", *headers))
    return StridedKernel(paths, messages, tuple(settings.items()))


@functools.cache
def for_dtype(kernel: StridedKernel, dtype: torch.dtype) -> StridedKernel:
    lowest, below_one = open_unit_interval(dtype)
    limits: dict[str, int | str] = {"TILE": tile_size(dtype), "LOWEST": lowest.hex(), "BELOW_ONE": below_one.hex()}
    return kernel._replace(settings=(*kernel.settings, *limits.items()))


def draw(
    kernel: StridedKernel, out: Tensor, parameters: Sequence[Tensor], key: Tensor, span: int = 0, width: int = 1
) -> Tensor:
    """Fills `out`, in tiles of `span` elements of the parameters."""
    if out.numel():
        span, per_key = span or tile_size(out.dtype), parameters[0].numel() // key.numel()
        tiles = key.numel() * -(-per_key // span)
        for_dtype(kernel, out.dtype).launch(
            computing_dtype(out.dtype), out.dtype, parameters, tiles, tiles, per_key, span, key.contiguous(), out, width
        )
    return out


def allocate(*args: Any) -> Tensor:
    return args[0].new_empty(args[0].shape, dtype=args[-1])


def define_sampler(
    name: str, parameters: str, kernel: StridedKernel, derivatives: Derivatives | None = None
) -> Callable[..., Tensor]:
    """A sampler that gives one draw for each element of its parameters."""

    @on_host_without_kernels
    def run(*args: Any) -> Tensor:
        return draw(kernel, allocate(*args), args[:-2], args[-2])

    tensors = "".join(f"Tensor {each}, " for each in parameters.split())
    return define(f"{name}({tensors}Tensor key, ScalarType dtype) -> Tensor", run, allocate, derivatives)

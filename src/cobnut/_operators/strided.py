"""Launches a kernel on tensors of one shape, whatever their strides and dtypes. The kernel's side is strided.h."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cobnut._runtime import Kernel, Target, defines, flags, kernel_source, open_target, prelude

MAX_NDIM = 4
STORAGE = {
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.bool: "b8",
}


def computing_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def has_kernels(device: torch.device) -> bool:
    kind = device.type
    return kind == "cpu" or (kind == "cuda" and torch.version.hip is None)


def on_host_without_kernels(run: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """On a device that we have no kernel for, `run` takes its tensors to the CPU and brings the result back."""

    def anywhere(*args: Any) -> Tensor:
        if has_kernels(args[0].device):
            return run(*args)
        return run(*(arg.cpu() if isinstance(arg, Tensor) else arg for arg in args)).to(args[0].device)

    return anywhere


def merged_axes(tensors: Sequence[Tensor]) -> tuple[list[int], list[tuple[int, ...]]]:
    """The fewest axes that visit the elements in order, fastest first: extents, and every tensor's stride on each."""
    extents: list[int] = []
    strides: list[tuple[int, ...]] = []
    for extent, *steps in reversed(list(zip(tensors[0].shape, *(each.stride() for each in tensors), strict=True))):
        if extent == 1:
            continue
        if extents and all(step == inner * extents[-1] for step, inner in zip(steps, strides[-1], strict=True)):
            extents[-1] *= extent
        else:
            extents.append(extent)
            strides.append(tuple(steps))
    return extents, strides


def operands(tensors: Sequence[Tensor]) -> tuple[int, list[Tensor | int]]:
    """NDIM, and the arguments for SHAPE_PARAMETERS and an OPERAND for each tensor. Copies only past MAX_NDIM axes."""
    # A shortcut for the usual case, in which each tensor is contiguous or a single number. Merging the axes would take
    # as long as the launch.
    flat: list[Tensor | int] = [1, 1, 1]
    for each in tensors:
        if not (dense := each.is_contiguous()) and any(each.stride()):
            break
        flat += (each, int(dense), 0, 0, 0)
    else:
        return 1, flat
    extents, strides = merged_axes(tensors)
    if len(extents) > MAX_NDIM:
        return operands([each.contiguous() for each in tensors])
    arguments: list[Tensor | int] = [*(extents + [1] * MAX_NDIM)[: MAX_NDIM - 1]]
    for place, tensor in enumerate(tensors):
        arguments += [tensor, *(steps[place] for steps in strides), *[0] * (MAX_NDIM - len(extents))]
    return max(1, len(extents)), arguments


class Variant(NamedTuple):
    """What a kernel is compiled for."""

    real: torch.dtype
    result: torch.dtype
    operands: tuple[torch.dtype, ...]
    ndim: int


class StridedKernel(NamedTuple):
    """A kernel `run(FLAG_PARAMETERS, <its own arguments>, OPERAND_PARAMETERS)`, run by teams of the smallest size."""

    headers: tuple[str, ...]  # Paths within cobnut, such as "random/beta.h".
    messages: tuple[str, ...] = ()  # For `raise_flag`, with {} for the value.
    settings: tuple[tuple[str, int | str], ...] = ()  # Macros.
    preamble: str = ""  # Declarations that `headers` leave to whoever includes them.

    def source(self, variant: Variant, dialect: tuple[str, ...], lanes: int) -> str:
        macros = {f"STORAGE_{place}": STORAGE[dtype] for place, dtype in enumerate(variant.operands)}
        shape = {"NDIM": variant.ndim, "OPERANDS": len(variant.operands), "DOUBLE": int(variant.real == torch.float64)}
        return (
            prelude(dialect, variant.real, lanes)
            + defines({**macros, **shape, "RESULT": STORAGE[variant.result], **dict(self.settings)})
            + kernel_source("cobnut", "_runtime/flags.h", "_operators/strided.h")
            + self.preamble
            + kernel_source("cobnut", *self.headers)
        )

    def launch(
        self, real: torch.dtype, result: torch.dtype, tensors: Sequence[Tensor], tiles: int, *own: Tensor | int
    ) -> None:
        """Runs the kernel on `tiles` pieces of work, each as costly as a few hundred random draws.

        It raises any flagged error: on the CPU this launch's, and on a GPU an earlier one's.
        """
        device, on_host = tensors[0].device, tensors[0].is_cpu
        # torch may keep a negation as a flag on the tensor, as in z.conj().imag. The kernel would not see it.
        tensors = [
            each.to(real) if each.dtype not in STORAGE else each.resolve_neg() if each.is_neg() else each
            for each in tensors
        ]
        ndim, arguments = operands(tensors)
        target, kernel = _loaded(self, Variant(real, result, tuple([each.dtype for each in tensors]), ndim), device)
        flag_table = flags.table_for(device)
        if not on_host:
            flag_table.poll()
        kernel(target.streaming_workers(tiles), flag_table.address, flags.first_row(self.messages), *own, *arguments)
        if on_host:
            flag_table.poll()


@functools.cache
def _loaded(kernel: StridedKernel, variant: Variant, device: torch.device) -> tuple[Target, Kernel]:
    target = open_target(device)
    lanes = target.lanes(1, 1, 1)
    return target, target.load(kernel.source(variant, target.dialect, lanes), "run", lanes)

"""Compile, cache and launch kernels. Knows no statistics."""

from cobnut.runtime.devices import describe_devices, open_target, parse_device
from cobnut.runtime.target import Kernel, Target, defines, kernel_source, prelude

__all__ = [
    "Kernel",
    "Target",
    "defines",
    "describe_devices",
    "kernel_source",
    "open_target",
    "parse_device",
    "prelude",
]

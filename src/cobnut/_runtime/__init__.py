"""Compile, cache and launch kernels. Knows no statistics."""

from cobnut._runtime.devices import Device, describe_devices, open_target, parse_device
from cobnut._runtime.target import Kernel, Memory, Target, defines, kernel_source, load_fitting, prelude

__all__ = [
    "Device",
    "Kernel",
    "Memory",
    "Target",
    "defines",
    "describe_devices",
    "kernel_source",
    "load_fitting",
    "open_target",
    "parse_device",
    "prelude",
]

"""From a device's name to its target."""

import re
from typing import NamedTuple

import torch

from cobnut._runtime import host, opencl
from cobnut._runtime.cuda import Cuda
from cobnut._runtime.target import Target


class OpenCLDevice(NamedTuple):
    number: int
    type: str = "opencl"


Device = torch.device | OpenCLDevice


def parse_device(device: str | torch.device) -> Device | None:
    """The device that `device` names, or None for "auto". Raises if this machine does not have it."""
    name = str(device)
    if name == "auto":
        return None
    if name in ("cpu", "cpu:0"):
        return torch.device("cpu")
    if match := re.fullmatch(r"opencl(?::([0-9]+))?", name):
        opencl.check_available(name, int(match[1] or 0))
        return OpenCLDevice(int(match[1] or 0))
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    match = re.fullmatch(r"cuda(?::([0-9]+))?", name)
    if match and int(match[1] or 0) < count:
        return torch.device("cuda", int(match[1]) if match[1] else torch.cuda.current_device())
    choices = ", ".join(map(repr, ["auto", "cpu", *(f"cuda:{index}" for index in range(count)), "opencl"]))
    cause = f" torch {torch.__version__} sees no CUDA device." if match and not count else ""
    raise ValueError(f"device={name!r} is not available.{cause} Choose one of {choices}.")


def open_target(device: Device) -> Target:
    if isinstance(device, OpenCLDevice):
        return opencl.OpenCL(device.number)
    return Cuda(device) if device.type == "cuda" else host.Host()


def describe_devices() -> dict[str, str]:
    """A line about each device, by the name that selects it."""
    try:
        compiler = host.compiler_version()
    except RuntimeError as error:
        compiler = f"unusable: {error}"
    lines = {"cpu": f"{torch.get_num_threads()} threads, {compiler}"}
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        card = torch.cuda.get_device_properties(index)
        lines[f"cuda:{index}"] = (
            f"{card.name}, {card.total_memory / 2**30:.0f} GiB, compute capability {card.major}.{card.minor}"
        )
    return lines | opencl.describe()

"""The checks and the choice that `cn.compile` and `cn.sample` share."""

import torch

from cobnut._density.speeds import predict
from cobnut._density.traced import TracedModel
from cobnut._runtime import Device, Target

ENGINES = ("auto", "fused", "batched")


def check_choice(argument: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{argument}={value!r} is not available. Choose one of {', '.join(map(repr, choices))}.")


def check_engine(engine: str, device: Device | None) -> None:
    check_choice("engine", engine, ENGINES)
    if engine == "batched" and device and device.type == "opencl":
        raise ValueError("engine='batched' needs PyTorch, which cannot run on an OpenCL device. Use engine='fused'.")


def check_precision(target: Target, dtype: torch.dtype) -> None:
    if dtype == torch.float64 and target.wide != torch.float64:
        raise ValueError(
            f"device={target.name!r} has no float64. Pass dtype=torch.float32 (sums are then float32 too, so centre "
            "and scale the data), or use device='cpu'."
        )


def candidates(traced: TracedModel, engine: str, device: Device) -> list[str]:
    if engine != "auto":
        return [engine]
    if device.type == "opencl":
        return ["fused"]
    return ["batched"] if traced.obstacle else ["fused", "batched"]


def quickest(traced: TracedModel, engine: str, device: Device, chains: int) -> str:
    return min(
        candidates(traced, engine, device),
        key=lambda each: predict(traced.work_for(each), traced.dim, chains, device, each),
    )

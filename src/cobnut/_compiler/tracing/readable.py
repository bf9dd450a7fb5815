"""What Python may learn from a tensor's values, in order to choose a cheaper formula."""

import torch

from cobnut._compiler.tracing.trace import Tracer
from cobnut._support.torch_internals import dispatch_modes, transforms_are_active


def is_readable(tensor: torch.Tensor) -> bool:
    """True of a plain CPU tensor and of a model's data. Reading those waits for no device, and freezes no parameter."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or transforms_are_active():
        return False
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cpu
    return plain and all(isinstance(mode, Tracer) and not mode.is_traced(tensor) for mode in dispatch_modes())


def is_sampled(tensor: torch.Tensor) -> bool:
    """Whether the tensor depends on the parameters of a model that is being compiled."""
    if torch.compiler.is_compiling():
        return False
    return any(isinstance(mode, Tracer) and mode.is_traced(tensor) for mode in dispatch_modes())


def active_tracer() -> Tracer | None:
    if torch.compiler.is_compiling():
        return None
    return next((mode for mode in dispatch_modes() if isinstance(mode, Tracer)), None)


def known_false(flags: torch.Tensor) -> bool:
    """Whether the flags can be read, and none is set."""
    return is_readable(flags) and not flags.any()

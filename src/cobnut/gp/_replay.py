"""Replays a function and its gradient from CUDA graphs. A small GP is 300 kernels, which take longer to launch than to
run. `eigh` waits for the device and cannot be captured, so one graph ends before each call and the next begins after.
"""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cobnut._runtime.graphs import side_stream
from cobnut._support.torch_internals import dispatch_is_idle, transforms_are_active

_one_at_a_time = threading.Lock()  # A recording has only one set of buffers, and all are captured on one stream.


def can_replay(tensors: tuple[Tensor, ...]) -> bool:
    if not tensors[0].is_cuda or torch.compiler.is_compiling() or transforms_are_active():
        return False
    wants_gradient = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    return wants_gradient and dispatch_is_idle(tensors) and not torch.is_anomaly_enabled()


class Replayed(torch.autograd.Function):
    """`function(settings, vector, *data)`, with a gradient in `vector`. All tensors are float64, the result is a
    scalar, and it depends on nothing but the arguments."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], settings: Hashable, *tensors: Tensor) -> Tensor:
        stream, shapes = torch.cuda.current_stream(tensors[0].device), tuple(each.shape for each in tensors)
        with _one_at_a_time:
            value, gradient = _recording(function, settings, stream, shapes).run(tensors)
        ctx.save_for_backward(gradient)
        return value

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("The GP's likelihood has no second derivative. Leave create_graph off.")
        return None, None, grads[0] * ctx.saved_tensors[0], *[None] * (len(ctx.needs_input_grad) - 3)


class _Recording(TorchFunctionMode):
    def __init__(self, function: Callable[..., Tensor], stream: Any, shapes: Sequence[torch.Size]) -> None:
        self._inputs = [torch.zeros(shape, dtype=torch.float64, device=stream.device) for shape in shapes]
        self._steps: list[Callable[[], Any]] = []
        self._pool, side = torch.cuda.graph_pool_handle(), side_stream(stream.device)

        def with_gradient() -> tuple[Tensor, Tensor]:
            vector = self._inputs[0].detach().requires_grad_()
            value = function(vector, *self._inputs[1:])
            return value.detach(), torch.autograd.grad(value, vector)[0]

        side.wait_stream(stream)
        own_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
        with torch.cuda.stream(side), torch.enable_grad(), torch.autograd.set_multithreading_enabled(False), own_hooks:
            with_gradient()  # cuBLAS cannot set itself up during a capture.
            self._begin()
            try:
                with self:
                    self._outputs = with_gradient()
            finally:
                if torch.cuda.is_current_stream_capturing():
                    self._end()
        stream.wait_stream(side)

    def _begin(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._graph.capture_begin(self._pool, capture_error_mode="thread_local")

    def _end(self) -> None:
        self._graph.capture_end()
        self._steps.append(self._graph.replay)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.linalg.eigh:
            return function(*args, **kwargs or {})
        self._end()
        self._graph.replay()
        result = function(*args)
        self._steps.append(functools.partial(function, *args, out=result))
        self._begin()
        return result

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        for buffer, tensor in zip(self._inputs, tensors, strict=True):
            buffer.copy_(tensor)
        for step in self._steps:
            step()
        return [each.clone() for each in self._outputs]


@functools.lru_cache(maxsize=2)
def _recording(function: Callable[..., Tensor], settings: Hashable, stream: Any, shapes: Any) -> _Recording:
    return _Recording(functools.partial(function, settings), stream, shapes)

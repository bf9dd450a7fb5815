"""Every use of a name that torch does not promise to keep."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode_stack

Operator = Any  # torch._ops.OpOverload


class PlainMode(TorchDispatchMode):
    """A dispatch mode that does not import Dynamo."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first operation imports Dynamo, which takes seconds.


class DispatchMode(PlainMode):
    """A mode that belongs to a model's trace, which `tracer_is_active` looks for."""


class LastingMode(PlainMode):
    """Lies beneath the tracer, and sees every operation that does not depend on the tracer's inputs."""

    def __init__(self) -> None:
        super().__init__()
        self._keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()

    def as_outside(self) -> Any:
        """The dispatcher as it was when the mode was made. A mode's handler otherwise runs beneath `vmap`."""
        return torch._C._ForceDispatchKeyGuard(*self._keys)


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Suspends the tracer and its guard."""
    with _disable_current_modes() as modes, unguarded(), contextlib.ExitStack() as stack:
        for mode in modes:
            if isinstance(mode, LastingMode):
                stack.enter_context(mode)
        yield


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Suspends every mode."""
    with _disable_current_modes() if torch._C._len_torch_dispatch_stack() else contextlib.nullcontext(), unguarded():
        yield


def unguarded() -> Any:
    """Suspends `__torch_function__`, which the tracer's own use of tensors should not pass through."""
    return torch._C.DisableTorchFunction()


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    """For use as a key. No mode sees the call, and so none takes it for a model reading its data's size.

    Under `torch.vmap`, it is the storage of all the members.
    """
    with unguarded():
        return torch.func.debug_unwrap(tensor).untyped_storage()


def extents_of(tensor: torch.Tensor) -> tuple[int, ...]:
    """The shape as it lies in memory, where a mode would show a model a symbolic number of rows."""
    with unguarded():
        return tuple(tensor.shape)


def as_array(tensor: torch.Tensor) -> Any:
    """A NumPy view of the values, which no mode sees. Under `torch.vmap`, they are those of all the members.

    It is None for a kind of tensor that NumPy cannot show.
    """
    with unguarded(), torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch(), contextlib.suppress(TypeError):
        return torch.func.debug_unwrap(tensor).numpy(force=True)
    return None


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def guarded() -> Any:
    """Resumes `__torch_function__` where `untraced` has suspended it."""
    return torch._C._EnableTorchFunction()


@contextlib.contextmanager
def guarded_only_by(mode: torch.overrides.TorchFunctionMode) -> Iterator[None]:
    """Resumes `__torch_function__` for this mode, and for none of those that are active."""
    with contextlib.ExitStack() as stack:
        for _ in range(torch._C._len_torch_function_stack()):
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        with guarded(), mode:
            yield


@contextlib.contextmanager
def no_distribution_checks() -> Iterator[None]:
    distribution = torch.distributions.Distribution
    before = distribution._validate_args
    distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        distribution.set_default_validate_args(before)


@contextlib.contextmanager
def quiet_vmap() -> Iterator[None]:
    """Without the notice that vmap loops over the rows, which C++ writes past Python's warnings."""
    switch = torch._C._functorch._set_vmap_fallback_warning_enabled  # type: ignore[attr-defined]
    switch(False)
    try:
        yield
    finally:
        switch(True)


def transforms_are_active() -> bool:
    """Whether a tensor may carry a tangent, or belong to a transform of `torch.func`."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def is_inside_custom_function() -> bool:
    """Whether the forward pass of an `autograd.Function` is running, which switches both kinds of gradient off."""
    return not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled())


def forward_mode_is_nested() -> bool:
    stack = torch._C._functorch.get_interpreter_stack() or ()
    return sum(each.key() == torch._C._functorch.TransformType.Jvp for each in stack) > 1


def tracer_is_active() -> bool:
    """Whether a model is being traced, so that only operations with a lowering will do."""
    if torch.compiler.is_compiling() or not torch._C._len_torch_dispatch_stack():
        return False
    return any(isinstance(mode, DispatchMode) for mode in _get_current_dispatch_mode_stack())


def _ordinary_keys(backend: str) -> int:
    names = (backend, f"Autograd{backend}", f"Autocast{backend}", "ADInplaceOrView")
    sets = [torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)) for name in names]
    return int(functools.reduce(lambda first, second: first | second, sets).raw_repr())


_ORDINARY_KEYS = {_ordinary_keys("CPU"), _ordinary_keys("CUDA")}


def dispatch_is_idle(args: tuple[Any, ...]) -> bool:
    """Whether torch's dispatcher would only hand these arguments on: nothing watches it, and no tensor is special."""
    if torch._C._len_torch_dispatch_stack() or torch._C._has_torch_function(args):
        return False
    if torch._C._get_tracing_state() or torch._C._autograd._profiler_enabled():
        return False
    for arg in args:
        if isinstance(arg, torch.Tensor) and torch._C._dispatch_keys(arg).raw_repr() not in _ORDINARY_KEYS:
            return False
    return True


def current_cuda_device() -> int:
    """Once CUDA has started. This and the next skip Python's wrappers, which take as long as a launch."""
    return torch._C._cuda_getDevice()


def current_cuda_stream(index: int) -> int:
    """The driver's handle of it."""
    return torch._C._cuda_getCurrentRawStream(index)


def dispatch_modes() -> list[TorchDispatchMode]:
    """Those that are active, such as a tracer."""
    return _get_current_dispatch_mode_stack()


def saved(node: Any, name: str) -> Any:
    """An argument, or the "result", that a node of autograd's graph has kept for the backward pass."""
    return getattr(node, f"_saved_{name}")


def node_number(node: Any = None) -> int:
    """Autograd numbers its nodes as it makes them. By default, this is the number of the latest."""
    return int(torch._C._autograd._get_sequence_nr() - 1 if node is None else node._sequence_nr())


def keep_in_graphs(operator: Operator) -> None:
    """Stops `torch.compile` from removing an operator whose result is not used."""
    torch.fx.node.has_side_effect(operator)


def write_count(tensor: torch.Tensor) -> int:
    """How many times the tensor, or any view of it, has been changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def name_of(operator: Operator) -> str:
    return str(operator._schema.name).removeprefix("aten::")


def written_tensors(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that the operator changes in place."""
    if not operator._schema.is_mutable:
        return []
    return [
        args[place] if place < len(args) else kwargs.get(parameter.name)
        for place, parameter in enumerate(operator._schema.arguments)
        if parameter.alias_info and parameter.alias_info.is_write
    ]


def named_arguments(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """With the defaults of those that were left out."""
    parameters = operator._schema.arguments
    return (
        {each.name: each.default_value for each in parameters}
        | dict(zip((each.name for each in parameters), args, strict=False))
        | kwargs
    )


def decomposition(operator: Operator) -> Callable[..., Any] | None:
    """torch's own decomposition of `operator` into simpler operators, if it has one."""
    if operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        return operator.decompose
    return _core_decompositions().get(operator)


@functools.cache
def _core_decompositions() -> dict[Operator, Callable[..., Any]]:
    from torch._decomp import core_aten_decompositions

    return core_aten_decompositions().decomp_table


def requires_grad(tensor: torch.Tensor) -> bool:
    """Under `vmap` a batched tensor says that it does not, whatever lies beneath."""
    while torch._C._functorch.is_batchedtensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor.requires_grad


class VmapLevel:
    """The innermost `torch.vmap` that is running."""

    def __init__(self, level: int, size: int) -> None:
        self._level, self.size = level, size

    @classmethod
    def current(cls) -> "VmapLevel | None":
        if torch.compiler.is_compiling():
            return None
        top = torch._C._functorch.peek_interpreter_stack()
        if top is None or top.key() != torch._C._functorch.TransformType.Vmap:
            return None
        return cls(top.level(), torch._C._functorch.CVmapInterpreterPtr(top).batchSize())

    def batches(self, item: Any) -> bool:
        return isinstance(item, torch.Tensor) and torch._C._functorch.maybe_get_level(item) == self._level

    def whole(self, tensor: torch.Tensor) -> torch.Tensor:
        """All members' values along a first axis, whether or not they differ. Call it `outside`."""
        with unguarded():
            value, dim = torch._C._functorch._unwrap_batched(tensor, self._level)
        return value.expand(self.size, *value.shape) if dim is None else value.movedim(dim, 0)

    def batched(self, whole: torch.Tensor) -> torch.Tensor:
        with unguarded():
            return torch._C._functorch._add_batch_dim(whole, 0, self._level)

    @contextlib.contextmanager
    def outside(self) -> Iterator[None]:
        self._layer = torch._C._functorch.pop_dynamic_layer_stack()
        try:
            yield
        finally:
            torch._C._functorch.push_dynamic_layer_stack(self._layer)

    @contextlib.contextmanager
    def inside_again(self) -> Iterator[None]:
        torch._C._functorch.push_dynamic_layer_stack(self._layer)
        try:
            yield
        finally:
            self._layer = torch._C._functorch.pop_dynamic_layer_stack()

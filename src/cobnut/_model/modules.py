"""Runs an `nn.Module` with a model's parameters in the place of its weights."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn.attention import SDPBackend, sdpa_kernel

from cobnut._compiler.ir.graph import tensors_in
from cobnut._model.dimensions import Shape, expands_to
from cobnut._support.source_lines import error_here
from cobnut._support.torch_internals import DispatchMode, Operator, name_of, unguarded, untraced, written_tensors

WeightPrior = Distribution | Callable[[str, Tensor], Distribution]

Declare = Callable[[str, Distribution, Shape], Tensor]
"""Declares a parameter, from the weight's name, its prior and its batch shape."""


def with_parameters(subject: str, net: nn.Module, prior: WeightPrior, declare: Declare) -> Callable[..., Any]:
    """`net` as a function of its inputs, after declaring each weight that requires a gradient."""
    _check_arguments(subject, net, prior)
    weights, fixed = {}, {}
    for name, tensor in (*net.named_parameters(), *net.named_buffers()):  # Tied ones appear once.
        copy = _converted(subject, name, tensor)
        if isinstance(tensor, nn.Parameter) and tensor.requires_grad:
            chosen = prior if isinstance(prior, Distribution) else prior(name, copy)
            weights[name] = declare(name, chosen, _batch_shape(subject, name, tuple(copy.shape), chosen))
        else:
            fixed[name] = copy

    def call(*args: Any, **kwargs: Any) -> Any:
        tensors = weights | fixed
        with _restored(net), _portable_operations(), _PurityChecks(subject, fixed):
            result = torch.func.functional_call(net, tensors, args, kwargs)
        for name, tensor in fixed.items():
            if tensors[name] is not tensor:  # `functional_call` hands back what the net assigned.
                raise _changes(subject, repr(name))
        return result

    return call


def _check_arguments(subject: str, net: Any, prior: Any) -> None:
    if not isinstance(net, nn.Module):
        raise error_here(f"{subject} has net={net!r:.60}. Give an instance of torch.nn.Module.")
    if isinstance(prior, type) or not (isinstance(prior, Distribution) or callable(prior)):
        raise error_here(
            f"{subject} has prior={prior!r:.60}. Give a distribution such as D.Normal(0, 1), or a function from a "
            "weight's name and tensor to one."
        )


def _converted(subject: str, name: str, tensor: Tensor) -> Tensor:
    """A copy on the CPU, in the model's dtype. To the tracer it is still a tensor from outside the model."""
    if nn.parameter.is_lazy(tensor):
        raise error_here(f"{subject}: {name!r} has no shape yet. Call the net once, outside the model.")
    if tensor.is_complex():
        raise error_here(f"{subject}: {name!r} has dtype {tensor.dtype}. Keep its real and imaginary parts apart.")
    dtype = torch.get_default_dtype() if tensor.is_floating_point() else tensor.dtype
    with untraced():
        return tensor.detach().to("cpu", dtype, copy=True)


def _batch_shape(subject: str, name: str, shape: Shape, prior: Any) -> Shape:
    if not isinstance(prior, Distribution):
        raise error_here(
            f"{subject}: prior gives {prior!r:.60} for {name!r}. Return a distribution for every weight; to keep one "
            "fixed, set its requires_grad to False."
        )
    batch, event = tuple(prior.batch_shape), tuple(prior.event_shape)
    batch_ndim = len(shape) - len(event)
    if not expands_to(batch + event, shape) or shape[batch_ndim:] != event:
        raise error_here(
            f"{subject}: {name!r} has shape {shape}, but its prior has shape {batch + event}, which does not expand to "
            "that. Give a univariate prior, or a function that returns one to fit each weight."
        )
    return shape[:batch_ndim]


@contextlib.contextmanager
def _restored(net: nn.Module) -> Iterator[None]:
    """Undoes what `functional_call` leaves changed: the weights of a layer that has two names, and attributes such as
    an RNN's list of its weights.
    """
    tables: list[Any] = [table for each in net.modules() for table in (vars(each), each._parameters, each._buffers)]
    before = [dict(table) for table in tables]
    try:
        yield
    finally:
        for table, contents in zip(tables, before, strict=True):
            table.clear()
            table.update(contents)


@contextlib.contextmanager
def _portable_operations() -> Iterator[None]:
    """Keeps torch from its fused operations for the CPU. The trace is made there, and may be replayed on a GPU."""
    mkldnn: Any = torch.backends.mkldnn
    before, fast_path = mkldnn.enabled, torch.backends.mha.get_fastpath_enabled()
    try:
        mkldnn.enabled = False
        torch.backends.mha.set_fastpath_enabled(False)
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        mkldnn.enabled = before
        torch.backends.mha.set_fastpath_enabled(fast_path)


class _PurityChecks(DispatchMode):
    """Refuses a net that draws random numbers or updates its state. Watching operations rather than classes of layer
    also covers the functional forms, and the dropout inside attention and RNNs."""

    def __init__(self, subject: str, fixed: dict[str, Tensor]) -> None:
        super().__init__()
        self._subject = subject
        self._names = {tensor.untyped_storage(): name for name, tensor in fixed.items() if not tensor.is_sparse}

    def __torch_dispatch__(self, func: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with unguarded():
            self._check(func, args, kwargs or {})
            return func(*args, **(kwargs or {}))

    def _check(self, func: Operator, args: Any, kwargs: dict[str, Any]) -> None:
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise error_here(
                f"{self._subject} draws random numbers ({name_of(func)}), as active dropout does, so the density is "
                "not a function of its parameters. Call net.eval() first, or take the randomness out of the net."
            )
        # Its schema declares no writes. The arguments are input, weight, bias, the two statistics, and `training`.
        if name_of(func) == "native_batch_norm" and args[5] and args[3] is not None:
            raise _changes(self._subject, "the running statistics of a batch or instance norm")
        for tensor in tensors_in(written_tensors(func, args, kwargs)):
            if name := self._names.get(tensor.untyped_storage()):
                raise _changes(self._subject, repr(name))


def _changes(subject: str, what: str) -> ValueError:
    return error_here(
        f"{subject} updates {what} as it runs, which a compiled model cannot repeat. Call net.eval() first, or take "
        "the update out of the net."
    )

"""Wraps a kernel as a torch operation: a custom op with fake and vmap rules, inside an `autograd.Function`.

`torch.library.register_autograd` alone fails under `torch.func.grad`, and gives forward derivatives of zero.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cobnut._operators.dispatch import OPERATIONS, Implementations, call
from cobnut._support.torch_internals import dispatch_is_idle, forward_mode_is_nested

_library = torch.library.Library("cobnut", "DEF")


class Derivatives(NamedTuple):
    """Both functions take the operation's arguments last, after its result if `keeps_result`."""

    backward: Callable[..., Sequence[Tensor | None]]
    """`(grad, wanted, ...)`: gradients of the leading arguments. `wanted` has a bool for each argument."""
    jvp: Callable[..., Tensor]
    """`(tangents, ...)`: the result's tangent. `tangents` has a tensor or None for each argument."""
    keeps_result: bool = False


def by_partials(*partials: Callable[..., Tensor], keeps_result: bool = False) -> Derivatives:
    """For an operation that works element by element, from its derivative in each leading argument."""

    def backward(grad: Tensor, wanted: Sequence[bool], *args: Any) -> list[Tensor | None]:
        return [grad * partial(*args) if wants else None for partial, wants in zip(partials, wanted, strict=False)]

    def jvp(tangents: Sequence[Tensor | None], *args: Any) -> Tensor:
        pairs = zip(partials, tangents, strict=False)
        return functools.reduce(torch.add, [partial(*args) * each for partial, each in pairs if each is not None])

    return Derivatives(backward, jvp, keeps_result)


def batch_in_front(operator: Any, size: int, axes: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
    """The vmap rule of an operation whose tensors may all take one more leading axis."""

    def in_front(arg: Any, axis: int | None) -> Any:
        if not isinstance(arg, Tensor):
            return arg
        return arg.expand(size, *arg.shape) if axis is None else arg.movedim(axis, 0)

    result = operator(*map(in_front, args, axes))
    if result is None:
        return None, None
    return result, (0,) * len(result) if isinstance(result, tuple) else 0


def define(
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    derivatives: Derivatives | None = None,
    batch: Callable[..., tuple[Any, Any]] = batch_in_front,
) -> Callable[..., Any]:
    """Registers `torch.ops.cobnut.<name>`, and returns a function of its arguments, given by position.

    `run` computes it on real tensors with any strides; `fake` only allocates the result. An operation with
    `derivatives` returns one tensor. Without them, differentiating it raises.
    """
    name = schema.partition("(")[0]
    _library.define(schema)
    _library.impl(name, run, "CompositeExplicitAutograd")
    operator = getattr(torch.ops.cobnut, name).default
    torch.library.register_fake(operator, fake, lib=_library)
    torch.library.register_vmap(
        operator, lambda info, axes, *args: batch(operator, info.batch_size, axes, *args), lib=_library
    )

    def compute(*args: Any) -> Any:
        """Skips torch's dispatcher when nothing is watching it, since going through it takes as long as a launch."""
        return run(*args) if dispatch_is_idle(args) else operator(*args)

    if schema.endswith("-> ()"):
        OPERATIONS[name] = Implementations(compute, compute, operator)
    else:
        function = _autograd_function(name, operator, derivatives)
        OPERATIONS[name] = Implementations(compute, _for_autograd_alone(function, compute).apply, function.apply)

    def operation(*args: Any) -> Any:
        if torch.compiler.is_compiling():
            from cobnut._operators.in_graph import call_in_graph  # It imports Dynamo, which takes seconds.

            return call_in_graph(name, *args)
        return call(name, *args)

    return operation


def _for_autograd_alone(function: Any, compute: Callable[..., Any]) -> Any:
    """A quicker `function` that `torch.func` cannot use.

    It has no `setup_context`, since with one torch inspects the signature of `forward` on every call.
    """

    def forward(ctx: Any, *args: Any) -> Any:
        output = compute(*args)
        function.setup_context(ctx, args, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(function.backward)}
    return type(function.__name__, (torch.autograd.Function,), methods)


def _autograd_function(name: str, operator: Any, derivatives: Derivatives | None) -> type[torch.autograd.Function]:
    def rules() -> Derivatives:
        if derivatives is None:
            raise NotImplementedError(
                f"cobnut's {name} has no derivative. To treat its result as a constant, call it under "
                "torch.no_grad(), or detach its arguments."
            )
        return derivatives

    def saved(ctx: Any) -> list[Any]:
        tensors = iter(ctx.saved_tensors)
        return [next(tensors) if item is Tensor else item for item in ctx.items]

    class Function(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(*args: Any) -> Any:
            return operator(*args)

        @staticmethod
        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            items: tuple[Any, ...] = ()
            if derivatives is not None:
                items = (output, *inputs) if derivatives.keeps_result else inputs
            tensors = [item for item in items if isinstance(item, Tensor)]
            ctx.items = [Tensor if isinstance(item, Tensor) else item for item in items]
            ctx.dtype = getattr(output, "dtype", None)
            ctx.save_for_backward(*tensors)
            ctx.save_for_forward(*tensors)
            ctx.set_materialize_grads(False)

        @staticmethod
        def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
            wanted = ctx.needs_input_grad
            found = () if all(grad is None for grad in grads) else rules().backward(grads[0], wanted, *saved(ctx))
            return (*found, *[None] * (len(wanted) - len(found)))

        @staticmethod
        def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
            if forward_mode_is_nested():  # torch hides this method from the outer level, whose result would be zero.
                raise NotImplementedError(
                    f"cobnut's {name} has no forward derivative of a forward derivative. Use jacrev for all but one."
                )
            return rules().jvp(tangents, *saved(ctx)).to(ctx.dtype)

    Function.__name__ = name
    return Function

"""Autograd's backward pass, with the right slope where a root is taken of zero.

sqrt(u) is at its least where u is 0, so if it has a derivative in the inputs there, that is zero. Autograd would
multiply the infinite slope of the root by the zero slope of u. Such a zero is no accident: it comes from the data, from
the diagonal of a matrix of distances, or from underflow. The same holds for each function below, at the end of its
domain. A hook stops the gradient at those elements, and `chain_rule.py` then keeps it zero.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from cobnut._support.torch_internals import saved

Node = Any  # Of autograd's graph.


def _ends_of_a_power(node: Node) -> Tensor | None:
    """A root of zero, or of a number so near it that the slope may overflow; or a zero such as inf ** -a."""
    exponent = saved(node, "exponent")
    if not (isinstance(exponent, Tensor) or 0 < exponent < 1):
        return None
    vanishes = saved(node, "self").abs() <= torch.finfo(torch.get_default_dtype()).tiny
    if isinstance(exponent, Tensor):
        return torch.where(vanishes, exponent < 1, saved(node, "result") == 0)
    return vanishes


def _ends_of_a_tail(node: Node) -> Tensor | None:
    x = saved(node, "other")  # It is kept only if it has a gradient.
    return None if x is None else (x == 0) | (x == torch.inf)


_INFINITE_SLOPES: dict[str, Callable[[Node], Tensor | None]] = {
    "SqrtBackward0": lambda node: saved(node, "result") == 0,
    "PowBackward0": _ends_of_a_power,
    "PowBackward1": _ends_of_a_power,
    "IgammaBackward0": _ends_of_a_tail,
    "IgammacBackward0": _ends_of_a_tail,
    "SpecialErfcxBackward0": lambda node: saved(node, "self") == torch.inf,
    "HypotBackward0": lambda node: saved(node, "result") == 0,
    "Atan2Backward0": lambda node: (saved(node, "self") == 0) & (saved(node, "other") == 0),
    "SpecialEntrBackward0": lambda node: saved(node, "self") == 0,
    **{f"{name}Backward0": lambda node: saved(node, "self").abs() == 1 for name in ("Asin", "Acos", "Acosh")},
}
_KEEPS_A_SLOPE_OF_ONE = {
    f"{name}Backward{overload}"
    for name in ("Clone", "Select", "Slice", "View", "Add", "Sub", "Rsub", "Neg")
    for overload in (0, 1)
}


def nodes_behind(starts: Iterable[Node | None], beyond: Collection[Node] = ()) -> Iterator[Node]:
    """Each operation that `starts` depend on, and themselves, without passing through those in `beyond`."""
    seen, stack = set(beyond), list(starts)
    while stack:
        if (node := stack.pop()) is not None and node not in seen and node.next_functions:
            seen.add(node)
            stack += [earlier for earlier, _ in node.next_functions]
            yield node


def gradients(
    total: Tensor, wanted: Sequence[Tensor], inputs: Sequence[Tensor] = (), silenced: Collection[Node] = ()
) -> list[Tensor | None]:
    """The gradients of the scalar `total`. Nothing passes through the `silenced` nodes.

    Where one of the free `inputs` itself reaches the end of a domain, the slope really is infinite, and is left so.
    """
    with contextlib.ExitStack() as hooks:
        for node in silenced:
            hooks.enter_context(node.register_prehook(lambda grads: (None,) * len(grads)))
            hooks.enter_context(node.register_hook(lambda grads, _: (None,) * len(grads)))
        for node in nodes_behind([total.grad_fn], silenced):
            if node.name() in _INFINITE_SLOPES and not _is_input(node.next_functions[0][0], inputs):
                hooks.enter_context(node.register_prehook(functools.partial(_stopped_at_the_ends, node)))
        return list(torch.autograd.grad(total, wanted, retain_graph=True, allow_unused=True))


def _stopped_at_the_ends(node: Node, grads: tuple[Tensor | None, ...]) -> tuple[Tensor] | None:
    if grads[0] is None or grads[0].is_complex():
        return None
    ends = _INFINITE_SLOPES[node.name()](node)
    return None if ends is None else (torch.where(ends, 0.0, grads[0]),)


def _is_input(node: Node | None, inputs: Sequence[Tensor]) -> bool:
    """Whether `node` gives one of the inputs, perhaps shifted by a constant."""
    while node is not None and node.name() in _KEEPS_A_SLOPE_OF_ONE:
        sources = [earlier for earlier, _ in node.next_functions if earlier is not None]
        node = sources[0] if len(sources) == 1 else None
    return any(getattr(node, "variable", None) is each for each in inputs)

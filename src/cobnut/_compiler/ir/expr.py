"""The compiler's intermediate form: one element of a tensor, as an expression in its indices.

Equal expressions are the same object, so common subexpressions need no search. A *buffer* (an input, a
constant, the result of a reduction) is an expression with no free axes that is read through `load`.
`operations.py` lists every operation.
"""

import contextlib
import enum
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch


class TooLong(Exception):
    """A program has outgrown MAX_EXPRESSIONS."""


class Kind(enum.Enum):
    REAL = "real"  # Integer tensors too: only positions are integers in the kernel.
    BOOL = "bool"
    INDEX = "index"
    BUFFER = "buffer"


class Axis(NamedTuple):
    """A loop variable. It is named by its extent, so broadcasts and most transposes rename nothing."""

    extent: int
    ordinal: int = 0  # Tells apart the dimensions of one tensor that have the same extent.


class Expr:
    __slots__ = ("args", "attr", "axes", "bounds", "cost", "data_size", "kind", "loops", "op", "shape", "varies")

    def __init__(self, op: str, args: tuple["Expr", ...], attr: Any, kind: Kind) -> None:
        self.op, self.args, self.attr, self.kind = op, args, attr, kind
        self.axes: frozenset[Axis] = frozenset().union(*(arg.axes for arg in args))
        self.varies: bool = any(arg.varies for arg in args)  # False if the host can compute it before launch.
        self.loops: frozenset[int] = frozenset().union(*(arg.loops for arg in args))  # The sequential loops it is in.
        self.data_size: int = max((arg.data_size for arg in args), default=0)  # Of the largest constant read.
        self.cost: int = 0  # Rough instructions to compute it again at each point of its axes.
        self.bounds: tuple[int, int] = (0, 0)  # Of an index, inclusive.
        self.shape: tuple[int, ...] = ()  # Of a buffer.


EXPENSIVE = 12
"""The cost from which an expression is stored rather than computed twice."""

MAX_EXPRESSIONS = 60_000
"""C compilers take more than linear time over one long function; near this size they need about a minute."""

_memo: ContextVar[dict[Hashable, Any]] = ContextVar("memo")


@contextlib.contextmanager
def expression_scope() -> Iterator[None]:
    """Expressions are shared within one scope only, so a source never depends on earlier compilations."""
    token = _memo.set({})
    try:
        yield
    finally:
        _memo.reset(token)


def expression_count() -> int:
    return len(_memo.get())


def scoped_dict(name: Hashable) -> dict[Any, Any]:
    """A dictionary that lasts as long as the present `expression_scope`."""
    return _memo.get().setdefault(name, {})


def make(op: str, args: tuple[Expr, ...], attr: Any, kind: Kind, cost: int = 0, **fields: Any) -> Expr:
    """The one expression with this operation, arguments and attribute. Simplifies nothing."""
    memo = _memo.get()
    key = (op, args, attr, kind)
    if key not in memo:
        if len(memo) > MAX_EXPRESSIONS:
            raise TooLong
        node = memo[key] = Expr(op, args, attr, kind)
        for name, value in fields.items():
            setattr(node, name, value)
        if node.varies and kind is not Kind.BUFFER:
            node.cost = min(1000, cost + sum(arg.cost for arg in set(args) if arg.axes == node.axes))
    return memo[key]


def buffer(op: str, args: tuple[Expr, ...], attr: Any, shape: tuple[int, ...], **fields: Any) -> Expr:
    """A buffer whose contents are known only in the kernel."""
    return make(op, args, (shape, attr), Kind.BUFFER, axes=frozenset(), varies=True, shape=shape, **fields)


def in_register(node: Expr) -> bool:
    """Whether every lane keeps the buffer, a scalar, as a variable of its own."""
    return node.op in ("reduction", "cell", "final") and not node.shape


def constant(tensor: torch.Tensor, identity: Hashable = None) -> Expr:
    """A buffer that the host fills. Constants with the same `identity` are one buffer."""
    node = make("constant", (), identity or object(), Kind.BUFFER, shape=tuple(tensor.shape))
    node.data_size = max(1, tensor.numel())
    scoped_dict("constants")[node] = tensor
    return node


def contents(node: Expr) -> torch.Tensor:
    return scoped_dict("constants")[node]


def literal(value: float) -> Expr:
    # NaN is unequal to itself, but a key is first compared by identity.
    value = math.nan if math.isnan(value) else float(value)
    return make("literal", (), value, Kind.REAL)


def largest_integer() -> int:
    """Up to this, a REAL of the model's dtype holds every integer."""
    return int(2 / torch.finfo(torch.get_default_dtype()).eps)


def truth(value: bool) -> Expr:
    return make("literal", (), bool(value), Kind.BOOL)


def is_literal(node: Expr, value: float) -> bool:
    return node.op == "literal" and node.attr == value


def size(axes: Iterable[Axis]) -> int:
    return math.prod(axis.extent for axis in axes)


def walk(roots: Iterable[Expr], enter: Callable[[Expr], bool]) -> Iterator[Expr]:
    """Each expression under `roots` once, arguments first, looking inside those that `enter` accepts.

    There is no recursion, because an unrolled Python loop nests thousands deep.
    """
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, finished = stack.pop()
        if finished:
            yield node
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if enter(node):
                stack.extend((arg, False) for arg in reversed(node.args))

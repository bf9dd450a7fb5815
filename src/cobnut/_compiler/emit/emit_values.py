"""Writes expressions as C, each in the outermost loop that defines its indices.

Variables are named by a counter, so nothing that a user typed reaches the source. A value that is the same for the
whole team has the type `wide`, so in float32 only the work on rows has float32's range and rounding.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from cobnut._compiler.emit.tables import Tables
from cobnut._compiler.emit.template import hole
from cobnut._compiler.ir.evaluate import is_table
from cobnut._compiler.ir.expr import EXPENSIVE, Axis, Expr, Kind, expression_count, in_register, walk
from cobnut._compiler.ir.functions import FUNCTIONS
from cobnut._compiler.ir.positions import affine, flatten, row_major, terms_of, variable
from cobnut._compiler.schedule.steps import Loop

_LONG_PROGRAM = 4000  # Expressions.


def _is_wide(node: Expr) -> bool:
    return in_register(node) or node.op == "parts"


class Memory:
    """Where each buffer lies."""

    def __init__(self, tables: Tables, tuning_rows: Mapping[str, int]) -> None:
        """`tuning_rows` are those of the input's and the output's `Blocks`."""
        self.tables, self._tuning_rows = tables, tuning_rows
        self.scratch_size = 0
        self.totals_size = 2  # Wide numbers that pass between kernels. The result and its failure flag come first.
        self._offsets: dict[Expr, int] = {}
        self.offered: set[Expr] = set()  # Costly scalars that an earlier kernel computes.
        self.handed: dict[Expr, int] = {}  # Those that a later one reads, and where in `totals`.

    def start(self, node: Expr) -> tuple[str, int]:
        if node.op == "constant":
            return self.tables.of_buffer(node, "reals")
        if node.op in ("input", "output"):
            length = self._tuning_rows[node.op]
            row, start = divmod(node.attr[1], length) if length and all(node.shape) else (0, node.attr[1])
            other = "tuning" if node.op == "input" else "reports"
            return f"({other} + {row - 1} * TUNING_STRIDE)" if row else node.op, start
        if _is_wide(node):
            if node not in self._offsets:
                self._offsets[node] = self.totals_size
                self.totals_size += math.prod(node.shape)
            return "totals", self._offsets[node]
        if node not in self._offsets:
            self._offsets[node] = self.reserve(math.prod(node.shape))
        return "scratch", self._offsets[node]

    def hand_over(self, scalar: Expr) -> int:
        if scalar not in self.handed:
            self.handed[scalar] = self.totals_size
            self.totals_size += 1
        return self.handed[scalar]

    def reserve(self, count: int) -> int:
        """The offset of so many new numbers of scratch."""
        offset = self.scratch_size + -self.scratch_size % (32 if count >= 2**14 else 8 if count >= 8 else 1)
        self.scratch_size = offset + count
        return offset

    def pointer(self, node: Expr) -> str:
        array, offset = self.start(node)
        return f"{array} + {hole(offset)}"


class Values:
    """Declares the values that one loop after another needs. Scalars outlive the loop that first used them."""

    def __init__(self, memory: Memory, simd: bool) -> None:
        self.memory = memory
        self._simd = simd
        # In a long, unrolled function, inlining each exponential would multiply the compiler's time.
        self._outlines = expression_count() > _LONG_PROGRAM
        self.outlined: dict[str, str] = {}  # C definitions, by operation.
        self._counter = itertools.count()
        self._names: dict[Expr, str] = {}
        self._local: list[Expr] = []
        self._private: Mapping[Expr, str] | None = None
        self._placed: Mapping[Expr, Callable[[Expr, Sequence[Expr]], str]] = {}

    @contextlib.contextmanager
    def placing(self, placed: Mapping[Expr, Callable[[Expr, Sequence[Expr]], str]]) -> Iterator[None]:
        """Within this, each of these buffers has a function that takes the place of `element`."""
        self._placed = placed
        yield
        self._placed = {}

    @contextlib.contextmanager
    def in_member(self, member: Expr, private: Mapping[Expr, str]) -> Iterator[None]:
        """The body of members that run side by side. `private` has C for an element of each one's own buffers."""
        with self.scope(member):
            self._private = private
            yield
            self._private = None

    def begin(self, loop: Loop, table_block: int = 0) -> None:
        """If tables are read in blocks, the loop must name its `block`, and its row in that as `own0`."""
        for node in self._local:
            del self._names[node]
        self._loop, self._local = loop, []
        self.lines: list[list[str]] = [[] for _ in range(len(loop.order) + 1)]  # By depth.
        self.reads: set[Expr] = set()
        self.costs = [0] * len(self.lines)
        self._table_block, self.reads_blocks = table_block, False

    @contextlib.contextmanager
    def scope(self, iteration: Expr) -> Iterator[None]:
        """The body of a sequential loop. Names end with it, as in C, and what an earlier pass computed is stale."""
        self.begin(Loop((), None, []))
        outside = {
            node: name
            for node, name in self._names.items()
            if node.kind is Kind.BUFFER or node.loops.isdisjoint(iteration.loops)
        }
        self._names = dict(outside)
        yield
        self._names, self._local = outside, []

    def new_name(self, prefix: str) -> str:
        return f"{prefix}{next(self._counter)}"

    def bind(self, node: Expr, name: str) -> None:
        self._names[node] = name

    def name_of(self, register: Expr) -> str:
        return self._names[register]

    def costly_scalars(self) -> dict[str, Expr]:
        """Those that it has computed and no earlier kernel did, by name."""
        return {
            name: node
            for node, name in self._names.items()
            if node.kind is Kind.REAL
            and node.cost >= EXPENSIVE
            and not (node.axes or node.loops or node in self.memory.offered)
        }

    def index_name(self, axis: Axis) -> str:
        return f"i{self._loop.order.index(axis)}"

    def operand(self, root: Expr, narrow: bool) -> str:
        """C for the value of `root`; `narrow` asks for the rows' precision."""
        for node in walk([root], self._is_composite):
            if node not in self._names and node.kind is not Kind.BUFFER:
                self._declare(node)
        return self._spelled(root, narrow)

    def element(self, target: Expr, indices: Sequence[Expr]) -> str:
        if target in self._placed:
            return self._placed[target](target, indices)
        if self._private and target in self._private:
            return self._private[target].format(self.operand(flatten(indices, row_major(target.shape)), False))
        array, offset = self.memory.start(target)
        return f"{array}[{self.operand(flatten(indices, row_major(target.shape), offset), False)}]"

    def _is_composite(self, node: Expr) -> bool:
        is_read = node.op == "load" or node in self._loop.reloads or node in self.memory.offered or is_table(node)
        return not (is_read or node in self._names)

    def _spelled(self, node: Expr, narrow: bool) -> str:
        return (
            f"(real){self._names[node]}" if narrow and node.kind is Kind.REAL and not node.axes else self._names[node]
        )

    def _declare(self, node: Expr) -> None:
        text = self._expression(node)
        if node.op in ("literal", "axis", "affine") and not is_table(node):
            self._names[node] = f"({text})" if text.startswith("-") or " " in text else text
        else:
            self._names[node] = self.new_name("v")
            depth = max((self._loop.order.index(axis) + 1 for axis in node.axes), default=0)
            narrow = node.axes and not (node.op == "load" and _is_wide(node.args[0]))
            kind = "int" if node.kind is not Kind.REAL else "real" if narrow else "wide"
            self.lines[depth].append(f"const {kind} {self._names[node]} = {text};")
            self.costs[depth] += FUNCTIONS[node.op].cost if node.op in FUNCTIONS and node.varies else 1
        if node.axes:
            self._local.append(node)

    def _expression(self, node: Expr) -> str:
        if node in self._loop.reloads:
            return self._expression(self._loop.reloads[node])
        if node in self.memory.offered:
            return f"totals[{hole(self.memory.hand_over(node))}]"
        if is_table(node):
            return self._table(node)
        if node.op == "load":
            self.reads.add(node.args[0])
            return self._names.get(node.args[0]) or self.element(node.args[0], node.args[1:])
        args = [self._spelled(arg, narrow=bool(node.axes)) for arg in node.args]
        match node.op:
            case "literal":
                return hole(int(node.attr) if node.kind is Kind.BOOL else node.attr)
            case "axis":
                return self.index_name(node.attr)
            case "part":
                return "part"
            case "affine":
                terms, offset = terms_of(node)
                parts = [
                    arg if factor == 1 else f"{hole(factor)} * {arg}"
                    for arg, (_, factor) in zip(args, terms, strict=True)
                ]
                return " + ".join([*parts, hole(offset)] if offset or not parts else parts)
            case "quotient":
                return f"{args[0]} / {hole(node.attr)}"
            case "within":
                return f"({args[0]} >= {hole(node.attr[0])}) & ({args[0]} <= {hole(node.attr[1])})"
            case "from_index":
                return args[0]
            case "to_index":
                return f"clamped_index({args[0]}, {hole(node.attr)})"
            case "select":
                return "{} ? {} : {}".format(*args)
            case "sub" if all(arg.op == "mul" and arg.varies for arg in node.args):
                # A fused multiply-add would round one product and not the other, so that equal ones left a difference.
                return "{0} == {1} ? 0 * {0} : {0} - {1}".format(*args)
        in_loop = bool(node.axes) or self._private is not None
        if source := FUNCTIONS[node.op].source:
            self.outlined[source] = source
        elif self._outlines and not in_loop and FUNCTIONS[node.op].cost > 1:
            return self._outlined_call(node.op, args)
        return FUNCTIONS[node.op].in_c(args, in_loop)

    def _outlined_call(self, op: str, args: list[str]) -> str:
        names = ["a", "b"][: len(args)]
        head = f"OUTLINED_FUNCTION wide outlined_{op}({', '.join('wide ' + name for name in names)})"
        self.outlined[op] = f"{head} {{ return {FUNCTIONS[op].in_c(names, in_loop=False)}; }}"
        return f"outlined_{op}({', '.join(args)})"

    def _table(self, node: Expr) -> str:
        # Neighbouring lanes read neighbouring elements.
        axes = sorted(
            (axis for axis in self._loop.order if axis in node.axes),
            key=lambda axis: axis == self._loop.lane_axis,
        )
        tables, is_flag = self.memory.tables, node.kind is Kind.BOOL and bool(axes)
        block = self._table_block if axes[1:] and axes[-1] == self._loop.lane_axis else 0
        array, offset, bit = (
            tables.of_flag(node, axes, self._simd, block) if is_flag else (*tables.of_expression(node, axes, block), 0)
        )
        indices, extents, start = list(map(variable, axes)), [axis.extent for axis in axes], ""
        if block:
            indices[-1], extents[-1], self.reads_blocks = affine([], 0), block, True
            start = f"{hole(math.prod(extents))} * block + own0 + "
        element = f"{array}[{start}{self.operand(flatten(indices, row_major(extents), offset), False)}]"
        if is_flag:
            return f"({element if array == 'indices' else f'bits_of({element})'} & {bit}) != 0"
        return element + (" != 0" if node.kind is Kind.BOOL else "")

"""Writes the members of a loop as C in which each runs alone, with no barrier and no sum across lanes.

On a GPU a member is a lane's ordinary code. On the host a block of members keeps in step: each run of statements
becomes a SIMD loop over the block, and a variable that outlives its run becomes an array. A loop that ends on a
condition goes on until it has ended for the whole block, and leaves the finished members' states alone.
"""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cobnut._compiler.emit.emit_loops import FOLD, braced, sequential_head
from cobnut._compiler.emit.emit_values import Memory, Values
from cobnut._compiler.emit.template import hole
from cobnut._compiler.ir.expr import Expr, in_register, size
from cobnut._compiler.schedule.steps import IDENTITY, Assign, Fill, Loop, Repeat, Step, Write, private_buffers

_MOST_LOCAL = 512  # Numbers. A GPU sets so much aside for every thread that it could run.
_DECLARATION = re.compile(r"(?:const )?(wide|real|int) (\w+) = ")
_ELEMENT = re.compile(r"\b(?:scratch|reals|indices)\[([^][]*)\]")
_LONG_SERIES, _STEPS_AHEAD = 2**13, 3  # The first is of the steps of all members.
_WORD = re.compile(r"\b[a-z]+\d+\b")


class _Block(NamedTuple):
    """Control flow that all members of a block share."""

    head: str
    body: list["_Code"]


class _Exit(NamedTuple):
    """Leaves the loop around it, once this flag is zero for all members."""

    flag: str


class _Prefetch(NamedTuple):
    """Asks the host for the block's part of an array. `element` is that of member k."""

    element: str


_Code = str | _Block | _Exit | _Prefetch


class MemberWriter:
    """`lines` is the C, and `work` the rough instructions of one member's iteration."""

    def __init__(self, step: Repeat, values: Values, memory: Memory, simd: bool, parts: int) -> None:
        count, self._values, self._simd = step.iteration.attr[1], values, simd
        self._block = (16 if count >= 64 else min(8, 2 ** int(math.log2(count)))) if simd else 1
        self._count = count
        self._running: str | None = None  # Whether the member is still in the innermost conditional loop.
        self.work, self.reads, self.written = 0, set[Expr](), set[Expr]()
        self._private, declarations = self._allocate(private_buffers(step), memory, count)
        with values.in_member(step.iteration, self._private):
            values.bind(step.iteration, "(member + k)" if simd else "member")
            code = self._steps(step.body)
        part, extent = "part" if parts > 1 else "0", hole(count)
        if simd:
            head = f"FOR_MEMBER_BLOCKS(member, {part}, {parts}, {extent}, {self._block})"
            self.lines = braced(head, declarations + self._in_step(code))
        else:
            head = f"ROLLED for (int member = {part} * LANES + LANE; member < {extent}; member += {parts} * LANES)"
            self.lines = braced(head, declarations + _alone(code))

    def _allocate(self, buffers: Sequence[Expr], memory: Memory, count: int) -> tuple[dict[Expr, str], list[str]]:
        """C for an element of each buffer, and declarations. The smallest are local, so registers can hold them."""
        elements, declarations, room = {}, [], _MOST_LOCAL
        for each in sorted(buffers, key=lambda each: math.prod(each.shape)):
            room -= (length := max(1, math.prod(each.shape)))
            if room >= 0:
                name = self._values.new_name("own")
                elements[each] = name + "[{}]" + "[k]" * self._simd
                declarations.append(f"real {name}[{length}]" + f"[{self._block}]" * self._simd + ";")
            else:
                offset = hole(memory.reserve(length * count))
                elements[each] = f"scratch[{offset} + ({{}}) * {hole(count)} + member{' + k' * self._simd}]"
        return elements, declarations

    def _steps(self, steps: Sequence[Step]) -> list[_Code]:
        code: list[_Code] = []
        for step in steps:
            match step:
                case Loop():
                    code += self._loop(step)
                case Fill():
                    statement = f"{self._private[step.target].format('i')} = {hole(step.value)};"
                    code.append(_Block(f"for (int i = 0; i < {math.prod(step.target.shape)}; i++)", [statement]))
                case Assign():
                    code += self._assign(step)
                case Repeat():
                    code += self._repeat(step)
        return code

    def _scalars(self, nodes: Sequence[Expr]) -> tuple[list[_Code], list[str]]:
        self._values.begin(loop := Loop((), None, []))
        names = [self._values.operand(node, narrow=False) for node in nodes]
        self._note(loop)
        return list(self._values.lines[0]), names

    def _note(self, loop: Loop) -> None:
        self.reads |= self._values.reads
        self.written |= {write.target for write in loop.writes}
        self.work += sum(cost * size(loop.order[:depth]) for depth, cost in enumerate(self._values.costs))

    def _update(self, cell: str, value: str) -> str:
        return f"{cell} = {self._running} ? {value} : {cell};" if self._running else f"{cell} = {value};"

    def _assign(self, step: Assign) -> list[_Code]:
        code, names = self._scalars([write.value for write in step.writes])
        for write, value in zip(step.writes, names, strict=True):
            if step.declares:
                self._values.bind(write.target, name := self._values.new_name("state"))
                code.append(f"wide {name} = {value};")
            else:
                code.append(self._update(self._values.name_of(write.target), value))
        return code

    def _repeat(self, step: Repeat) -> list[_Code]:
        (code, _), counter = self._scalars(step.scalars), self._values.new_name("t")
        outer, body = self._running, list[_Code]()
        if step.condition:
            flag, test = self._values.new_name("running"), f"{self._values.name_of(step.condition)} != 0"
            body += [f"const int {flag} = {f'{outer} & ({test})' if outer else test};", _Exit(flag)]
            self._running = flag if self._simd else None
        with self._values.scope(step.iteration):
            self._values.bind(step.iteration, counter)
            body += self._steps(step.body)
        self._running = outer
        if self._simd and self._count * step.iteration.attr[1] >= _LONG_SERIES:
            body = [*_prefetches(body, counter, -_STEPS_AHEAD if step.reverse else _STEPS_AHEAD), *body]
        return [*code, _Block(f"ROLLED {sequential_head(step, counter)}", body)]

    def _loop(self, loop: Loop) -> list[_Code]:
        values, body = self._values, list[_Code]()
        sums: list[list[tuple[str, Write]]] = [[] for _ in range(len(loop.order) + 1)]  # By their depth.
        values.begin(loop)
        for write in loop.writes:
            value, depth = values.operand(write.value, narrow=False), loop.depth_of(write)
            if write.operation and depth < len(loop.order):
                sums[depth].append((values.new_name("sum"), write))
                body.append(FOLD[write.operation].format(sums[depth][-1][0], value))
            else:
                body.append(self._store(loop, write, value))
        ends = [
            [self._store(loop, write, name) for name, write in own if not in_register(write.target)] for own in sums
        ]
        code = [*values.lines[-1], *body]
        for depth, axis in reversed(list(enumerate(loop.order))):
            starts = [f"wide {name} = {hole(IDENTITY[str(write.operation)])};" for name, write in sums[depth]]
            head = f"for (int i{depth} = 0; i{depth} < {hole(axis.extent)}; i{depth}++)"
            code = [*values.lines[depth], *starts, _Block(head, code), *ends[depth]]
        for name, write in sums[0]:
            if in_register(write.target):
                values.bind(write.target, name)
        self._note(loop)
        return code

    def _store(self, loop: Loop, write: Write, value: str) -> str:
        element = self._values.element(write.target, write.indices)
        if loop.adds_to_memory(write):
            return FOLD[str(write.operation)].format(element, value)
        return self._update(element, value) if write.target.op == "cell" else f"{element} = {value};"

    def _in_step(self, code: Sequence[_Code]) -> list[str]:
        runs = list(_runs(code))
        uses = Counter(word for run in runs for word in set(_WORD.findall(" ".join(run))))
        declared = (found for run in runs for line in run if (found := _DECLARATION.match(line)))
        arrays = {found[2] for found in declared if uses[found[2]] > 1}

        def statement(line: str) -> str:
            if (found := _DECLARATION.match(line)) and found[2] in arrays:
                line = line[found.start(2) :]
            return _WORD.sub(lambda word: word[0] + "[k]" * (word[0] in arrays), line)

        def written(items: Sequence[_Code]) -> list[str]:
            lines = []
            for is_run, group in itertools.groupby(items, lambda item: isinstance(item, str)):
                if is_run:
                    run = list(map(str, group))
                    lasting = (found for line in run if (found := _DECLARATION.match(line)) and found[2] in arrays)
                    lines += [f"{found[1]} {found[2]}[{self._block}];" for found in lasting]
                    lines += braced(f"FOR_LANES(k, {self._block})", list(map(statement, run)))
                    continue
                for item in group:
                    if isinstance(item, _Block):
                        lines += braced(item.head, written(item.body))
                    elif isinstance(item, _Exit):
                        lines.append(f"if (!any_member({item.flag}, {self._block})) break;")
                    elif isinstance(item, _Prefetch):
                        lines.append(f"for (int k = 0; k < {self._block}; k += 8) __builtin_prefetch(&{item.element});")
            return lines

        return written(code)


def _prefetches(body: Sequence[_Code], counter: str, ahead: int) -> list[_Prefetch]:
    """Of what a later iteration will read or write. A series' items lie too far apart for the processor to foresee."""
    elements = (found for line in body if isinstance(line, str) for found in _ELEMENT.finditer(line))
    own = (found[0] for found in elements if set(re.findall(r"[a-z]\w*", found[1])) == {counter, "member", "k"})
    return [_Prefetch(each.replace(counter, f"({counter} + {ahead})")) for each in dict.fromkeys(own)]


def _runs(code: Sequence[_Code]) -> Iterator[list[str]]:
    """The statements between control flow. An exit counts as one, since it reads its flag."""
    for is_run, group in itertools.groupby(code, lambda item: isinstance(item, str)):
        if is_run:
            yield list(map(str, group))
            continue
        for item in group:
            if isinstance(item, _Block):
                yield from _runs(item.body)
            elif isinstance(item, _Exit):
                yield [item.flag]


def _alone(code: Sequence[_Code]) -> list[str]:
    lines = []
    for item in code:
        if isinstance(item, _Block):
            lines += braced(item.head, _alone(item.body))
        elif not isinstance(item, _Prefetch):
            lines.append(f"if (!{item.flag}) break;" if isinstance(item, _Exit) else item)
    return lines

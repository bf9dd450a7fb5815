"""Which steps must wait for which, from the buffers that each reads and writes."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from cobnut._compiler.build.externals import external_of
from cobnut._compiler.ir.expr import Expr, Kind, size, walk
from cobnut._compiler.schedule.steps import (
    AddParts,
    Assign,
    Barrier,
    CallTorch,
    Fill,
    Loop,
    PrefixSum,
    Repeat,
    Routine,
    Step,
    SumSegments,
    Tiles,
    Write,
    flattened,
)


class Access(NamedTuple):
    reads: set[Expr]
    writes: set[Expr]
    pieces: set[Expr]  # Buffers in which it stores to elements that no other piece does.


def predecessors(runs: Sequence[Sequence[Step]], scalars: Sequence[Expr]) -> list[set[int]]:
    """For each run of steps, and then for the reading of `scalars`, the earlier runs that it must follow."""
    reader = _Reader()
    accesses = [*map(reader.access, runs), Access(reader.buffers(scalars), set(), set())]
    reading, writing, piecing = (defaultdict[Expr, list[int]](list) for _ in range(3))
    found = []
    for number, access in enumerate(accesses):
        conflicts = [
            (access.reads | access.writes, (writing, piecing)),
            (access.writes | access.pieces, (writing, reading)),
        ]
        found.append({run for used, kinds in conflicts for each in used for kind in kinds for run in kind[each]})
        for used, kind in zip(access, (reading, writing, piecing), strict=True):
            for each in used:
                kind[each].append(number)
    return found


def _is_piece(write: Write) -> bool:
    """A loop that writes all of an assembly may be the fill that goes before its pieces."""
    return write.target.op in ("assembly", "output") and size(write.kept) < math.prod(write.target.shape)


def buffers_used(steps: Sequence[Step], scalars: Sequence[Expr]) -> set[Expr]:
    reader = _Reader()
    return reader.buffers(scalars).union(*reader.access(steps))


class _Reader:
    def __init__(self) -> None:
        self._behind: dict[Expr, frozenset[Expr]] = {}  # Of scalars, which many steps share.

    def access(self, steps: Sequence[Step]) -> Access:
        reads, writes, pieces = access = Access(set(), set(), set())
        for step in flattened(steps):
            match step:
                case Loop() | Assign():
                    reloads = step.reloads if isinstance(step, Loop) else {}
                    reads |= self.buffers((each for write in step.writes for each in write.reads), reloads)
                    for write in step.writes:
                        (pieces if _is_piece(write) else writes).add(write.target)
                case Fill() | PrefixSum():
                    writes.add(step.target)
                case Routine():
                    reads.update(step.operands)
                    writes.add(step.target)
                case SumSegments():
                    reads.add(step.partial)
                    writes.add(step.target)
                case CallTorch():
                    reads.update(step.node.args)
                    writes.update(external_of(step.node).results)
                case Repeat():
                    reads |= self.buffers([*step.scalars, *filter(None, [step.condition])])
                case AddParts():
                    writes.update(step.tiles.sums)
                case _ if not isinstance(step, Barrier | Tiles):
                    raise TypeError(f"The buffers of a step of the kind {type(step).__name__} are not known.")
        return access

    def buffers(self, roots: Iterable[Expr], reloads: Mapping[Expr, Expr] | None = None) -> set[Expr]:
        stored, found = reloads or {}, set[Expr]()
        for node in walk(roots, lambda each: bool(each.axes) and each.varies and each not in stored):
            if node in stored:
                found.add(stored[node].args[0])
            elif not node.axes:
                found |= self._of_scalar(node)
        return found

    def _of_scalar(self, root: Expr) -> frozenset[Expr]:
        behind = self._behind
        for node in walk([root], lambda each: each.varies and each.kind is not Kind.BUFFER and each not in behind):
            if node in behind:
                continue
            if not node.varies or node.op == "input":
                behind[node] = frozenset()
            elif node.kind is Kind.BUFFER:
                behind[node] = frozenset([node])
            else:
                behind[node] = frozenset().union(*(behind[arg] for arg in node.args))
        return behind[root]

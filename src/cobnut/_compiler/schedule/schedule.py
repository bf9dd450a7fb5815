"""Orders the writes, and puts those over the same domain into one loop."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from cobnut._compiler.build.recurrences import copy_of
from cobnut._compiler.ir.evaluate import is_table
from cobnut._compiler.ir.expr import EXPENSIVE, Axis, Expr, Kind, buffer, in_register, size, walk
from cobnut._compiler.ir.functions import FUNCTIONS
from cobnut._compiler.ir.passes import after_pass
from cobnut._compiler.ir.positions import variable
from cobnut._compiler.ir.substitute import load, replace
from cobnut._compiler.schedule.scatters import in_pieces, may_reorder, reordered, tile_for
from cobnut._compiler.schedule.segments import Chunks, has_few_rows_a_group, without_chunks
from cobnut._compiler.schedule.steps import (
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
    Tile,
    Write,
    flattened,
    loop_over,
    with_fills,
)
from cobnut._compiler.schedule.writes import has_gaps, hoisted, invariants, note_read_results, parts_of, phases_of

_FOLLOWS = 5  # Rough instructions that cost less than a store and a load.
_BEYOND_THE_CACHE, _LONG_SIDE = 2**16, 64  # Elements.
_TURNS_IN_THE_CACHE = 16  # Elements for each lane of a GPU, whose chains share one cache.
_MODEST = 80  # Rough instructions that take as long as storing a number in memory and reading it back.


def schedule(outputs: Sequence[Write], scalars: Sequence[Expr], simd: bool, room: int | None = None) -> list[Step]:
    """The steps that carry out `outputs` and fill what `scalars` read. With `simd`, lanes hold short loops only.

    `room` is how many of a GPU's lanes fall to each chain, if the steps are to be cut into stages.
    """
    note_read_results([*(write.value for write in outputs), *scalars])
    scheduler = _Scheduler(simd, room)
    scheduler.run([*outputs, *scalars])
    after_pass("schedule", scheduler.steps, scalars)
    return scheduler.steps


def _scalars_of(roots: Sequence[Expr]) -> list[Expr]:
    nodes = walk(roots, lambda each: bool(each.axes) and each.varies and each.op != "load")
    return [each for each in nodes if not each.axes and each.kind is not Kind.BUFFER]


def _is_quicker_again(node: Expr, room: int | None) -> bool:
    """Whether it is a modest function of rows and of columns, as a kernel matrix is, and too large for a cache."""
    fewest = min(_BEYOND_THE_CACHE, _TURNS_IN_THE_CACHE * room) if room else _BEYOND_THE_CACHE
    if len(node.axes) < 2 or size(node.axes) < fewest or min(node.axes).extent < _LONG_SIDE:
        return False
    nodes = [each for each in walk([node], lambda each: each.axes == node.axes) if each.axes == node.axes]
    if sum(each.op == "load" or is_table(each) for each in nodes) > bool(room):  # A GPU may read one matrix for it.
        return False
    return sum(FUNCTIONS[each.op].cost for each in nodes if each.op in FUNCTIONS) <= _MODEST


class _Scheduler:
    def __init__(self, simd: bool, room: int | None = None) -> None:
        self.steps: list[Step] = []
        self._simd, self._room = simd, room
        self._ready: set[Expr] = set()  # Expressions whose buffers are all filled.
        self._started: set[Expr] = set()
        self._computed_in: dict[Expr, Loop] = {}
        self._kept: dict[Expr, Expr] = {}

    def run(self, outputs: Sequence[Expr | Write]) -> None:
        """List scheduling over writes and the expressions between them, in time linear in their number."""
        needs, users = self._dependencies(outputs)
        runnable: dict[tuple[Axis, ...], list[Write]] = defaultdict(list)
        released: list[Expr | Write] = [item for item, count in needs.items() if not count]
        while released or runnable:
            if released:
                item = released.pop()
                if isinstance(item, Write):
                    runnable[item.domain].append(item)
                    continue
                self._complete(item)
                finished: Sequence[Expr | Write] = [item]
            else:
                # The smallest loop first: by the time that a large one must run, most of its work is ready.
                finished = runnable.pop(min(runnable, key=size))[::-1]
                self._fuse([write for write in finished if isinstance(write, Write)])
            for user in (user for each in finished for user in users[each]):
                needs[user] -= 1
                if not needs[user]:
                    released.append(user)

    def _dependencies(
        self, outputs: Sequence[Expr | Write]
    ) -> tuple[dict[Expr | Write, int], dict[Expr | Write, list[Expr | Write]]]:
        needs: dict[Expr | Write, int] = {}
        users: dict[Expr | Write, list[Expr | Write]] = defaultdict(list)
        stack: list[Expr | Write] = list(outputs)
        while stack:
            item = stack.pop()
            if item in needs:
                continue
            parts: Iterable[Expr | Write] = item.reads if isinstance(item, Write) else parts_of(item)
            waiting = [
                part
                for part in dict.fromkeys(parts)
                if isinstance(part, Write) or (part.varies and part not in self._ready)
            ]
            needs[item] = len(waiting)
            for part in waiting:
                users[part].append(item)
            stack += waiting
        return needs, users

    def _complete(self, node: Expr) -> None:
        if node in self._ready:
            return
        self._ready.add(node)
        self._start(node)
        if node.op == "prefix_sum":
            self.steps.append(PrefixSum(node, *node.attr[1]))
        elif node.op == "routine":
            self.steps.append(Routine(node.attr[1][0], node, node.args[1:], node.attr[1][1]))
        elif node.op == "external":
            self.steps.append(CallTorch(node))
        elif node.op == "recurrence":
            (self._members if node.attr[1].member else self._repeat)(node)

    def _members(self, node: Expr) -> None:
        """They run side by side, unless one needs the whole team."""
        member = _Scheduler(simd=False)
        member._ready = self._ready - {node}
        member.run([each for each in invariants(node, of_one_member=True) if each not in self._ready])
        member._repeat(node)
        is_plain = all(
            isinstance(each, Loop | Fill | Assign | Barrier) or (isinstance(each, Repeat) and not each.side_by_side)
            for each in flattened(member.steps)
        )
        scalars = _scalars_of(invariants(node))
        self.steps.append(Repeat(node.attr[1].member, False, None, scalars, member.steps, side_by_side=is_plain))

    def _repeat(self, node: Expr) -> None:
        """The body has a scheduler of its own: what it computes holds for one iteration."""
        recurrence, phases = node.attr[1], phases_of(node)
        body = _Scheduler(self._simd)
        body._ready = set(self._ready)
        body._set(phases.restore, declares=True)
        body.run([*phases.keep, *(each for write in phases.update for each in write.reads)])
        update = phases.update
        if memory := {write.target for write in update if not in_register(write.target)}:
            update = body._read_ahead(update, memory)
            body.steps.append(Barrier())
        body._set(update, declares=False)
        scalars = _scalars_of(invariants(node, of_one_member=True))
        condition = recurrence.carried[0].cell if recurrence.conditional else None
        self._set(phases.start, declares=True)
        self.steps.append(Repeat(recurrence.iteration, recurrence.reverse, condition, scalars, body.steps))
        self._set(phases.finish, declares=True)

    def _read_ahead(self, update: list[Write], memory: set[Expr]) -> list[Write]:
        """Registers are updated last, so a next value that reads the state's memory is computed before that changes."""
        copies = {
            write.target: copy_of(write.target)
            for write in update
            if in_register(write.target)
            and not memory.isdisjoint(walk([write.value], lambda each: each.kind is not Kind.BUFFER))
        }
        if copies:
            self._set([each._replace(target=copies[each.target]) for each in update if each.target in copies], True)
        return [
            each._replace(value=load(copies[each.target], ())) if each.target in copies else each for each in update
        ]

    def _set(self, writes: list[Write], declares: bool) -> None:
        registers = [write for write in writes if in_register(write.target)]
        self.run([write.value for write in registers] + [write for write in writes if write not in registers])
        self.steps.append(Assign(registers, declares))

    def _start(self, target: Expr) -> None:
        if target.op == "assembly" and target not in self._started:
            self._started.add(target)
            self.steps += [Fill(target, 0.0)] if has_gaps(target) else []

    def _fuse(self, writes: list[Write]) -> None:
        for write in writes:
            self._start(write.target)
        if not self._simd and all(has_few_rows_a_group(write) for write in writes if write.key):
            stores, finishes = without_chunks(writes)
            self._plain_loop(stores)
            self.steps += finishes
        elif tile := tile_for(writes, self._simd, self._room):
            self._tiled_loop(writes, tile)
        else:
            self._loop_for_each_key(writes)

    def _loop_for_each_key(self, writes: list[Write]) -> None:
        plain = [write for write in writes if write.key is None]
        scatters: dict[tuple[Expr, Axis, int], list[Write]] = defaultdict(list)
        for write in writes:
            if write.key:
                scatters[write.key, write.target.attr[1][0], write.target.shape[-1]].append(write)
        # A sum over the rows can take them in any order, so if there is just one scatter they share its loop.
        if len(scatters) == 1:
            (_, rows, _), group = next(iter(scatters.items()))
            if all(write.operation == "SUM" and rows not in write.kept for write in plain):
                group += plain
                plain = []
        if plain:
            self._plain_loop(plain)
        for (key, rows, groups), group in scatters.items():
            self._chunked_loop(Chunks(key, rows, groups, self._room), group)

    def _plain_loop(self, writes: list[Write]) -> None:
        reloads, fresh = self._reloads(writes)
        loop = self._append_loop(writes, reloads)
        self._computed_in.update(dict.fromkeys(fresh, loop))

    def _tiled_loop(self, writes: list[Write], tile: int) -> None:
        reloads, fresh = self._reloads(writes)
        if not self._simd and not reloads and may_reorder(writes):
            writes, fresh = reordered(writes, tile), []
        if self._simd:
            loop, finishes = loop_over(writes, simd=True), list[SumSegments]()
            loop.tile = Tile(tile, {})
        else:
            loop, finishes = in_pieces(writes, tile)
        loop.reloads = reloads
        self.steps += [*with_fills(loop), *finishes]
        self._computed_in.update(dict.fromkeys(fresh, loop))

    def _chunked_loop(self, chunks: Chunks, writes: list[Write]) -> None:
        reloads, _ = self._reloads(writes)
        axes = frozenset(writes[0].domain)
        rewritten = [chunks.rewrite(write._replace(value=replace(write.value, reloads, axes))) for write in writes]
        sums = [write for write, _ in rewritten]
        finishes = [finish for _, finish in rewritten if finish]
        after_pass("segments", sums, finishes)
        if loop_over(sums, self._simd).order[0] != chunks.lane_axis:
            sums = [write._replace(value=hoisted(write.value, write.domain)) for write in sums]
            self.run([write.value for write in sums])
        self._append_loop(sums, {})
        self.steps += finishes

    def _append_loop(self, writes: list[Write], reloads: dict[Expr, Expr]) -> Loop:
        loop = loop_over(writes, self._simd)
        loop.reloads = reloads
        self.steps += with_fills(loop)
        return loop

    def _reloads(self, writes: list[Write]) -> tuple[dict[Expr, Expr], list[Expr]]:
        """Has earlier loops store what is costly to compute again. Also returns what is new in this loop."""
        domain = writes[0].domain
        axes = frozenset(domain)

        def costly(node: Expr) -> bool:
            return bool(axes) and node.axes == axes and node.cost >= EXPENSIVE

        def known(node: Expr) -> bool:
            return node.kind is Kind.REAL and node in self._computed_in and not _is_quicker_again(node, self._room)

        reached = walk((write.value for write in writes), lambda node: costly(node) and not known(node))
        nodes = list(filter(costly, reached))
        reloads = {node: self._keep(node, domain) for node in self._worth_keeping(list(filter(known, nodes)), axes)}
        return reloads, [node for node in nodes if not known(node)]

    def _worth_keeping(self, wanted: list[Expr], axes: frozenset[Axis]) -> list[Expr]:
        """Those of `wanted` that do not follow cheaply from the others."""
        candidates, chosen, costs = set(wanted), [], dict[Expr, int]()
        for node in walk(wanted, lambda each: each.axes == axes and each.cost >= EXPENSIVE and each not in self._kept):
            if node.axes != axes or node.cost < EXPENSIVE:
                costs[node] = node.cost if node.axes == axes else 0
                continue
            own = FUNCTIONS[node.op].cost if node.op in FUNCTIONS else 1
            costs[node] = EXPENSIVE if node in self._kept else own + sum(costs[arg] for arg in set(node.args))
            if node in candidates and costs[node] > _FOLLOWS:
                chosen.append(node)
                costs[node] = 1
        return chosen

    def _keep(self, node: Expr, domain: tuple[Axis, ...]) -> Expr:
        if node not in self._kept:
            memory = buffer("kept", (node,), None, tuple(axis.extent for axis in domain))
            indices = tuple(map(variable, domain))
            self._computed_in[node].writes.append(Write(memory, indices, node, domain))
            self._kept[node] = load(memory, indices)
            self._ready.add(memory)
        return self._kept[node]

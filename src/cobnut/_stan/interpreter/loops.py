"""Runs the turns of a loop side by side where that gives the program's result, and otherwise one by one.

Either way the graph does not grow with the turns, since the nodes from one place are merged later.
"""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from cobnut._stan.dataflow import ops
from cobnut._stan.dataflow.boxes import Array, has_boxes, number
from cobnut._stan.interpreter.effects import breaks, effects_of, fixed_exit, values_read
from cobnut._stan.interpreter.statements import Statements
from cobnut._stan.interpreter.tuples import Variables, each_member, members
from cobnut._stan.machine.lanes import Lanes
from cobnut._stan.machine.places import Place
from cobnut._stan.machine.variables import Variable
from cobnut._stan.syntax import nodes as n
from cobnut._stan.syntax.positions import StanError

MOST_TURNS = 100_000
"""Of one `while` loop on data."""

MOST_MASKED_TURNS = 200
"""Of one loop whose end depends on parameters. A kernel always takes them all."""

_MOST_FORECASTS, _RECENT_FACTS = 3, 4
_effects_of = functools.lru_cache(4096)(effects_of)


class Loops(Statements):
    def run_loop(self, loop: n.For | n.While) -> None:
        if isinstance(loop, n.While):
            return self._one_by_one(loop, lambda _: self._scalar(loop.condition), None)
        machine, (first, last, container) = self.machine, self._range(loop)
        # Stan reads the end again at every turn.
        end = getattr(loop.over, "last", None)
        moving = end if values_read(end).intersection(_effects_of(loop.body).assigned) else None
        is_open = has_boxes(first) or has_boxes(last) or moving
        if not is_open and (last < first).all():
            return
        may_leave = _effects_of(loop.body).may_leave
        if may_leave and not is_open and (reached := self._last_before_break(loop, first, last, container)) is not None:
            last, may_leave = reached, False
        while not (is_open or may_leave or self._must_take_turns(loop)):
            if self._side_by_side(loop, first, last, container):
                return
        ends = Variable(first, machine.lanes), Variable(last, machine.lanes)

        def index(turn: int) -> Array:
            machine.at(loop, "index")
            return machine.apply(ops.ADD, ends[0].read(machine, None), number(turn))

        def goes_on(turn: int) -> Array:
            last = self._scalar(moving) if moving else ends[1].read(machine, None)
            return machine.apply(ops.AT_MOST, index(turn), last)

        self._one_by_one(loop, goes_on, lambda turn: self._item(loop, container, index(turn)), is_bounded=not is_open)

    def _range(self, loop: n.For) -> tuple[Array, Array, Variables | None]:
        """The first and the last index, and a copy of the container if it runs over one."""
        if isinstance(loop.over, n.Slice):
            assert loop.over.first
            assert loop.over.last
            return self.array(loop.over.first), self.array(loop.over.last), None
        value = self.evaluate(loop.over)
        if not isinstance(value, tuple) and loop.over.type.axes == 2 and not loop.over.type.array_dims:
            # Stan's manual has one loop by columns, but its compiler writes a loop over the rows, and one within each.
            if breaks(loop.body):
                self.machine.at(loop)
                raise self.machine.error("In a loop over a matrix, Stan's break leaves only the row. Loop by indices.")
            value = value.reshape(len(value), math.prod(value.shape[1:]))
        return number(1), number(next(members(value)).shape[1]), self.held(value)

    def _item(self, loop: n.For, container: Variables | None, index: Array) -> Variables:
        machine = self.machine
        machine.at(loop, "item")
        if container is None:
            return Variable(index, machine.lanes)
        return self.held(each_member(lambda each: Place.of(each).indexed(machine, [index]).load(machine), container))

    def _last_before_break(self, loop: n.For, first: Array, last: Array, container: Variables | None) -> Array | None:
        """The last index that each lane reaches, if data that the loop leaves alone decide its one way out."""
        if not (condition := fixed_exit(loop.body)):
            return None
        machine, outer, mark = self.machine, self.machine.lanes, self.machine.mark()
        start, reached = (np.broadcast_to(each, len(outer)).copy() for each in (first, last))
        stretch = 1  # It doubles, so at most twice the turns are tried that the loop takes.
        try:
            while (counts := np.minimum(np.maximum(reached - start + 1, 0), stretch).astype(np.int64)).any():
                machine.check_size((int(counts.sum()),))
                machine.lanes, places = outer.nested(counts, machine.tick(), loop)
                index = start[places] + machine.lanes.frame.turns
                self.scope[loop.variable.name] = self._item(loop, container, index)
                if has_boxes(ends := self._scalar(condition)) or machine.mark() != mark:
                    return None
                np.minimum.at(reached, places[ends != 0], index[ends != 0])
                machine.lanes, start, stretch = outer, start + stretch, 2 * stretch
        except StanError:  # It may belong to a turn that is never taken.
            return None
        finally:
            self.scope.pop(loop.variable.name, None)
            machine.lanes = outer
            machine.undo(mark)
        return reached

    def _must_take_turns(self, loop: n.For) -> bool:
        machine, effects = self.machine, _effects_of(loop.body)
        # Running a loop again because of what it has drawn would bias the draws.
        may_redraw = effects.draws and not machine.leaves_draws_open and effects.read_back & self.scope.keys()
        has_order = effects.reads_target or (effects.prints and self.prints)
        return bool(may_redraw or has_order or loop in machine.hints.sequential)

    def _side_by_side(self, loop: n.For, first: Array, last: Array, container: Variables | None) -> bool:
        """False if it has undone its work, and marked this loop to take its turns one by one."""
        machine, outer, effects = self.machine, self.machine.lanes, _effects_of(loop.body)
        counts = np.broadcast_to(np.maximum(last - first + 1, 0), len(outer)).astype(np.int64)
        machine.at(loop)
        machine.check_size((int(counts.sum()),))
        written = [
            (name, each) for name in effects.assigned if name in self.scope for each in members(self.scope[name])
        ]
        sums = [each for name, each in written if name in effects.accumulated and each.addends is None]
        own = [each for name, each in written if name not in effects.accumulated and not each.journal]
        inherited = [each for _, each in written if each not in own]
        saved, forecasts = (self.jumps, machine.hints.forecasts), 0
        machine.hints.forecasts = dict(saved[1])
        try:
            while loop not in machine.hints.sequential:
                undo = self._undoing(inherited)
                for each in sums:
                    each.addends = []
                for each in own:
                    each.open_journal(machine)
                machine.lanes, places = outer.nested(counts, machine.tick(), loop)
                index = np.broadcast_to(first, len(outer))[places] + machine.lanes.frame.turns
                carrying = self._attempt(loop, self._item(loop, container, index), own)
                machine.lanes = outer
                if carrying is None:
                    break
                for journal in filter(None, (each.journal for each in own)):
                    journal.undo()
                undo()
                if carrying and (forecasts := forecasts + 1) > _MOST_FORECASTS:
                    machine.hints.sequential.update(carrying)
                    machine.hints.forecasts, forecasts = dict(saved[1]), 0
            else:
                return False
            for each in own:
                assert each.journal
                each.journal.commit()
            for each in sums:
                each.add_up(machine)
        finally:
            machine.lanes, (self.jumps, machine.hints.forecasts) = outer, saved
            for each in own:
                each.journal = None
            for each in sums:
                each.addends = None
        if machine.failures and not (machine.open_loops or machine.has_draws):
            raise machine.failures[0].error
        return True

    def _undoing(self, variables: list[Variable]) -> Callable[[], None]:
        """What takes back an attempt's work on the machine, and on variables that belong to loops further out."""
        machine = self.machine
        mark = machine.mark()
        journals = [(each.journal, each.journal.mark()) for each in variables if each.journal]
        sums = [(each.addends, len(each.addends)) for each in variables if each.addends is not None]

        def undo() -> None:
            machine.undo(mark)
            for journal, own in journals:
                journal.undo(own)
            for addends, count in sums:
                del addends[count:]

        return undo

    def _attempt(self, loop: n.For, item: Variables, own: list[Variable]) -> list[n.Node | None] | None:
        """None if the result is exact. Else the hints have changed, and it gives the loops that carry known numbers."""
        machine, journals = self.machine, [each.journal for each in own if each.journal]
        self.scope[loop.variable.name], self.jumps = item, {"continue": [], "break": []}  # That ends a last turn.
        machine.open_loops += 1
        try:
            self.run_block(loop.body.statements)
        except StanError:
            if not any(each.reads for each in journals):
                raise
            # A wrong guess may be the cause. If it is not, the turns will meet the error again.
            if not any([each.defer_reads() for each in journals]):  # noqa: C419
                machine.hints.sequential.add(loop)
            return []
        finally:
            machine.open_loops -= 1
            del self.scope[loop.variable.name]
        verdicts = [each.check() for each in journals]
        if all(each.is_exact for each in verdicts):
            return None
        return [frame.loop for each in verdicts for frame in each.carrying]

    def _scalar(self, expression: n.Expression) -> Array:
        """Within a loop's turns, where a split by size cannot run the whole statement again."""
        outer, whole = self.machine.lanes, np.zeros(len(self.machine.lanes))

        def fill() -> None:
            whole[outer.places_of(self.machine.lanes)] = self.array(expression)

        self.by_size(fill)
        return whole

    def _one_by_one(
        self,
        loop: n.For | n.While,
        condition: Callable[[int], Array],
        item: Callable[[int], Variables] | None,
        is_bounded: bool = False,
    ) -> None:
        machine, outer, saved = self.machine, self.machine.lanes, self.jumps
        exits, returns, masked = list[Lanes](), len(self.returns), 0
        try:
            for turn in itertools.count():
                goes_on = condition(turn)
                machine.at(loop)
                machine.lanes, ended = machine.fork(goes_on)
                exits += [ended] * bool(ended)
                if machine.lanes.branch is not outer.branch:
                    facts, count = machine.lanes.facts, len(outer.facts)
                    machine.lanes = replace(machine.lanes, facts=facts[:count] + facts[count:][-_RECENT_FACTS:])
                    masked += 1
                if machine.lanes and not is_bounded:
                    self._limit(turn, masked)
                if not (inside := machine.lanes):
                    break
                self.jumps = {"break": exits, "continue": []}
                if item and isinstance(loop, n.For):
                    self.scope[loop.variable.name] = item(turn)
                self.run_block(loop.body.statements)
                machine.at(loop, "continue")
                machine.lanes = machine.join(inside, [machine.lanes, *self.jumps["continue"]])
                if not machine.lanes:
                    break
        finally:
            self.jumps = saved
            if isinstance(loop, n.For):
                self.scope.pop(loop.variable.name, None)
        machine.at(loop, "end")
        machine.lanes = outer if len(self.returns) == returns else machine.join(outer, exits)

    def _limit(self, turn: int, masked: int) -> None:
        """Ends the lanes that may not take another turn."""
        machine, lanes = self.machine, self.machine.lanes
        if masked and machine.leaves_draws_open and lanes.guard is not None:
            machine.known(lanes.guard, "The end of this loop")
        if masked > MOST_MASKED_TURNS:
            message = (
                f"This loop depends on parameters, and has not ended after {MOST_MASKED_TURNS} turns, which is the "
                "limit. Give it a bound from the data, as in a for loop with a break."
            )
            machine.require(number(0), message)
            machine.lanes = lanes.none()
        elif turn == MOST_TURNS:
            raise machine.error(
                f"This loop has not ended after {MOST_TURNS:,} turns, which is the limit. Check its end."
            )
        elif machine.failures:  # Their values mean nothing, and might never end it.
            if not machine.has_draws:
                raise machine.failures[0].error
            failed = np.concatenate([each.lanes.within(machine.root) for each in machine.failures])
            machine.lanes = lanes.where(~np.isin(lanes.within(machine.root), failed))

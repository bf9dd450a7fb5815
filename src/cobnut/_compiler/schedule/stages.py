"""Cuts a list of steps into as few kernels as their dependence allows.

Teams cannot wait for each other within a kernel, so a step that many share must end before its results are read. Steps
that do not depend on each other share a kernel, side by side. Small ones run in turn on one team a chain, as late as
they can.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cobnut._compiler.ir.expr import Expr, size, walk
from cobnut._compiler.schedule.accesses import predecessors
from cobnut._compiler.schedule.parts import BLOCK, MOST_LANES, THREAD, Team, spread
from cobnut._compiler.schedule.steps import WARP, Assign, CallTorch, Loop, Repeat, Step, SumSegments, flattened

_USUAL_LANES = 128
_MANY_SCALARS = 150


class Stage(NamedTuple):
    steps: list[Step]
    parts: int  # Teams for each chain.
    team: Team = THREAD
    beside: bool = False  # Whether it is in the same kernel as the stage before it.


class _Task(NamedTuple):
    steps: list[Step]
    parts: int
    team: Team | None  # None for a small one.


def into_stages(steps: Sequence[Step], scalars: Sequence[Expr], room: int | None) -> list[Stage | CallTorch]:
    """The stages and torch's calls, in order. The last is a stage of one part, which returns the scalars.

    `room` is how many of a GPU's lanes fall to each chain, or None on a CPU.
    """
    tasks = _tasks(steps, room)
    before = predecessors([task.steps for task in tasks], scalars)
    tasks.append(_Task([], 1, None))
    stages: list[Stage | CallTorch] = []
    waiting, done = list(range(len(tasks))), set[int]()
    while waiting:
        ready = [number for number in waiting[:-1] if before[number] <= done]
        calls = [number for number in ready if isinstance(tasks[number].steps[0], CallTorch)]
        apart = [tasks[number].team for number in ready if tasks[number].team not in (None, THREAD, BLOCK)]
        if calls:
            taken = calls
            stages += [step for number in calls for step in tasks[number].steps if isinstance(step, CallTorch)]
        elif apart:
            taken = [number for number in ready if tasks[number].team == apart[0]]
            stages += _kernel([tasks[number] for number in taken], room)
        else:
            shared, small = [each for each in ready if tasks[each].team], _small(tasks, waiting, before, done)
            small += waiting[-1:] if len(shared + small) == len(waiting) - 1 and before[-1].isdisjoint(shared) else []
            taken = shared + small
            stages += _kernel([*(tasks[number] for number in shared), *_strands(tasks, small, before, room)], room)
        done.update(taken)
        waiting = [number for number in waiting if number not in done]
    return stages


def kernels_of(stages: Sequence[Stage | CallTorch]) -> Iterator[list[Stage] | CallTorch]:
    kernel: list[Stage] = []
    for stage, following in zip(stages, [*stages[1:], None], strict=True):
        if isinstance(stage, CallTorch):
            yield stage
            continue
        kernel.append(stage)
        if not (isinstance(following, Stage) and following.beside):
            yield kernel
            kernel = []


def scalar_work_last(steps: Sequence[Step]) -> tuple[list[Step], list[Step]]:
    """The steps that need the team, with what they wait for; and the others, which one lane can then run."""
    before, needed = predecessors([[step] for step in steps], ()), set[int]()
    for number in reversed(range(len(steps))):
        step = steps[number]
        if number in needed or not isinstance(step, Loop) or step.order:
            needed |= {number, *before[number]}
    return [steps[number] for number in sorted(needed)], [
        step for number, step in enumerate(steps) if number not in needed
    ]


def _tasks(steps: Sequence[Step], room: int | None) -> list[_Task]:
    tasks: list[_Task] = []
    for step, parts, team in (each for whole in steps for each in spread(whole, room)):
        if isinstance(step, Repeat) and not team and tasks and isinstance(tasks[-1].steps[-1], Assign):
            tasks[-1].steps.append(step)  # The loop changes the registers that were just declared.
        else:
            tasks.append(_Task([step], parts, team))
    return tasks


def _small(tasks: Sequence[_Task], waiting: Sequence[int], before: Sequence[set[int]], done: set[int]) -> list[int]:
    """Those that one team can run now, in turn."""
    reached = set(done)
    for number in waiting[:-1]:
        if not tasks[number].team and not isinstance(tasks[number].steps[0], CallTorch) and before[number] <= reached:
            reached.add(number)
    return sorted(reached - done)


def _strands(tasks: Sequence[_Task], small: list[int], before: Sequence[set[int]], room: int | None) -> Iterator[_Task]:
    """The small tasks, joined. Where lanes are to spare, an independent strand with a long loop has its own team."""
    strands: list[set[int]] = []
    for number in small if room and room >= 4 * MOST_LANES else ():
        joined = [strand for strand in strands if not strand.isdisjoint(before[number])]
        strands = [*(strand for strand in strands if strand not in joined), {number}.union(*joined)]
    own = [each for each in strands[:-1] if any(_width(tasks[number].steps) > WARP for number in each)]
    for numbers in filter(None, [*own, set(small).difference(*own)]):
        yield _Task([step for number in sorted(numbers) for step in tasks[number].steps], 1, None)


def _kernel(tasks: Sequence[_Task], room: int | None) -> list[Stage]:
    team = next((task.team for task in tasks if task.team), None) or (_team_for_small(tasks, room) if room else THREAD)
    return [Stage(task.steps, task.parts, team, place > 0) for place, task in enumerate(tasks)]


def _team_for_small(tasks: Sequence[_Task], room: int) -> Team:
    width = max(_width(task.steps) for task in tasks)
    most = min(MOST_LANES, max(room, _USUAL_LANES if width > BLOCK.lanes else WARP))
    if _count_scalars(tasks) > _MANY_SCALARS:  # Every warp repeats that work, and only four run at once.
        most = min(most, max(_USUAL_LANES, 2 ** (width - 1).bit_length() // 4))
    lanes = max(WARP, min(2 ** (width - 1).bit_length(), 2 ** (most.bit_length() - 1)))
    return Team(lanes, roomy=len(tasks) * MOST_LANES <= room)


def _count_scalars(tasks: Sequence[_Task]) -> int:
    loops = (step for task in tasks for step in task.steps if isinstance(step, Loop))
    nodes = walk(
        (write.value for loop in loops for write in loop.writes), lambda node: node.varies and node.op != "load"
    )
    return sum(node.varies and not node.axes for node in nodes)


def _width(steps: Sequence[Step]) -> int:
    """How many lanes they can occupy."""
    widths = [1]
    for step in flattened(steps):
        if isinstance(step, Loop) and step.lane_axis:
            widths.append(size(step.order[:2]) if step.is_flat else step.lane_axis.extent)
        elif isinstance(step, SumSegments):
            widths.append(step.target.shape[-1])
        elif target := getattr(step, "target", None):
            widths.append(min(_USUAL_LANES, math.prod(target.shape)))
    return max(widths)

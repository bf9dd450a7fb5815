"""Cuts a list of steps into kernels, so that a large loop can spread over a whole device.

A large loop gets a kernel of its own, in which many teams each take a part of one axis. A sum across that axis leaves a
partial sum for each part, and a later step adds those in order: no atomics, and the same bits on every run. The small
steps in between run on one team a chain.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from cobnut._compiler.build.buffers import renaming
from cobnut._compiler.ir.expr import Axis, Kind, buffer, literal, make, size
from cobnut._compiler.ir.positions import axes_of, in_loop_order, variable, variables
from cobnut._compiler.ir.substitute import load
from cobnut._compiler.schedule.steps import (
    CallTorch,
    Fill,
    Loop,
    Repeat,
    Step,
    SumSegments,
    Write,
    loop_over,
    with_fills,
)

_MOST_PARTS = 1024
_MEMBERS_A_THREAD = 256
_FEWEST_PARTS = 4  # Fewer do not repay two more launches.


class Team(NamedTuple):
    lanes: int
    simd: bool

    @property
    def grain(self) -> int:
        """The points of a loop that make a part."""
        return 2**14 if self.simd else 8 * self.lanes


class Stage(NamedTuple):
    steps: list[Step]
    parts: int  # Teams for each chain.


def is_wide(step: Step) -> bool:
    """Whether it has work for more lanes than the fewest that a GPU's team can have."""
    return isinstance(step, Loop) and step.lane_axis is not None and step.lane_axis.extent > 256


def into_stages(steps: Sequence[Step], team: Team) -> list[Stage | CallTorch]:
    """The kernels and torch's calls, in order. The last is a kernel of one part, which returns the scalars."""
    stages: list[Stage | CallTorch] = []

    def last_single_team_stage() -> Stage:
        last = stages[-1] if stages else None
        if not (isinstance(last, Stage) and last.parts == 1):
            stages.append(last := Stage([], 1))
        return last

    for step, parts in (pair for each in steps for pair in _spread(each, team)):
        if isinstance(step, CallTorch):
            stages.append(step)
        elif parts == 1:
            last_single_team_stage().steps.append(step)
        else:
            stages.append(Stage([step], parts))
    last_single_team_stage()
    return stages


def _spread(step: Step, team: Team) -> Iterator[tuple[Step, int]]:
    if isinstance(step, Fill) and math.prod(step.target.shape) >= _FEWEST_PARTS * team.grain:
        domain = in_loop_order(axis for axis in axes_of(step.target.shape) if axis.extent > 1)
        step = loop_over(
            [Write(step.target, tuple(variables(step.target.shape)), literal(step.value), domain)], team.simd
        )
    if isinstance(step, Loop) and size(step.order) >= _FEWEST_PARTS * team.grain:
        yield from _spread_loop(step, team)
    elif isinstance(step, SumSegments) and step.partial.shape[-1] >= _FEWEST_PARTS * team.grain:
        yield step, min(_MOST_PARTS, step.partial.shape[-1] // team.grain)
    elif isinstance(step, Repeat) and step.side_by_side:
        yield step, min(_MOST_PARTS, -(-step.iteration.attr[1] // (_MEMBERS_A_THREAD if team.simd else team.lanes)))
    else:
        yield step, 1


def _split(loop: Loop, team: Team) -> tuple[Axis, int]:
    """The axis that gives the most parts, and each one's share of it. The lanes' own axis is preferred."""
    wanted, width = min(_MOST_PARTS, size(loop.order) // team.grain), 64 if team.simd else team.lanes

    def share(axis: Axis) -> int:
        # A share of the lanes' axis is a multiple of their number, so that none idles.
        unit = width if axis == loop.lane_axis else 2
        return -(-axis.extent // (wanted * unit)) * unit

    def merit(axis: Axis) -> int:
        parts = -(-axis.extent // share(axis))
        return 2 * parts if axis == loop.lane_axis else parts

    axis = max(loop.order, key=merit)
    return axis, share(axis)


def _spread_loop(loop: Loop, team: Team) -> Iterator[tuple[Step, int]]:
    axis, share = _split(loop, team)
    parts = -(-axis.extent // share)
    part = make("part", (), parts, Kind.INDEX, varies=True, bounds=(0, parts - 1))
    crossing = [write for write in loop.writes if write.operation and axis not in write.kept]
    partial = {write: buffer("parts", (write.target,), None, (parts, *write.target.shape)) for write in crossing}
    writes = [
        write._replace(target=partial[write], indices=(part, *write.indices)) if write in partial else write
        for write in loop.writes
    ]
    *fills, shared = with_fills(replace(loop, writes=writes, split=(axis, share)))
    for fill in fills:
        if isinstance(fill, Fill) and fill.target.op == "parts":  # The schedule has filled the others.
            yield from _spread(fill, team)
    yield shared, parts
    totals: dict[tuple[Axis, ...], list[Write]] = {}
    for write, memory in partial.items():
        names = renaming(each for each in axes_of(memory.shape) if each.extent > 1)
        indices = [variable(names.get(each, each)) for each in axes_of(memory.shape)]
        domain = tuple(names.values())
        total = Write(write.target, tuple(indices[1:]), load(memory, indices), domain, write.operation)
        totals.setdefault(domain, []).append(total)
    for group in totals.values():
        for step in with_fills(loop_over(group, team.simd)):
            yield from _spread(step, team)

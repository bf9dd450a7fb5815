"""Spreads a large step over many teams, each of which takes a part of one axis.

A sum across that axis leaves a partial sum for each part, and a later step adds those in order: no atomics, and the
same bits on every run.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from cobnut._compiler.build.buffers import renaming
from cobnut._compiler.ir.expr import Axis, Expr, Kind, buffer, make, size, walk
from cobnut._compiler.ir.functions import FUNCTIONS
from cobnut._compiler.ir.positions import axes_of, row_major, unflatten, variable
from cobnut._compiler.ir.substitute import load
from cobnut._compiler.schedule.steps import (
    WARP,
    AddParts,
    Fill,
    Loop,
    Multiply,
    Repeat,
    Step,
    SumSegments,
    Tiles,
    Write,
    fill_as_loop,
    loop_over,
    with_fills,
)

MOST_LANES = 512
_MOST_PARTS = 1024
_POINTS_A_THREAD, _MEMBERS_A_THREAD, _SIMD_UNIT = 2**14, 256, 64
_FEWEST_THREADS = 4
_MANY_POINTS = 2**14
_PRODUCT_A_TEAM = 2**21  # Multiplications.
_TILES_A_PART, _PARTS_OF_TILES = 8, 8
_SPARE_ROOM = 2 * MOST_LANES  # With less, one team a chain occupies the device.
_FEW_PARTIALS = 2**12  # One team adds so many sooner than two more launches would, since its loads overlap.
_MOST_TURNS = 32  # Of one lane.
_MOST_LIVE = 48  # Numbers that a lane with the usual registers can hold throughout a loop.
# In rough instructions: a lane's wait for memory in each turn, and the two launches that spreading a step may add.
_WAIT, _LAUNCHES = 60, 700


class Team(NamedTuple):
    lanes: int
    together: int = 1  # How many make a thread block.
    roomy: bool = False  # Whether a multiprocessor need hold only one block, so that a lane has twice the registers.


THREAD = Team(1)
BLOCK = Team(256)
"""For a step of moderate size. Small steps can run beside it."""
WARPS = Team(WARP, 8)
"""For a large one. The warps of a block take the same rows for different chains, and so find them in the cache."""
MEMBERS = Team(WARP)
"""For long sequential work, which wants every register that a lane can have."""


class Spread(NamedTuple):
    step: Step
    parts: int = 1
    team: Team | None = None  # None if one team of any size will do.


def spread(step: Step, room: int | None) -> Iterator[Spread]:
    """`step` and the steps that then finish it. `room` is how many of a GPU's lanes fall to a chain; None on a CPU."""
    if isinstance(step, Fill) and math.prod(step.target.shape) >= _MANY_POINTS:
        step = fill_as_loop(step, not room)
    if isinstance(step, Tiles):
        yield from _spread_tiles(step, room)
    elif isinstance(step, Multiply):
        yield from _spread_product(step, room)
    elif isinstance(step, Loop) and (team := _team_for(step, room)):
        yield from _spread_loop(step, team, room)
    elif isinstance(step, SumSegments):
        yield _spread_segments(step, room)
    elif isinstance(step, Repeat) and step.side_by_side:
        parts = min(_MOST_PARTS, -(-step.iteration.attr[1] // (WARP if room else _MEMBERS_A_THREAD)))
        yield Spread(step, parts, MEMBERS if room else THREAD if parts > 1 else None)
    else:
        yield Spread(step)


def _spread_product(step: Multiply, room: int | None) -> Iterator[Spread]:
    """One team makes a small product. A large one is shared as a plain loop."""
    if size(step.order) <= _PRODUCT_A_TEAM:
        yield Spread(step)
        return
    for each in with_fills(loop_over(step.writes, not room)):
        yield from spread(each, room)


def _spread_tiles(step: Tiles, room: int | None) -> Iterator[Spread]:
    """Enough parts to occupy the device, and to even out the load if each still has many tiles."""
    team = Team(step.lanes or BLOCK.lanes) if room else THREAD
    count = -(-step.rows.extent // step.size)
    wanted = max((room or 0) // team.lanes, min(_PARTS_OF_TILES, count // _TILES_A_PART), 2 if room else 1)
    # The last tile may overlap the one before it, so the two must fall to one team.
    step = step._replace(parts=min(wanted, step.rows.extent // step.size))
    yield Spread(step, step.parts, team if step.parts > 1 else None)
    if step.parts > 1 and step.sums:
        elements = sum(-(-math.prod(each.shape) // WARP) * WARP for each in step.sums)
        parts = -(-elements // BLOCK.lanes) if room else 1
        yield Spread(AddParts(step, parts), parts, BLOCK if parts > 1 else None)


def _team_for(loop: Loop, room: int | None) -> Team | None:
    points = size(loop.order)
    if not room:
        return THREAD if points >= _FEWEST_THREADS * _POINTS_A_THREAD else None
    if not loop.lane_axis or points < 2 * MOST_LANES:
        return None
    if points >= _MANY_POINTS or loop.tile:
        return WARPS._replace(roomy=_live_numbers(loop) > _MOST_LIVE)
    extent, team = loop.lane_axis.extent, BLOCK if loop.lane_axis.extent >= BLOCK.lanes else WARPS
    turns = points // extent * -(-extent // MOST_LANES)
    is_full = room < _SPARE_ROOM and team is BLOCK
    return None if is_full or turns * (_WAIT + _cost(loop)) < _LAUNCHES else team


def _cost(loop: Loop) -> int:
    """Rough instructions at each point."""
    nodes = walk((write.value for write in loop.writes), lambda node: bool(node.axes) and node not in loop.reloads)
    inner = (node for node in nodes if node.axes and node.varies)
    return sum(FUNCTIONS[node.op].cost if node.op in FUNCTIONS and node not in loop.reloads else 1 for node in inner)


def _live_numbers(loop: Loop) -> int:
    """Its totals, and the scalars that it reads."""
    nodes = walk((write.value for write in loop.writes), lambda node: bool(node.axes) and node not in loop.reloads)
    scalars = [node for node in nodes if node.varies and not node.axes and node.kind is Kind.REAL]
    return len(scalars) + sum(not write.kept and not write.key for write in loop.writes)


def _spread_segments(step: SumSegments, room: int | None) -> Spread:
    chunks, groups = step.partial.shape[-1], step.target.shape[-1]
    if not room:
        parts = min(_MOST_PARTS, chunks // _POINTS_A_THREAD)
        return Spread(step, parts, THREAD) if parts >= _FEWEST_THREADS else Spread(step)
    if chunks < 2 * MOST_LANES:
        return Spread(step)
    # A part takes a lane's worth of short groups, and a few of the long ones.
    team = BLOCK if groups >= chunks // 4 else WARPS
    most_long = min(groups, step.long_groups.shape[0])
    wanted = max(-(-groups // team.lanes), min(most_long, room // team.lanes * (4 if team is WARPS else 0)))
    return Spread(step, min(_MOST_PARTS, wanted), team)


def _ends_in_sums(loop: Loop) -> bool:
    return any(write.operation and write.kept and loop.lane_axis not in write.kept for write in loop.writes)


def _is_near_square(loop: Loop) -> bool:
    extents = [axis.extent for axis in loop.order]
    return len(extents) == 2 and 4 * min(extents) >= max(extents)


def _takes_whole_rows(loop: Loop) -> bool:
    """Whether it is summed along its rows, and has enough of them to go round."""
    return _is_near_square(loop) and _ends_in_sums(loop)


def _wanted_parts(loop: Loop, team: Team, room: int | None) -> int:
    points = size(loop.order)
    if not room:  # Each part of a scatter has a sum for every group.
        groups = sum(write.target.shape[-1] for write in loop.writes if write.key)
        return -(-points // max(_POINTS_A_THREAD, 2 * groups))
    if loop.tile:
        return -(-points // loop.tile.rows)
    turns = _MOST_TURNS
    if _ends_in_sums(loop) and not _takes_whole_rows(loop):
        turns *= size(loop.order[:-1])  # Each row ends in a sum across the lanes, which its own turns must repay.
    # The teams run in waves that fill the device, and the last should be nearly full too.
    # A square's parts are whole pairs of rows, which are too coarse to fill a single wave.
    waves = max(-(-points // (turns * room)), 2 if _is_near_square(loop) else 1)
    return -(-waves * room // team.lanes)


def _split(loop: Loop, team: Team, room: int | None) -> tuple[Axis, int]:
    """The axis that gives the most parts, and each one's share of it. The lanes' own axis is preferred."""
    wanted = min(_MOST_PARTS, _wanted_parts(loop, team, room))
    width = loop.tile.rows if loop.tile else team.lanes if room else _SIMD_UNIT

    def share(axis: Axis) -> int:
        # A share of the lanes' axis is a multiple of their number, so that none idles.
        unit = width if axis == loop.lane_axis else 2
        return -(-axis.extent // (wanted * unit)) * unit

    def merit(axis: Axis) -> int:
        parts = -(-axis.extent // share(axis))
        return 2 * parts if axis == (loop.order[0] if room and _takes_whole_rows(loop) else loop.lane_axis) else parts

    axis = max(loop.order, key=merit)
    return axis, share(axis)


def _spread_loop(loop: Loop, team: Team, room: int | None) -> Iterator[Spread]:
    axis, share = _split(loop, team, room)
    parts = -(-axis.extent // share)
    if parts == 1:
        yield Spread(loop)
        return
    part = make("part", (), parts, Kind.INDEX, varies=True, bounds=(0, parts - 1))
    crossing = [
        write for write in loop.writes if write.operation and axis not in write.kept and not (write.key and room)
    ]
    partial = {write: buffer("parts", (write.target,), None, (parts, *write.target.shape)) for write in crossing}
    writes = [
        write._replace(target=partial[write], indices=(part, *write.indices)) if write in partial else write
        for write in loop.writes
    ]
    *fills, shared = with_fills(replace(loop, writes=writes, split=(axis, share)))
    for fill in fills:
        if isinstance(fill, Fill) and fill.target.op == "parts":  # The schedule has filled the others.
            yield from spread(fill, room)
    yield Spread(shared, parts, team)
    totals: dict[tuple[Axis, ...], list[Write]] = {}
    for write, memory in partial.items():
        total = _total(write, memory, room)
        totals.setdefault(total.domain, []).append(total)
    for group in totals.values():
        for step in with_fills(loop_over(group, not room)):
            is_short = room and parts <= _MOST_TURNS and isinstance(step, Loop) and size(step.order) < _FEW_PARTIALS
            yield from [Spread(step)] if is_short else spread(step, room)


def _total(write: Write, partial: Expr, room: int | None) -> Write:
    """Adds up the parts. If a GPU's lanes are to divide those, the elements make one axis, which teams can divide."""
    parts, *shape = partial.shape
    is_flat = room and math.prod(shape) < parts
    axes = axes_of([parts, math.prod(shape)] if is_flat else partial.shape)
    names = renaming(each for each in axes if each.extent > 1)
    part, *indices = (variable(names.get(each, each)) for each in axes)
    indices = unflatten(indices[0], shape, row_major(shape)) if is_flat else indices
    return Write(write.target, tuple(indices), load(partial, [part, *indices]), tuple(names.values()), write.operation)

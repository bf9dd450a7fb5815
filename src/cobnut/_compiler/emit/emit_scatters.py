"""Writes the scatters of a loop in tiles: where each row's values are held, and how a tile's are then added up."""

import itertools
from collections import defaultdict

from cobnut._compiler.emit.emit_values import Values
from cobnut._compiler.emit.template import hole
from cobnut._compiler.ir.expr import Expr
from cobnut._compiler.schedule.steps import SLOT_ROWS, Loop, Write


class Scatters:
    """Within a tile, `own0` counts the rows, and `first` is the tile's own first."""

    def __init__(self, loop: Loop, values: Values) -> None:
        self._simd, self._memory = loop.simd, values.memory
        self._rows, self._slots = loop.tile or (0, {})
        self._held: dict[Expr, int] = {}  # Where each value's tile starts.
        self._by_key: dict[Expr, list[Write]] = defaultdict(list)

    @property
    def shared(self) -> int:
        """The words of `exchange` that it needs."""
        return 0 if self._simd else len(self._held) * self._rows

    def hold(self, write: Write, key: Expr, value: str) -> list[str]:
        self._by_key[key].append(write)
        if write.value in self._held:
            return []
        self._held[write.value] = len(self._held) * self._rows
        return [f"{self._value(write, 'own0')} = {value};"]

    def around(self, lines: list[str], count: str) -> list[str]:
        """`lines` compute a tile of `count` rows."""
        if self._simd:
            adding = [line for key, writes in self._by_key.items() for line in self._one_by_one(key, writes)]
            loop = [f"for (int row = 0; row < {count}; row++) {{", *("    " + line for line in adding), "}"]
            return [f"real held[{len(self._held) * self._rows}];", *lines, *loop]
        runs = {write: f"run{place}" for place, write in enumerate(itertools.chain(*self._by_key.values()))}
        adding = [line for key, writes in self._by_key.items() for line in self._pieces(self._slots[key], writes, runs)]
        loop = [f"FOR_LANES_UNROLLED(slot, {self._rows}) {{", *("    " + line for line in adding), "}"]
        return [*lines, "TEAM_BARRIER();", *(f"wide {run} = 0;" for run in runs.values()), *loop, "TEAM_BARRIER();"]

    def _value(self, write: Write, row: str) -> str:
        return f"{'held' if self._simd else 'exchange'}[{self._held[write.value]} + {row}]"

    def _element(self, write: Write, place: str) -> str:
        array, offset = self._memory.start(write.target)
        part = f"part * {hole(write.target.shape[-1])} + " if write.indices else ""
        return f"{array}[{hole(offset)} + {part}{place}]"

    def _one_by_one(self, key: Expr, writes: list[Write]) -> list[str]:
        array, offset = self._memory.tables.of_expression(key, writes[0].domain)
        group = f"{array}[{hole(offset)} + first + row]"
        return [f"{self._element(write, group)} += {self._value(write, 'row')};" for write in writes]

    def _pieces(self, slots: Expr, writes: list[Write], runs: dict[Write, str]) -> list[str]:
        array, offset = self._memory.tables.of_buffer(slots, "indices")
        slot, room = f"{array}[{hole(offset)} + first + slot]", writes[0].target.shape[0] * self._rows // slots.shape[0]
        row, piece = f"({slot} & {SLOT_ROWS - 1})", f"(u32){slot} / {SLOT_ROWS}"
        starts = (f"({self._memory.pointer(write.target)} + first / {self._rows} * {hole(room)})" for write in writes)
        ends = [
            f"{start}[{piece}] = {runs[write]}, {runs[write]} = 0" for start, write in zip(starts, writes, strict=True)
        ]
        sums = [f"{runs[write]} += {self._value(write, row)};" for write in writes]
        return [*sums, f"if ({slot} >= 0) {', '.join(ends)};"]

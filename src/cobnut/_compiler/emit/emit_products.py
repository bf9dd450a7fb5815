"""Writes a loop's sums of bounded logarithms as products; see `logarithms.py`, and the macros in `team.h`."""

from cobnut._compiler.emit.template import hole
from cobnut._compiler.ir.expr import Expr, size
from cobnut._compiler.rewrites.logarithms import bounded_argument
from cobnut._compiler.schedule.steps import WARP, Loop, Write

# A lane's product grows by at most _MOST_BITS between two checks. If a check finds it over _LIMIT, its logarithm moves
# to the sum and it starts again, so it never overflows.
_MOST_BITS, _LIMIT = 768, "0x1p200"


class Products:
    def __init__(self, loop: Loop) -> None:
        self._loop, self._bits = loop, 0
        self._sums: list[str] = []
        self._inner = loop.batch * size(loop.order[loop.order.index(loop.lane_axis) + 1 :]) if loop.lane_axis else 0
        # The fewest between two checks.
        self._turns = loop.tile.rows // (1 if loop.simd else WARP) if loop.tile else loop.table_block or 1

    def take(self, write: Write) -> Expr | None:
        """The x of a sum of log1p(x) that will be a product."""
        is_total = write.operation == "SUM" and self._inner and not self._loop.depth_of(write)
        found = bounded_argument(write.value) if is_total else None
        if found is None or found[1] * self._inner * self._turns > _MOST_BITS:
            return None
        self._bits = max(self._bits, found[1] * self._inner)
        return found[0]

    def fold(self, total: str, x: str) -> str:
        self._sums.append(total)
        return f"COMPOUND({total}_product, {x});"

    def block(self) -> str | None:
        """How much of the lanes' axis may pass between two checks, if not all."""
        turns, axis = _MOST_BITS // max(1, self._bits) // 8 * 8 or 1, self._loop.lane_axis
        return f"{hole(turns)} * LANES" if self._sums and axis and axis.extent > turns else None

    def clauses(self) -> list[str]:
        return [f"reduction(compound: {total}_product)" for total in self._sums]

    def reliefs(self, limit: str = _LIMIT) -> list[str]:
        return [f"RELIEVE({total}, {total}_product, {limit});" for total in self._sums]

    def around(self, lines: list[str]) -> list[str]:
        return [*(f"wide {total}_product = 0;" for total in self._sums), *lines, *self.reliefs("0")]

"""Writes one nest of loops as C: its accumulators, its body, and the sums across lanes that end it."""

from collections import defaultdict

from cobnut._compiler.emit.emit_products import Products
from cobnut._compiler.emit.emit_scatters import Scatters
from cobnut._compiler.emit.emit_values import Values
from cobnut._compiler.emit.template import hole
from cobnut._compiler.ir.evaluate import is_table
from cobnut._compiler.ir.expr import Expr, in_register, is_literal, size
from cobnut._compiler.schedule.steps import IDENTITY, SHORT_LOOP, Loop, Repeat, Write

_SMALL_BODY = 120  # Rough instructions.
_SIMD_OPERATOR = {"SUM": "+", "PRODUCT": "*", "MAXIMUM": "max"}
FOLD = {"SUM": "{0} += {1};", "PRODUCT": "{0} *= {1};", "MAXIMUM": "{0} = {1} > {0} ? {1} : {0};"}
_TEAM_BATCH = 32  # The most values that one TEAM_REDUCE takes.

Accumulators = list[tuple[str, Write]]


def braced(head: str, body: list[str]) -> list[str]:
    return [head + " {", *("    " + line for line in body), "}"]


def sequential_head(step: Repeat, counter: str, condition: str | None = None) -> str:
    """The `for` of a sequential loop, which also ends once the register `condition` is zero."""
    count = step.iteration.attr[1]
    if step.reverse:
        first, going, advance = hole(count - 1), f"{counter} >= 0", f"{counter}--"
    else:
        first, going, advance = "0", f"{counter} < {hole(count)}", f"{counter}++"
    going += f" && {condition} != 0" if condition else ""
    return f"for (int {counter} = {first}; {going}; {advance})"


class LoopWriter:
    """`lines` is the C, and `registers` names the totals that it leaves in every lane."""

    def __init__(self, loop: Loop, values: Values, row_count: str | None = None) -> None:
        """`row_count` is C for where the loop over lanes ends, if that is known only at run time."""
        self._row_count = row_count
        self._loop, self._values, self._products = loop, values, Products(loop)
        self._accumulators: list[Accumulators] = [[] for _ in range(len(loop.order) + 1)]  # By their depth.
        self._body: list[str] = []
        self._held: Accumulators = []  # What a batch of rows stores once all are computed.
        self.scatters = Scatters(loop, values)
        values.begin(loop, loop.table_block)
        for write in loop.writes:
            self._add(write)
        self._condition = self._skipping_condition()
        self.lines = self._in_batches() if loop.batch > 1 else self._nested()
        self.registers: dict[Expr, str] = {
            write.target: name for name, write in self._accumulators[0] if in_register(write.target)
        }

    def _add(self, write: Write) -> None:
        if write.key:
            self._body += self.scatters.hold(write, write.key, self._values.operand(write.value, narrow=False))
            return
        loop, argument = self._loop, self._products.take(write)
        value, depth = self._values.operand(argument or write.value, narrow=False), loop.depth_of(write)
        if write.operation and depth < len(loop.order):
            name = self._values.new_name("sum")
            self._accumulators[depth].append((name, write))
            name += "[k]" if depth > 0 and loop.batch > 1 else ""
            self._body.append(
                self._products.fold(name, value) if argument else FOLD[write.operation].format(name, value)
            )
        elif loop.batch > 1:
            self._held.append((self._values.new_name("held"), write))
            self._body.append(f"{self._held[-1][0]}[k] = {value};")
        else:
            self._body.append(self._store(write, value))

    def _skipping_condition(self) -> str | None:
        """C for a condition from outside the innermost loop, without which that loop only adds zeros to memory."""
        loop, (write, *others) = self._loop, self._loop.writes
        if others or write.operation != "SUM" or not loop.adds_to_memory(write) or loop.is_flat:
            return None
        if loop.depth_of(write) < len(loop.order) or write.value.op != "select" or write.value in loop.reloads:
            return None
        condition, _, otherwise = write.value.args
        if is_table(write.value) or not is_literal(otherwise, 0) or loop.order[-1] in condition.axes:
            return None
        return self._values.operand(condition, narrow=False)

    def _nested(self) -> list[str]:
        loop, declared = self._loop, self._values.lines
        endings = list(map(self._ending, range(len(loop.order))))
        lines = declared[-1] + (self._body if loop.order else braced("if (LANE == 0)", self._body))
        for depth in reversed(range(len(loop.order))):
            lines = self._level(depth, lines)
            if self._condition and depth + 1 == len(loop.order):
                lines = braced(f"if ({self._condition})", lines)
            lines = lines if depth else self._products.around(lines)
            lines = [*declared[depth], *self._starts(depth), *lines, *endings[depth]]
        return lines

    def _in_batches(self) -> list[str]:
        """Rows outside and lanes inside. A lane takes its element of several rows at once; one reduction ends all."""
        count, extent, sums = self._loop.batch, self._loop.order[0].extent, self._accumulators[1]
        stores = [self._store(write, f"{name}[k]") for name, write in self._held]
        totals = [f"if (LANE == 0) {self._store(write, f'{name}[k]')}" for name, write in sums]
        ending, (outside, of_row, of_element) = self._ending(0), self._values.lines

        def each_row(lines: list[str]) -> list[str]:
            past_the_end = [f"if (i0 >= {hole(extent)}) continue;"] if extent % count else []
            row = ["const int i0 = first + k;", *past_the_end, *of_row]
            return braced(f"UNROLLED for (int k = 0; k < {count}; k++)", row + lines)

        # The stores wait until every row is computed. The C compiler can then issue all the rows' loads at once.
        element = [f"wide {name}[{count}];" for name, _ in self._held] + each_row(of_element + self._body)
        batch = [
            *(f"wide {name}[] = {{{', '.join([_identity(write)] * count)}}};" for name, write in sums),
            *self._level(1, element + (each_row(of_element + stores) if stores else [])),
            *self._across_lanes([(f"{name}[{k}]", write) for name, write in sums for k in range(count)]),
            *each_row(totals),
        ]
        rows = braced(f"ROLLED for (int first = 0; first < {hole(extent)}; first += {count})", batch)
        return [*outside, *self._starts(0), *self._products.around(rows), *ending]

    def _level(self, depth: int, body: list[str]) -> list[str]:
        """The loop over one axis."""
        loop, axis = self._loop, self._loop.order[depth]
        index, extent, shifts, blocks = self._values.index_name(axis), hole(axis.extent), [], None
        if axis == loop.lane_axis and self._row_count:
            extent = self._row_count
        if loop.is_flat and not self._products.block() and depth < 2:
            both = f"const int i0 = place % {extent}, i1 = place / {extent};"
            return body if depth else self._over_lanes(1, "place", hole(size(loop.order[:2])), [both, *body])
        if loop.split and loop.split[0] == axis:
            shifts.append(f"part * {hole(loop.split[1])}")
            extent = f"share_of(part, {hole(loop.split[1])}, {extent})"
        if loop.tile:
            return self._in_tiles(loop.tile.rows, shifts, extent, body)
        block = hole(loop.table_block) if self._values.reads_blocks else self._products.block()
        if axis == loop.lane_axis and block:
            shifts.append(f"block * {block}")
            blocks = f"for (int block = 0; block <= ({extent} - 1) / ({block}); block++)"
            extent = f"share_of(block, {block}, {extent})"
        if shifts:
            own = f"own{depth}"
            index, body = own, [f"const int {index} = {' + '.join([*shifts, own])};", *body]
        if axis != loop.lane_axis:
            short = loop.order[0] == loop.lane_axis and size(loop.order[1:]) <= SHORT_LOOP
            head = f"for (int {index} = 0; {index} < {extent}; {index}++)"
            if loop.descends and not depth:
                head = f"for (int {index} = {extent} - 1; {index} >= 0; {index}--)"
            return braced(f"SHORT_LOOP {head}" if short else head, body)
        lines = self._over_lanes(depth, index, extent, body)
        return braced(blocks, lines) if blocks else lines

    def _in_tiles(self, rows: int, shifts: list[str], extent: str, body: list[str]) -> list[str]:
        start = (
            f"const int first = {' + '.join([*shifts, f'tile * {rows}'])}, count = share_of(tile, {rows}, {extent});"
        )
        lines = self.scatters.around(
            self._over_lanes(0, "own0", "count", ["const int i0 = first + own0;", *body]), "count"
        )
        tiles = braced(f"ROLLED for (int tile = 0; tile <= ({extent} - 1) / {rows}; tile++)", [start, *lines])
        return ["TEAM_BARRIER();", *tiles]  # A lane may still be reading an earlier sum from `exchange`.

    def _over_lanes(self, depth: int, index: str, extent: str, body: list[str]) -> list[str]:
        loop = self._loop
        enclosing = [each for level in self._accumulators[: depth + 1] for each in level]
        clauses = [
            f"reduction({_SIMD_OPERATOR[operation]}: {', '.join(names)})"
            for operation, names in _by_operation(enclosing).items()
        ]
        small = depth + 1 == len(loop.order) and loop.batch == 1 and self._values.costs[-1] <= _SMALL_BODY
        macro = "FOR_LANES_UNROLLED" if small and not loop.tile else "FOR_LANES"
        head = f"{macro}({', '.join([index, extent, *clauses, *self._products.clauses()])})"
        return [*braced(head, body), *self._products.reliefs()]

    def _store(self, write: Write, value: str) -> str:
        element = self._values.element(write.target, write.indices)
        if self._loop.adds_to_memory(write):
            return FOLD[str(write.operation)].format(element, value)
        guard = "if (LANES == 1 || reports) " if element.startswith("(reports") else ""
        return f"{guard}{element} = {value};"

    def _starts(self, depth: int) -> list[str]:
        return [f"wide {name} = {_identity(write)};" for name, write in self._accumulators[depth]]

    def _ending(self, depth: int) -> list[str]:
        """Combines accumulators across lanes if the lanes shared their loop, and puts them in their places."""
        shared, accumulators = self._loop.lane_axis in self._loop.order[depth:], self._accumulators[depth]
        totals = self._across_lanes(accumulators) if shared else []
        stores = [self._store(write, name) for name, write in accumulators if not in_register(write.target)]
        return [*totals, *(f"if (LANE == 0) {store}" if shared else store for store in stores)]

    def _across_lanes(self, accumulators: Accumulators) -> list[str]:
        lines = []
        for operation, names in _by_operation(accumulators).items():
            for start in range(0, len(names), _TEAM_BATCH):
                batch, totals = names[start : start + _TEAM_BATCH], self._values.new_name("totals")
                lines.append(f"wide {totals}[] = {{{', '.join(batch)}}};")
                lines.append(f"TEAM_REDUCE({operation}, {totals}, {len(batch)}, exchange);")
                lines += [f"{name} = {totals}[{place}];" for place, name in enumerate(batch)]
        return lines


def _identity(write: Write) -> str:
    return hole(IDENTITY[str(write.operation)])


def _by_operation(accumulators: Accumulators) -> dict[str, list[str]]:
    names = defaultdict(list)
    for name, write in accumulators:
        names[str(write.operation)].append(name)
    return names

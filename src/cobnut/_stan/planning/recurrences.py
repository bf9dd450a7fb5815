"""A recurrence as one `cn.scan`. Its carry is the window of earlier steps that later ones read."""

from collections.abc import Callable, Collection

import numpy as np
import torch
from torch import Tensor

from cobnut._loops.scan import scan
from cobnut._stan.dataflow.boxes import Array, bits, box, compact
from cobnut._stan.dataflow.graph import Graph, Node
from cobnut._stan.dataflow.ops import INPUT, as_real
from cobnut._stan.planning.gathers import Gather, Gathers
from cobnut._stan.planning.steps import IDLE
from cobnut._stan.planning.values import Values

_MOST_PATTERNS = 6  # Of one argument. With more, each step looks up what it reads.
_HARMLESS = 0.5  # For an idle slot. It is in the range of nearly every function.

_Read = Callable[[Values], Tensor]


class Recurrence:
    """Within a step, the nodes' present values and their windows are the inputs of a small graph of their own."""

    def __init__(self, graph: Graph, gathers: Gathers, nodes: list[Node], wanted: Collection[Node]) -> None:
        self._graph, self._outer, self._nodes = graph, gathers, nodes
        self._wanted = [each for each in nodes if each in wanted]
        self._length, self._local = nodes[0].batch[0], Graph()
        self._gathers = Gathers(self._local)
        self._series: dict[Gather, None] = {}
        self._fixed: dict[Gather, None] = {}
        lags = dict.fromkeys(nodes, 0)
        args = {node: [np.broadcast_to(arg, (self._length, *arg.shape[1:])) for arg in node.args] for node in nodes}
        for arg in (arg for each in args.values() for arg in each):
            for source, _, lag, _ in self._reads(arg):
                lags[source] = max(lags[source], int(lag.max()))
        self._now = {each: self._local.add(INPUT, [], each.batch[1:], each.core, each.site) for each in nodes}
        self._past = {
            each: self._local.add(INPUT, [], (lag, *each.batch[1:]), each.core, each.site)
            for each, lag in lags.items()
            if lag
        }
        self._before = np.full(self._local.size, IDLE)  # What the windows hold before the first step.
        self._args = {each: [self._plan(arg, arg.ndim - len(each.batch)) for arg in args[each]] for each in nodes}
        self._first = [
            gathers.of(_filled(self._before[each.start : each.start + each.size]).reshape(each.shape))
            for each in self._past.values()
        ]

    def _reads(self, arg: Array) -> list[tuple[Node, Array, Array, Array]]:
        """For each of our nodes that `arg` reads: where it does, at what lags, and which places within a step."""
        numbers, places = self._graph.locate(arg)
        found = []
        for source in (each for each in self._graph.sources(arg) if each in self._nodes):
            where = numbers == source.number
            step, place = np.divmod(places[where], source.size // self._length)
            found.append((source, where, np.nonzero(where)[0] - step, place))
        return found

    def _plan(self, arg: Array, core_rank: int) -> _Read:
        local = np.full(arg.shape, -1)
        for source, where, lag, place in self._reads(arg):
            earlier = self._past.get(source, source).start + (lag - 1) * self._now[source].size
            local[where] = np.where(lag > 0, earlier, self._now[source].start) + place
        if (local < 0).all():
            return self._from_outside(arg, core_rank)
        layers = _patterns(local)
        is_outside = (local < 0) & (bits(arg) != bits(IDLE))
        if layers and len(layers) == 1 and self._starts_windows(layers[0][0], arg, is_outside):
            is_outside = np.zeros_like(is_outside)
        choices: list[tuple[Callable[[Values], Tensor], Array]] = []
        if is_outside.any():
            choices.append((self._from_outside(np.where(is_outside, arg, IDLE), core_rank), is_outside))
        if layers:
            choices += [(self._gathers.of(box(_any_for_missing(each)), core_rank), used) for each, used in layers]
        else:
            choices.append((self._look_up(local), local >= 0))
        (base, _), *others = choices
        masked = [(read, self._table(compact(used))) for read, used in others]

        def read(values: Values) -> Tensor:
            result = base(values)
            for other, mask in masked:
                result = torch.where(mask(values), as_real(other(values)), as_real(result))
            return result

        return read

    def _starts_windows(self, pattern: Array, arg: Array, is_outside: Array) -> bool:
        """What the first steps read from outside, where later ones read the window, can be the window's first value."""
        steps, *slots = np.nonzero(is_outside)
        cells = np.broadcast_to(pattern[tuple(slots)], steps.shape).copy()
        if (cells < 0).any():
            return False
        before = self._before.copy()
        for window, where, places in self._local.by_node(box(cells)):
            if window not in self._past.values():
                return False
            shifts = steps[where] * (window.size // window.batch[0])
            if (places < shifts).any():
                return False
            cells[where] -= shifts
        is_free = bits(before[cells]) == bits(IDLE)
        before[cells[is_free]] = arg[is_outside][is_free]
        if is_met := bool((bits(before[cells]) == bits(arg[is_outside])).all()):
            self._before = before
        return is_met

    def _from_outside(self, arg: Array, core_rank: int) -> Gather:
        return self._item(self._outer.of(_filled(arg), core_rank))

    def _table(self, array: Array) -> Gather:
        return self._item(Gather(lambda values: values.constant(array), array.shape, is_constant=True))

    def _item(self, gather: Gather) -> Gather:
        """Within a step, the gather gives that step's part."""
        (self._series if gather.shape[0] > 1 else self._fixed)[gather] = None
        return gather

    def _look_up(self, local: Array) -> _Read:
        distinct, inverse = np.unique(_any_for_missing(local), return_inverse=True)
        pool, index = self._gathers.of(box(distinct)), self._table(inverse.reshape(local.shape))
        return lambda values: pool.expanded(values, distinct.shape)[..., index(values)]

    def __call__(self, values: Values) -> None:
        lead = len(values.lead)

        def by_step(gather: Gather) -> Tensor:
            return gather(values).movedim(0 if gather.is_constant else lead, 0)

        series = [torch.arange(self._length, device=values.device), *map(by_step, self._series)]
        fixed = {each: by_step(each)[0] for each in self._fixed}
        windows = list(self._past.values())
        first = [each.expanded(values, window.shape) for each, window in zip(self._first, windows, strict=True)]

        def step(carry: tuple[Tensor, ...], items: tuple[Tensor, ...]) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
            inner = values.inner()
            tensors = inner.tensors
            tensors.update([*fixed.items(), *zip(self._series, items[1:], strict=True)])
            tensors.update(zip(windows, carry, strict=True))
            for node, now in self._now.items():
                tensors[now] = inner.apply(node, now.batch, [read(inner) for read in self._args[node]])
            following = []
            for node, window in self._past.items():
                latest = as_real(tensors[self._now[node]]).unsqueeze(lead)
                older = tensors[window].narrow(lead, 0, window.batch[0] - 1)
                following.append(torch.cat([latest, older], lead) if window.batch[0] > 1 else latest)
            return tuple(following), tuple(as_real(tensors[self._now[each]]) for each in self._wanted)

        _, results = scan(step, tuple(first), tuple(series))
        values.tensors.update((node, each.movedim(0, lead)) for node, each in zip(self._wanted, results, strict=True))


def _filled(array: Array) -> Array:
    return np.where(bits(array) == bits(IDLE), _HARMLESS, array)


def _any_for_missing(local: Array) -> Array:
    return np.where(local < 0, local.max(), local)


def _patterns(local: Array) -> list[tuple[Array, Array]] | None:
    """Ways of reading that are the same at every step, each with where it applies. None if there are too many."""
    layers, left = [], local
    for _ in range(_MOST_PATTERNS):
        pattern = np.asarray(left.max(0))
        layers.append((pattern, used := (left == pattern) & (left >= 0)))
        if ((left := np.where(used, -1, left)) < 0).all():
            return layers
    return None

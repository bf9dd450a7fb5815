"""A scan in a model: one traced step, and autograd's pass back through that step as a second, reversed loop."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cobnut._compiler.ir.graph import Graph, first_difference
from cobnut._compiler.lowering.lowerings import LOWERINGS
from cobnut._compiler.tracing.trace import Tracer
from cobnut._loops.traced_loop import Reads, State, TracedLoop, check_first_order, partial_gradients
from cobnut._support.source_lines import located

FlatStep = Callable[[list[Tensor], list[Tensor]], tuple[list[Tensor], list[Tensor]]]


def trace_scan(tracer: Tracer, step: FlatStep, first: list[Tensor], series: list[Tensor]) -> list[Tensor] | None:
    """The last carry, then the ys. None if Python should run the loop: no parameter enters it, or no kernel can."""
    failures, number = list(tracer.failures), next(tracer.numbers)

    def trace() -> _Body:
        tracer.failures, tracer.numbers = list(failures), itertools.count(number)
        return _Body(tracer, step, first, series)

    body = trace()
    # A carry that starts as a whole number, such as 0, takes the type that the step gives it.
    while (dtypes := [torch.result_type(*pair) for pair in zip(first, body.following, strict=True)]) != body.dtypes:
        first = [each.to(dtype) for each, dtype in zip(first, dtypes, strict=True)]
        body = trace()
    body = _once_it_repeats(body, trace) if len(series[0]) > 1 else body
    compiles = all(
        call.name in LOWERINGS and not call.is_complex for call in body.calls if body.loop.number in call.loops
    )
    if not compiles or not any(map(tracer.is_traced, [*first, *series, *body.unchanging])):
        tracer.failures = failures
        return None
    return list(_Scan.apply(body, *first, *series, *body.captured))


def _once_it_repeats(body: "_Body", trace: Callable[[], "_Body"]) -> "_Body":
    """The first trace may differ from the rest, if it fills a cache such as a distribution's `logits`."""
    for _ in range(2):
        earlier, body = body, trace()
        if not (call := first_difference(Graph(calls=earlier.calls), Graph(calls=body.calls))):
            return body
    message = (
        "cn.scan: step does something different each time it runs, but is traced once for all steps. Move what it "
        "keeps in Python, such as a counter or the last value, into the carry or xs."
    )
    raise ValueError(located(message, call.line if call else None))


class _Body:
    def __init__(self, tracer: Tracer, step: FlatStep, first: list[Tensor], series: list[Tensor]) -> None:
        self.loop = loop = TracedLoop(tracer, len(series[0]))
        self.dtypes, reads, start = [each.dtype for each in first], Reads(), len(tracer.graph.calls)
        with loop.body():
            self.states = [loop.state(each) for each in first]
            self.items = [loop.item(each).requires_grad_(each.requires_grad) for each in series]
            carry = [state.value.requires_grad_(state.value.is_floating_point()).clone() for state in self.states]
            items = [each.clone() if each.requires_grad else each for each in self.items]
            with reads.watching(tracer):
                self.following, self.ys = step(carry, items)
            # Never compiled, but it shows in `calls` what the step returns.
            tracer.record("loop_results", (self.following, self.ys), [], frozenset())
        self.calls = tracer.graph.calls[start:]
        reads.include([*self.following, *self.ys])
        # Whatever does not vary is left to the outer passes, even if the step itself computed it.
        self.unchanging = [each for each in reads.all() if tracer.loops(each) <= tracer.open_loops.keys()]
        self.captured = [each for each in self.unchanging if each.requires_grad]
        self.histories: list[Tensor] = []

    def forward(self) -> list[Tensor]:
        finals, kept = self.loop.close(self.states, self.following, [*self.ys, *(each.value for each in self.states)])
        self.histories = kept[len(self.ys) :]
        return [*finals, *kept[: len(self.ys)]]

    def backward(self, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        """The gradients of the first carry, the series and the captured tensors."""
        loop, count = self.loop, len(self.states)
        real = [place for place, state in enumerate(self.states) if state.value.requires_grad]
        with loop.body(), torch.enable_grad():
            adjoints = [loop.state(_or_zeros(grads[place], self.states[place].value)) for place in real]
            pairs = [(self.following[place], adjoint.value) for place, adjoint in zip(real, adjoints, strict=True)]
            pairs += [(y, loop.item(grad)) for y, grad in zip(self.ys, grads[count:], strict=True) if grad is not None]
            total = sum(((value * adjoint).sum() for value, adjoint in pairs), torch.zeros(()))
            own = [each for each in (*(state.value for state in self.states), *self.items) if each.requires_grad]
            everything = [*own, *self.captured]
            found = {
                id(each): grad
                for each, grad in zip(everything, partial_gradients(total, own, self.captured), strict=True)
                if grad is not None
            }
            sources = [self.states[place].value for place in real]
            following = [_or_zeros(found.get(id(each)), each) for each in sources]
            sums: list[State] = []
            for each in (each for each in self.captured if id(each) in found):
                sources.append(each)
                sums.append(loop.state(torch.zeros_like(each)))
                following.append(sums[-1].value + found[id(each)])
            items = [each for each in self.items if id(each) in found]
            restored = [(state, loop.item(each)) for state, each in zip(self.states, self.histories, strict=True)]
        finals, series = loop.close(
            [*adjoints, *sums], following, [found[id(each)] for each in items], restored=restored, reverse=True
        )
        results = dict(zip(map(id, [*sources, *items]), [*finals, *series], strict=True))
        return [
            results.get(id(each)) for each in (*(state.value for state in self.states), *self.items, *self.captured)
        ]


def _or_zeros(grad: Tensor | None, like: Tensor) -> Tensor:
    return torch.zeros_like(like) if grad is None else grad


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, body: _Body, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.body = body
        ctx.set_materialize_grads(False)
        return tuple(body.forward())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(grad is None for grad in grads):
            return (None,) * len(ctx.needs_input_grad)
        check_first_order("cn.scan")
        return None, *ctx.body.backward(grads)

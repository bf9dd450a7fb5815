"""Records the ATen operations that depend on the inputs, while the function runs on real CPU tensors.

Everything else is simply run, once, and enters the graph as a constant.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from cobnut._compiler.ir.graph import Call, Graph, Value, View, leaves, map_leaves, tensors_in
from cobnut._compiler.ir.positions import row_major
from cobnut._compiler.lowering.integers import check_integers, is_integer_arithmetic, may_outgrow
from cobnut._compiler.lowering.lowerings import LOWERINGS
from cobnut._compiler.tracing import refusals
from cobnut._compiler.tracing.exact_runs import Lines
from cobnut._compiler.tracing.gradients import gradients
from cobnut._compiler.tracing.sizes import check_size
from cobnut._compiler.tracing.solves import DECOMPOSITIONS
from cobnut._compiler.tracing.storages import Storage, Storages, as_stored, layout_of, now
from cobnut._support.source_lines import Line, current_line, error_here, is_in_own_formula
from cobnut._support.torch_internals import (
    DispatchMode,
    Operator,
    decomposition,
    name_of,
    unguarded,
    untraced,
    unwatched,
    written_tensors,
)

MAX_OPERATIONS = 10_000

_ALIASES = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
_VIEW_OR_COPY = {"reshape", "reshape_as", "contiguous", "to", "flatten", "ravel"}  # Seen inside decompositions.
_READS_ONLY_THE_SHAPE = {
    "zeros_like", "ones_like", "full_like", "empty_like", "new_zeros", "new_ones", "new_full", "new_empty",
    "new_empty_strided", "is_same_size",
}  # fmt: skip
_UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}

Inspector = Callable[[str, tuple[Any, ...], Callable[[], Any]], Any]
"""Wraps each operation that is not a view: given its name, its arguments and a function that runs it."""

Watcher = Callable[[list[torch.Tensor], list[torch.Tensor]], None]
"""Is shown the operands and the results of each operation."""


class Failure(NamedTuple):
    """A solver that may give up, or an integer that may outgrow the kernel's dtype. Either leaves NaN."""

    happened: torch.Tensor
    line: Line | None
    is_solver: bool = True


class Tracer(DispatchMode):
    def __init__(self, exact: bool = False) -> None:
        """An `exact` run is for reading values, not for compiling: sequential loops then run in full."""
        super().__init__()
        self.graph, self.exact = Graph(), exact
        self.lines = Lines()  # Noted in an exact run only.
        self.around_steps: Callable[[], Any] = contextlib.nullcontext  # Entered while such a run takes a scan's steps.
        # In such a run, this may give the values of traced tensors from a kernel, where Python would take too long.
        self.evaluate: Callable[[Sequence[torch.Tensor]], list[torch.Tensor]] | None = None
        self.solves_closely = False  # Whether a solver's error must pass for rounding, since runs are to be compared.
        self.traces_every_ode = False  # Whether one of data alone is a loop too, so that other times repeat its calls.
        self.failures: list[Failure] = []
        self.numbers = itertools.count()  # For loops and their states.
        self.open_loops: dict[int, int] = {}  # Each one's number, and when it was opened; see `now`.
        self.inputs: list[torch.Tensor] = []
        self.max_operations = MAX_OPERATIONS
        self._inspectors: list[Inspector] = []
        self._watchers: list[Watcher] = []
        self._storages = Storages()
        self._operations = 0
        self._backward = 0  # When the present backward pass began; zero in the forward pass.

    def input(self, tensor: torch.Tensor, origin: Any) -> torch.Tensor:
        """A copy of `tensor` that is the graph's next input."""
        copy = self.data(tensor, origin)
        self.graph.inputs.append(layout_of(copy))
        self._storages[copy].value = self.graph.inputs[-1] if copy.numel() else None
        self.inputs.append(copy.requires_grad_())
        return copy

    def mark_parameter(self, tensor: torch.Tensor) -> None:
        if value := self._storages[tensor].value:
            value.is_parameter = True

    def data(self, tensor: torch.Tensor, origin: Any) -> torch.Tensor:
        """A copy of `tensor` that the function may overwrite. What is computed from it lists `origin`."""
        copy = tensor.detach().clone(memory_format=torch.contiguous_format)
        with unguarded():
            self._storages[copy] = Storage(layout_of(copy), origins=frozenset([origin]))
        return copy

    @contextlib.contextmanager
    def inspected_by(self, inspector: Inspector) -> Iterator[None]:
        """An inspector that is added later wraps those before it."""
        self._inspectors.append(inspector)
        try:
            yield
        finally:
            self._inspectors.pop()

    @contextlib.contextmanager
    def watched_by(self, watcher: Watcher) -> Iterator[None]:
        self._watchers.append(watcher)
        try:
            yield
        finally:
            self._watchers.pop()

    def is_traced(self, item: Any) -> bool:
        return self._storages.is_traced(item)

    def origins(self, tree: Any) -> frozenset[Any]:
        return self._storages.origins(tree)

    def add_origins(self, tensor: torch.Tensor, origins: Iterable[Any]) -> None:
        self._storages[tensor].origins |= frozenset(origins)

    def loops(self, tree: Any) -> frozenset[int]:
        return self._storages.loops(tree)

    def whole_series(self, tensor: torch.Tensor) -> torch.Tensor:
        """The data behind one iteration's item; else `tensor`."""
        series = self._storages[tensor].series
        return series if series is not None and series.shape[1:].numel() == tensor.numel() else tensor

    @contextlib.contextmanager
    def inside_loop(self, loop: int) -> Iterator[None]:
        self.open_loops[loop] = now()
        try:
            yield
        finally:
            del self.open_loops[loop]

    @contextlib.contextmanager
    def uncounted(self) -> Iterator[None]:
        """For a repeat of operations that have already counted towards the limit."""
        before, self._operations = self._operations, 0
        try:
            yield
        finally:
            self._operations = before

    @contextlib.contextmanager
    def differentiating(self) -> Iterator[None]:
        before, self._backward = self._backward, now()
        try:
            yield
        finally:
            self._backward = before

    def record(
        self, name: str, args: tuple[Any, ...], like: Sequence[torch.Tensor], loops: frozenset[int], **kwargs: Any
    ) -> list[torch.Tensor]:
        """Records a call that only the compiler knows. The results start as copies of `like`, and belong to `loops`.

        In a backward pass they are gradients.
        """
        with untraced():
            results = [each.detach().clone(memory_format=torch.contiguous_format) for each in like]
            values, origins = list(map(layout_of, results)), self.origins([args, kwargs, list(like)])
            args_read, kwargs_read = map_leaves(torch.Tensor, self.view, (args, kwargs))
            self.graph.calls.append(Call(name, args_read, kwargs_read, values, self._line(), loops))
            for result, value in zip(results, values, strict=True):
                storage = Storage(value, value, origins, loops=loops, is_cotangent=bool(self._backward))
                self._storages[result] = storage
            if name == "loop_item" and not self.is_traced(args[1]):
                self._storages[results[0]].series = args[1]
        return results

    def stand_in(self, tensor: torch.Tensor, traced: torch.Tensor) -> torch.Tensor:
        """A copy of `tensor`, which was computed outside the trace, that the graph takes for `traced`."""
        with untraced():
            copy = tensor.to(traced.dtype, memory_format=torch.contiguous_format, copy=True)
        self._storages[copy] = self._storages[traced]
        return copy

    def gradients(self, output: torch.Tensor) -> list[torch.Tensor]:
        """Records the backward pass from a scalar to the inputs."""
        if not output.requires_grad or not self.inputs:
            return [torch.zeros_like(each) for each in self.inputs]
        # The 1 is a factor because passing it as `grad_outputs` imports SymPy, which takes seconds.
        with self.differentiating():
            found = gradients(output * self.one(), self.inputs, self.inputs)
        return [torch.zeros_like(each) if grad is None else grad for each, grad in zip(self.inputs, found, strict=True)]

    def one(self) -> torch.Tensor:
        """A traced 1. A gradient that starts from it keeps its masks and zeros, which folding would make constants."""
        return self.record("one", (), [torch.ones(())], frozenset())[0]

    def view(self, tensor: torch.Tensor) -> View:
        """What `tensor` holds now."""
        return self._storages.view(tensor)

    def escape_error(self, tree: Any) -> ValueError:
        """For code that would read the traced values in `tree` into Python."""
        return refusals.escape_error(self._storages, tree)

    def __torch_dispatch__(self, func: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with unguarded():
            result = self._dispatch(func, args, kwargs or {})
            for watch in self._watchers:
                watch(tensors_in([args, kwargs]), tensors_in(result))
            return result

    def _dispatch(self, func: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        name = name_of(func)
        if self.exact:
            self.lines.note()
        traced = any(map(self.is_traced, leaves([args, kwargs]))) and name not in _READS_ONLY_THE_SHAPE
        if traced and not self._backward:
            self._count_operation()
        if name == "lift_fresh":  # torch.tensor() has just made its argument.
            self._storages[args[0]].layout = layout_of(args[0])
        if name == "_efficientzerotensor":
            func = torch.ops.aten.zeros.default
        if (func.is_view and name not in _VIEW_OR_COPY) or name in _ALIASES or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        written = tensors_in(written_tensors(func, args, kwargs))
        self._check(func, name, args, kwargs, written, traced)
        name = name.removesuffix("_") if written else name
        if traced and name not in LOWERINGS and (simpler := DECOMPOSITIONS.get(name) or decomposition(func)):
            with self:
                if (result := simpler(*args, **kwargs)) is not NotImplemented:
                    return result
        if traced and name == "_is_all_true":  # An assertion; in a kernel a bad value is a rejected proposal.
            return torch.tensor(True)
        if traced and name == "_linalg_check_errors" and not self.exact:
            return None
        if traced:
            refusals.refuse_escape(self._storages, func, name, args)
        # Tensors on a GPU are read from the host, where the trace runs.
        args, kwargs = map_leaves(torch.Tensor, torch.Tensor.cpu, (args, kwargs))
        if kwargs.get("device") is not None:
            kwargs["device"] = torch.device("cpu")
        run = functools.partial(self._run, func, name, args, kwargs, written, traced)
        for inspector in self._inspectors:
            run = functools.partial(inspector, name, args, run)
        return run()

    def _check(
        self, func: Operator, name: str, args: Any, kwargs: dict[str, Any], written: list[torch.Tensor], traced: bool
    ) -> None:
        operands = tensors_in([args, kwargs])
        refusals.refuse_side_effects(self._storages, func, name, written)
        refusals.check_shared_memory(self._storages, operands, written if traced else [], bool(self._backward))
        check_size(func, name, args)
        if name not in _READS_ONLY_THE_SHAPE:
            refusals.refuse_value_of_ended_loop(self._storages, operands, self.open_loops)
        if not self._backward:
            refusals.refuse_write_outside_loop(self._storages, name, written, self.open_loops)

    def _count_operation(self) -> None:
        self._operations += 1
        if self._operations > self.max_operations:
            raise error_here(
                f"The model performs more than {MAX_OPERATIONS:,} tensor operations on its parameters, the most "
                "that can be compiled. A Python loop is unrolled in full: vectorise it, so that each operation "
                "covers all rows, or write it with cn.scan."
            )

    def _run(
        self,
        func: Operator,
        name: str,
        args: Any,
        kwargs: dict[str, Any],
        written: list[torch.Tensor],
        traced: bool,
    ) -> Any:
        operands = (args, {key: item for key, item in kwargs.items() if not any(item is w for w in written)})
        origins = frozenset() if name in _READS_ONLY_THE_SHAPE else self.origins(operands)
        loops = frozenset() if name in _READS_ONLY_THE_SHAPE else self.loops(operands)
        traced = traced or any(map(self.is_traced, written))
        views = map_leaves(torch.Tensor, self.view, operands) if traced else None
        series = list(map(self.whole_series, tensors_in(operands))) if traced else []
        before = [self._storages.whole(tensor) for tensor in written] if traced else []
        role = self._arithmetic_fields(args) if traced else {}
        with unwatched() if traced else contextlib.nullcontext():
            result = func(*args, **kwargs)
        outputs = written or tensors_in(result)
        if name in _UNINITIALISED:
            result.zero_()
        for tensor in outputs:
            storage = self._storages[tensor]
            storage.origins |= origins
            storage.loops |= loops
            storage.series = None
            storage.is_cotangent |= bool(role.get("cotangents"))
            storage.snapshots.clear()
            if not (storage.layout and storage.layout.shape.count(0) == 0):
                storage.layout = layout_of(tensor)
        if views:
            is_complex = any(each.is_complex() for each in tensors_in([operands, outputs]))
            call = Call(
                name, views[0], views[1], list(map(layout_of, outputs)), self._line(), loops, is_complex, **role
            )
            self._record(call, list(map(as_stored, outputs)), before)
            if is_integer_arithmetic(operands, outputs):
                check_integers([series, outputs, args if torch.Tag.pointwise in func.tags else ()])
            if may_outgrow(call):
                (flag,) = self.record("integer_overflow", (outputs[0],), [torch.tensor(False)], loops)
                self.failures.append(Failure(flag, call.line, is_solver=False))
        return result

    def _arithmetic_fields(self, args: Sequence[Any]) -> dict[str, Any]:
        """The fields of a `Call` that say how its arithmetic is to be treated."""
        if not self._backward:
            return {"is_users": not is_in_own_formula()}
        storages = [[self._storages[tensor] for tensor in tensors_in(arg)] for arg in args]
        new = [[storage for storage in some if storage.created > self._backward] for some in storages]
        cotangents = tuple(place for place, some in enumerate(new) if any(each.is_cotangent for each in some))
        factors = [some for place, some in enumerate(storages) if some and place not in cotangents]
        return {"cotangents": cotangents, "reads_saved": bool(factors) and sum(map(bool, new)) == len(cotangents)}

    def _record(self, call: Call, outputs: list[torch.Tensor], before: list[View]) -> None:
        """Appends the call. A write to part of a storage also records the whole storage's new contents."""
        self.graph.calls.append(call)
        for place, (tensor, value) in enumerate(zip(outputs, call.results, strict=True)):
            storage = self._storages[tensor]
            if not tensor.numel():
                continue
            if before and tensor.numel() * tensor.element_size() < tensor.untyped_storage().nbytes():
                old = storage.value or storage.layout
                assert old is not None
                window = (old.strides, value.strides, int(tensor.storage_offset()))
                value.strides = row_major(value.shape)
                patched = Value(old.shape, old.strides, old.dtype)
                args = (before[place], value.whole(), *window)
                self.graph.calls.append(Call("overwrite", args, {}, [patched], call.line, storage.loops))
                value = patched
            storage.value = value

    def _line(self) -> Line | None:
        return None if self._backward else current_line()

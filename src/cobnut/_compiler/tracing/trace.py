"""Records the ATen operations that depend on the inputs, while the function runs on real CPU tensors.

Everything else is simply run, once, and enters the graph as a constant. Tensors are known by their storage,
so a view needs no record, and a write through any view reaches every other view of that storage.
"""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from cobnut._compiler.ir.graph import Call, Constant, Graph, Value, View, leaves, map_leaves, same_bits, tensors_in
from cobnut._compiler.ir.positions import row_major
from cobnut._compiler.lowering.integers import check_integers, is_integer_arithmetic, may_outgrow
from cobnut._compiler.lowering.lowerings import LOWERINGS
from cobnut._compiler.tracing.exact_runs import Lines
from cobnut._compiler.tracing.gradients import gradients
from cobnut._compiler.tracing.sizes import check_size
from cobnut._compiler.tracing.solves import SPELLED_OUT
from cobnut._support.source_lines import Line, current_line, error_here, is_in_own_formula
from cobnut._support.torch_internals import (
    DispatchMode,
    Operator,
    decomposition,
    name_of,
    storage_of,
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


_births = itertools.count(1)


@dataclass
class _Storage:
    layout: Value | None = None  # Of the tensor it was made for; None if that was before the trace.
    value: Value | None = None  # None while its contents do not depend on the inputs.
    origins: frozenset[Any] = frozenset()
    snapshots: dict[Any, Constant] = field(default_factory=dict)
    loops: frozenset[int] = frozenset()  # The sequential loops from whose iterations its contents come.
    series: torch.Tensor | None = None  # The data of which it is one iteration's item.
    was_changed: bool = False  # Whether NumPy has written to it since a traced operation read it.
    is_cotangent: bool = False  # Whether it holds a gradient of the backward pass in which it was born.
    born: int = field(default_factory=lambda: next(_births))


def _as_stored(tensor: torch.Tensor) -> torch.Tensor:
    """The real numbers in the tensor's memory."""
    if not (tensor.is_complex() or tensor.is_neg()):
        return tensor
    plain = tensor.new_empty(0).set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
    return torch.view_as_real(plain) if tensor.is_complex() else plain


def _window(tensor: torch.Tensor, key: Any) -> torch.Tensor:
    """What the tensor's storage holds now, where the snapshot with this key was taken."""
    extents, strides, offset, dtype = key
    return tensor.new_empty(0, dtype=dtype).set_(tensor.untyped_storage(), offset, extents, strides)


def _layout(tensor: torch.Tensor) -> Value:
    tensor = _as_stored(tensor)
    return Value(tuple(tensor.shape), tensor.stride(), tensor.dtype)


class Tracer(DispatchMode):
    def __init__(self, exact: bool = False) -> None:
        """An `exact` run is for reading values, not for compiling: sequential loops then run in full."""
        super().__init__()
        self.graph, self.exact = Graph(), exact
        self.lines = Lines()  # Noted in an exact run only.
        self.failures: list[Failure] = []
        self.numbers = itertools.count()  # For loops and their states.
        self.open_loops: dict[int, int] = {}  # Each one's number, and the birth of the first storage made inside it.
        self.inputs: list[torch.Tensor] = []
        self._inspectors: list[Inspector] = []
        self._watchers: list[Watcher] = []
        self._storages: weakref.WeakKeyDictionary[Any, _Storage] = weakref.WeakKeyDictionary()
        self._operations = 0
        self._backward = 0  # During a backward pass, the birth of the first storage made in it.

    def input(self, tensor: torch.Tensor, origin: Any) -> torch.Tensor:
        """A copy of `tensor` that is the graph's next input."""
        copy = self.data(tensor, origin)
        self.graph.inputs.append(_layout(copy))
        self._storage(copy).value = self.graph.inputs[-1] if copy.numel() else None
        self.inputs.append(copy.requires_grad_())
        return copy

    def mark_parameter(self, tensor: torch.Tensor) -> None:
        if value := self._storage(tensor).value:
            value.is_parameter = True

    def data(self, tensor: torch.Tensor, origin: Any) -> torch.Tensor:
        """A copy of `tensor` that the function may overwrite. What is computed from it lists `origin`."""
        copy = tensor.detach().clone(memory_format=torch.contiguous_format)
        with unguarded():
            self._storages[copy.untyped_storage()] = _Storage(_layout(copy), origins=frozenset([origin]))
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
        return isinstance(item, torch.Tensor) and item.numel() > 0 and self._storage(item).value is not None

    def origins(self, tree: Any) -> frozenset[Any]:
        return frozenset().union(*(self._storage(tensor).origins for tensor in tensors_in(tree)))

    def loops(self, tree: Any) -> frozenset[int]:
        return frozenset().union(*(self._storage(tensor).loops for tensor in tensors_in(tree)))

    def whole_series(self, tensor: torch.Tensor) -> torch.Tensor:
        """The data behind one iteration's item; else `tensor`."""
        series = self._storage(tensor).series
        return series if series is not None and series.shape[1:].numel() == tensor.numel() else tensor

    @contextlib.contextmanager
    def inside_loop(self, loop: int) -> Iterator[None]:
        self.open_loops[loop] = next(_births)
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
        before, self._backward = self._backward, next(_births)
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
            values, origins = list(map(_layout, results)), self.origins([args, kwargs, list(like)])
            args_read, kwargs_read = map_leaves(torch.Tensor, self.view, (args, kwargs))
            self.graph.calls.append(Call(name, args_read, kwargs_read, values, self._line(), loops))
            for result, value in zip(results, values, strict=True):
                storage = _Storage(value, value, origins, loops=loops, is_cotangent=bool(self._backward))
                self._storages[result.untyped_storage()] = storage
            if name == "loop_item" and not self.is_traced(args[1]):
                self._storage(results[0]).series = args[1]
        return results

    def stand_in(self, tensor: torch.Tensor, traced: torch.Tensor) -> torch.Tensor:
        """A copy of `tensor`, which was computed out of sight, that the graph takes for `traced`."""
        with untraced():
            copy = tensor.to(traced.dtype, memory_format=torch.contiguous_format, copy=True)
        self._storages[copy.untyped_storage()] = self._storage(traced)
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
        """A gradient that starts from this keeps its masks and zeros visible, where folding would make constants."""
        return self.record("one", (), [torch.ones(())], frozenset())[0]

    def view(self, tensor: torch.Tensor) -> View:
        """What `tensor` holds now."""
        with unguarded():
            return self._view(tensor)

    def _view(self, tensor: torch.Tensor) -> View:
        if (stored := _as_stored(tensor)) is not tensor:
            return replace(
                self.view(stored),
                is_complex=tensor.is_complex(),
                is_conjugate=tensor.is_conj(),
                is_negative=tensor.is_neg(),
            )
        storage, shape = self._storage(tensor), tuple(tensor.shape)
        if storage.value and tensor.numel():
            return View(storage.value, shape, tensor.stride(), int(tensor.storage_offset()))
        dims = [dim for dim, extent in enumerate(shape) if extent != 1 and (tensor.stride(dim) or not extent)]
        # In memory order, so that a product and its gradient, which takes the transpose, read one copy of a matrix.
        dims.sort(key=tensor.stride, reverse=True)
        extents, strides = [shape[dim] for dim in dims], [tensor.stride(dim) for dim in dims]
        key = (tuple(extents), tuple(strides), tensor.storage_offset(), tensor.dtype)
        if key not in storage.snapshots:
            compact = tensor.detach().as_strided(extents, strides).clone(memory_format=torch.contiguous_format)
            storage.snapshots[key] = Constant(compact, from_data=bool(storage.origins))
        compact_strides = dict(zip(dims, row_major(extents), strict=True))
        return View(storage.snapshots[key], shape, tuple(compact_strides.get(d, 0) for d in range(len(shape))), 0)

    def _storage(self, tensor: torch.Tensor) -> _Storage:
        if tensor.layout != torch.strided:
            raise error_here(f"A tensor with layout {tensor.layout} cannot be compiled; use .to_dense().")
        return self._storages.setdefault(storage_of(tensor), _Storage())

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
            self._storage(args[0]).layout = _layout(args[0])
        if name == "_efficientzerotensor":
            func = torch.ops.aten.zeros.default
        if (func.is_view and name not in _VIEW_OR_COPY) or name in _ALIASES or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        written = tensors_in(written_tensors(func, args, kwargs))
        self._refuse_side_effects(func, name, written)
        self._check_shared_memory(tensors_in([args, kwargs]), written if traced else [])
        check_size(func, name, args)
        if self.open_loops or self.loops([args, kwargs]):
            self._check_loops(name, [args, kwargs], written)
        name = name.removesuffix("_") if written else name
        if traced and name not in LOWERINGS and (simpler := SPELLED_OUT.get(name) or decomposition(func)):
            with self:
                if (result := simpler(*args, **kwargs)) is not NotImplemented:
                    return result
        if traced and name == "_is_all_true":  # An assertion; in a kernel a bad value is a rejected proposal.
            return torch.tensor(True)
        if traced and name == "_linalg_check_errors" and not self.exact:
            return None
        if traced:
            self._refuse_escape(func, name, args)
        # Tensors on a GPU are read from the host, where the trace runs.
        args, kwargs = map_leaves(torch.Tensor, torch.Tensor.cpu, (args, kwargs))
        if kwargs.get("device") is not None:
            kwargs["device"] = torch.device("cpu")
        run = functools.partial(self._run, func, name, args, kwargs, written, traced)
        for inspector in self._inspectors:
            run = functools.partial(inspector, name, args, run)
        return run()

    def _refuse_side_effects(self, func: Operator, name: str, written: list[torch.Tensor]) -> None:
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise error_here(
                f"The model draws random numbers ({name}), so its density is not a function of its parameters. "
                "Declare the random quantity with m.param, or draw it outside the model. net.eval() stops dropout."
            )
        if any(self._storage(tensor).layout is None or not tensor.is_cpu for tensor in written):
            raise error_here(
                f"The model changes a tensor that was made outside it ({name}), which a compiled model "
                "cannot repeat. Work on a .clone() of it."
            )

    def _check_shared_memory(self, operands: list[torch.Tensor], written: list[torch.Tensor]) -> None:
        """NumPy reads and writes with no operation that the tracer sees. Memory that it shares is not resizable."""
        if not all(tensor.untyped_storage().resizable() for tensor in written):
            raise error_here(
                "The model writes a value that depends on parameters into a tensor whose memory NumPy can read and "
                "change. Work on a .clone() of it."
            )
        for tensor in (each for each in operands if not each.untyped_storage().resizable()):
            storage = self._storage(tensor)
            if not all(same_bits(kept.tensor, _window(tensor, key)) for key, kept in storage.snapshots.items()):
                storage.snapshots.clear()
                storage.was_changed = True
            if storage.was_changed and self._backward:
                raise error_here(
                    "The model changes an array through NumPy after its tensor has been used, and the gradient needs "
                    "the old values. Make the tensor with torch.tensor(array), which copies it."
                )

    def _check_loops(self, name: str, operands: Any, written: list[torch.Tensor]) -> None:
        if not self.loops(operands) <= self.open_loops.keys() and name not in _READS_ONLY_THE_SHAPE:
            raise error_here(
                "The model uses a value from inside cn.scan or cn.odeint after that has ended. A compiled loop hands "
                "out only what it returns: return the value as part of y."
            )
        start = max(self.open_loops.values(), default=0)
        if not self._backward and any(self._storage(tensor).born < start for tensor in written):
            raise error_here(
                f"A step of a loop changes a tensor that was made outside it ({name}). Pass that tensor along in the "
                "carry, or return the new values as y."
            )

    def _count_operation(self) -> None:
        self._operations += 1
        if self._operations > MAX_OPERATIONS:
            raise error_here(
                f"The model performs more than {MAX_OPERATIONS:,} tensor operations on its parameters, the most "
                "that can be compiled. A Python loop is unrolled in full: vectorise it, so that each operation "
                "covers all rows, or write it with cn.scan."
            )

    def _refuse_escape(self, func: Operator, name: str, args: Any) -> None:
        """Refuses an operation that would hand a traced value, or a shape made from it, to Python."""
        if name == "index":
            escapes = any(self.is_traced(index) and index.dtype == torch.bool for index in args[1])
        elif name == "masked_select":
            escapes = self.is_traced(args[1])
        else:
            escapes = torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags
        if escapes:
            raise self.escape_error(args)

    def escape_error(self, tree: Any) -> ValueError:
        traced = list(filter(self.is_traced, leaves(tree)))
        if self.loops(traced):
            return error_here(
                "The model branches on a value that changes within cn.scan or cn.odeint, or turns one into a Python "
                "value, a slice or a shape. The function is traced once for all steps, so keep it a tensor: use "
                "torch.where for a choice, torch.stack to join values, and y[t + torch.arange(2)] for y[t : t + 2]."
            )
        names = sorted(map(str, self.origins(traced)))
        return error_here(
            f"The model branches on a parameter, or turns one into a Python value or a shape (it comes from "
            f"{', '.join(names)}). That value would be frozen in the compiled model. Keep it a tensor: use "
            "torch.where for a choice, torch.stack to join values, and torch's functions rather than math's or NumPy's."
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
        before = [self._whole(tensor) for tensor in written] if traced else []
        role = self._role(args) if traced else {}
        with unwatched() if traced else contextlib.nullcontext():
            result = func(*args, **kwargs)
        outputs = written or tensors_in(result)
        if name in _UNINITIALISED:
            result.zero_()
        for tensor in outputs:
            storage = self._storage(tensor)
            storage.origins |= origins
            storage.loops |= loops
            storage.series = None
            storage.is_cotangent |= bool(role.get("cotangents"))
            storage.snapshots.clear()
            if not (storage.layout and storage.layout.shape.count(0) == 0):
                storage.layout = _layout(tensor)
        if views:
            is_complex = any(each.is_complex() for each in tensors_in([operands, outputs]))
            call = Call(name, views[0], views[1], list(map(_layout, outputs)), self._line(), loops, is_complex, **role)
            self._record(call, list(map(_as_stored, outputs)), before)
            if is_integer_arithmetic(operands, outputs):
                check_integers([series, outputs, args if torch.Tag.pointwise in func.tags else ()])
            if may_outgrow(call):
                (flag,) = self.record("outgrown", (outputs[0],), [torch.tensor(False)], loops)
                self.failures.append(Failure(flag, call.line, is_solver=False))
        return result

    def _role(self, args: Sequence[Any]) -> dict[str, Any]:
        """The fields of a `Call` that say how its arithmetic is to be treated."""
        if not self._backward:
            return {"is_spelled": not is_in_own_formula()}
        storages = [[self._storage(tensor) for tensor in tensors_in(arg)] for arg in args]
        new = [[storage for storage in some if storage.born > self._backward] for some in storages]
        cotangents = tuple(place for place, some in enumerate(new) if any(each.is_cotangent for each in some))
        factors = [some for place, some in enumerate(storages) if some and place not in cotangents]
        return {"cotangents": cotangents, "reads_saved": bool(factors) and sum(map(bool, new)) == len(cotangents)}

    def _whole(self, tensor: torch.Tensor) -> View:
        """All that the storage under `tensor` holds."""
        storage = self._storage(tensor)
        assert storage.layout is not None
        if storage.value:
            return storage.value.whole()
        return self.view(_as_stored(tensor).as_strided(storage.layout.shape, storage.layout.strides, 0))

    def _record(self, call: Call, outputs: list[torch.Tensor], before: list[View]) -> None:
        self.graph.calls.append(call)
        for place, (tensor, value) in enumerate(zip(outputs, call.results, strict=True)):
            storage = self._storage(tensor)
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

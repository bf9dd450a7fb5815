"""Traces and compiles a model once for many data sets of one shape.

The model and the compiler run on the first data set. Beneath them, each tensor that comes from the data has
*batched values*: its values in every data set, computed by the same operation under `vmap`. The kernel's tables are
such tensors, so this gives every data set's tables. Whenever a value reaches Python, a data set whose own value
differs might have taken another path, and drops out. The checks of the data read values too, so a bad one drops out.
"""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cobnut._compiler.ir.graph import leaves, map_leaves, tensors_in
from cobnut._compiler.tracing.escapes import CONSTRUCTORS, READERS
from cobnut._support.torch_internals import (
    LastingMode,
    Operator,
    name_of,
    quiet_vmap,
    unguarded,
    unwatched,
    written_tensors,
)


class BatchedValues(LastingMode):
    """They are kept by storage, so a view or a write in place needs no rule of its own."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self._count, self._storages = count, weakref.WeakKeyDictionary[Any, Tensor]()
        self.alike = torch.ones(count, dtype=torch.bool, device="cpu")  # Which have followed the first so far.

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        with quiet_vmap(), self, _Readers(self):
            yield

    def attach(self, tensor: Tensor, stack: Tensor) -> None:
        if self._count == 1:
            return
        size = tensor.untyped_storage().nbytes() // tensor.itemsize
        if tensor.is_contiguous() and size == tensor.numel():
            self._storages[tensor.untyped_storage()] = stack.reshape(self._count, size).contiguous()
        else:
            self._storages[tensor.untyped_storage()] = stack.new_zeros(self._count, size)
            self.of(tensor).copy_(stack)

    def has(self, tensor: Tensor) -> bool:
        return tensor.layout == torch.strided and tensor.untyped_storage() in self._storages

    def of(self, tensor: Tensor) -> Tensor:
        """Shape `(count, *tensor.shape)`. A view of a tensor is the same view of its batched values."""
        if not self.has(tensor):
            return tensor.detach().expand(self._count, *tensor.shape)
        memory = self._storages[tensor.untyped_storage()].view(tensor.dtype)
        stack = memory.as_strided(
            (self._count, *tensor.shape), (memory.shape[1], *tensor.stride()), tensor.storage_offset()
        )
        return stack.conj() if tensor.is_conj() else -stack if tensor.is_neg() else stack

    def read(self, tensor: Tensor) -> None:
        """Notes that Python has seen these values, so the data sets that have others drop out."""
        with unwatched():
            if self.has(tensor):
                stack = self.of(tensor).reshape(self._count, tensor.numel())
                self.alike &= ((stack == stack[0]) | (stack.isnan() & stack[0].isnan())).all(1)

    def __torch_dispatch__(self, func: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with unguarded():
            return self._dispatch(func, args, kwargs or {})

    def _dispatch(self, func: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        operands = tensors_in([args, kwargs])
        if not any(map(self.has, operands)) or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if name_of(func) == "_local_scalar_dense":
            self.read(args[0])
            return func(*args, **kwargs)
        written = tensors_in(written_tensors(func, args, kwargs))
        for tensor in (tensor for tensor in written if not self.has(tensor)):
            whole = tensor.new_empty(0).set_(tensor.untyped_storage())
            self._storages[tensor.untyped_storage()] = whole.repeat(self._count, 1)
        result = func(*args, **kwargs)
        outputs, known = tensors_in(result), {tensor.untyped_storage() for tensor in operands if not tensor.is_sparse}
        if not written and outputs and all(not each.is_sparse and each.untyped_storage() in known for each in outputs):
            return result
        with self.as_outside(), torch.no_grad():
            stacks = self._for_all(func, (args, kwargs), result, written)
        for output, stack in zip(outputs, stacks, strict=False) if not written else ():
            self.attach(output, stack)
        return result

    def _for_all(self, func: Operator, arguments: Any, result: Any, written: list[Tensor]) -> list[Tensor]:
        batched = list(filter(self.has, tensors_in(arguments)))

        def call(*tensors: Tensor) -> Any:
            own = iter(tensors)
            args, kwargs = map_leaves(Tensor, lambda each: next(own) if self.has(each) else each, arguments)
            return func(*args, **kwargs)

        stacks, expected = list(map(self.of, batched)), leaves(result)
        if any(isinstance(each, Tensor) and each.is_sparse for each in expected):
            self.alike[1:] = False
            return []
        before = [self.of(tensor).clone() for tensor in written]
        # vmap refuses a result that is no tensor or has a shape of its own, and fails for all if one data set does.
        with contextlib.suppress(RuntimeError, ValueError, IndexError):
            found = tensors_in(torch.vmap(call)(*stacks))
            if [(each.shape[1:], each.dtype) for each in found] == [
                (each.shape, each.dtype) for each in tensors_in(result)
            ]:
                return found
        for tensor, stack in zip(written, before, strict=True):
            self.of(tensor).copy_(stack)
        return self._one_by_one(call, stacks, expected)

    def _one_by_one(self, call: Any, stacks: list[Tensor], expected: list[Any]) -> list[Tensor]:
        rows = [expected] * self._count
        for number in self.alike.nonzero().flatten().tolist():
            try:
                found = leaves(call(*(stack[number] for stack in stacks)))
            except (RuntimeError, ValueError, IndexError):
                found = []
            if [getattr(each, "shape", each) for each in found] == [getattr(each, "shape", each) for each in expected]:
                rows[number] = found
            elif number:
                self.alike[number] = False
        return [torch.stack(column) for column in zip(*rows, strict=True) if isinstance(column[0], Tensor)]


class _Readers(TorchFunctionMode):
    """The ways of reading a tensor that pass through no operation."""

    def __init__(self, batched: BatchedValues) -> None:
        super().__init__()
        self._batched = batched

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        listed = [each for each in (*args, *kwargs.values()) if isinstance(each, list | tuple)]
        is_reader = name in READERS or name in ("__format__", "__reduce_ex__", "tensor_split")
        for tensor in tensors_in(args if is_reader else listed if name in CONSTRUCTORS else ()):
            self._batched.read(tensor)
        return func(*args, **kwargs)

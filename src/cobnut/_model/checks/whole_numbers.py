"""Type promotion for a running model: integers and booleans give what the same values as floats would.

A column's dtype is an accident of its values: ages are whole until one is 37.5. So an operation keeps torch's integer
result while that is exact, and it can still serve as an index. Where torch would refuse, wrap round, truncate, or take
`+` for "or", the operands are converted first. Only a cast that names an integer dtype truncates.
"""

import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cobnut._compiler.ir.graph import leaves, map_leaves, tensors_in
from cobnut._compiler.tracing.trace import Tracer
from cobnut._model.checks.callers import caller, is_passed_on, module_of
from cobnut._model.checks.label_codes import LabelCodes
from cobnut._support.source_lines import error_here, is_users
from cobnut._support.torch_internals import storage_of, transforms_are_active, untraced, unwatched

_LARGEST = 9.2e18  # Of int64, less a margin for the rounding of a result that is judged in floats.

# Functions are listed by name, less the underscores of an operator or of an in-place form.
_RIGHT_FOR_BOOLEANS = {"mul", "multiply", "rmul", "imul", "outer", "kron", "sum", "cumsum", "prod", "cumprod"}
_ARITHMETIC = _RIGHT_FOR_BOOLEANS | {
    "add", "radd", "iadd", "sub", "subtract", "rsub", "isub", "neg", "negative", "abs", "pow", "rpow", "ipow", "square",
    "addcmul", "diff", "nansum", "trace", "matmul", "rmatmul", "linalg_matmul", "mm", "mv", "bmm", "dot", "inner",
    "addmm", "addmv", "addr", "baddbmm", "einsum", "tensordot", "linear", "cross", "linalg_cross", "linalg_vecdot",
    "linalg_multi_dot", "matrix_power", "linalg_matrix_power", "vander", "linalg_vander", "trapezoid", "trapz",
    "cumulative_trapezoid", "conv1d", "conv2d", "avg_pool1d", "avg_pool2d", "hardtanh", "threshold", "index_add",
    "index_reduce", "scatter_add", "scatter_reduce", "vdot",
}  # fmt: skip
_LOGIC = {"invert", "bitwise_not", "and", "iand", "bitwise_and", "or", "ior", "bitwise_or", "xor", "ixor"}

# These give a value the dtype of their first argument. Each has the place of that value.
_STORES = {
    "setitem": 2, "copy": 1, "fill": 1, "fill_diagonal": 1, "masked_fill": 2, "masked_scatter": 2, "index_fill": 3,
    "index_copy": 3, "index_put": 2, "put": 2, "scatter": 3, "slice_scatter": 1, "select_scatter": 1, "pad": 3,
    "diagonal_scatter": 1, "full_like": 1, "new_full": 2, "new_tensor": 1, "new": 1,
}  # fmt: skip
_VALUE_KEYWORDS = {"value", "values", "fill_value", "src", "source", "data"}

# These give a value the dtype that they are told. Each has the place of that value.
_CASTS = {"to": 0, "type": 0, "type_as": 0, "tensor": 0, "as_tensor": 0, "asarray": 0, "full": 1, "full_like": 1}
_GRIDS = {"arange", "linspace", "logspace"}
# These take the dtype in which to compute.
_REDUCTIONS = {"sum", "nansum", "mean", "nanmean", "prod", "cumsum", "cumprod", "softmax", "log_softmax", "norm"}

# The place of an index or a mask, which is not an operand of the arithmetic, and is never converted.
_SELECTORS = {
    "getitem": 1, "setitem": 1, "masked_fill": 1, "masked_scatter": 1, "index_put": 1, "put": 1, "index_fill": 2,
    "index_copy": 2, "index_add": 2, "index_reduce": 2, "scatter": 2, "scatter_add": 2, "scatter_reduce": 2,
}  # fmt: skip
_SELECTOR_KEYWORDS = {"index", "indices", "mask"}
_IN_PLACE_OPERATORS = {"setitem", "iadd", "isub", "imul", "idiv", "itruediv", "ifloordiv", "imod", "ipow"}


def _is_whole(dtype: Any) -> bool:
    return isinstance(dtype, torch.dtype) and not (dtype.is_floating_point or dtype.is_complex)


class _Call(NamedTuple):
    function: Callable[..., Any]
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def is_in_place(self) -> bool:
        spelled = getattr(self.function, "__name__", "")
        return self.name in _IN_PLACE_OPERATORS or spelled == f"{self.name}_"

    def operands(self) -> list[Tensor]:
        found: list[Tensor] = []
        self.mapped(found.append)
        return found

    def mapped(self, change: Callable[[Tensor], Any]) -> "_Call":
        """With each tensor changed, unless it is an index or a mask."""
        selector = _SELECTORS.get(self.name)
        args = [each if place == selector else map_leaves(Tensor, change, each) for place, each in enumerate(self.args)]
        kwargs = {
            key: each if key in _SELECTOR_KEYWORDS else map_leaves(Tensor, change, each)
            for key, each in self.kwargs.items()
        }
        return self._replace(args=tuple(args), kwargs=kwargs)

    def value(self, place: int) -> Any:
        return [*self.args[place : place + 1], *(each for key, each in self.kwargs.items() if key in _VALUE_KEYWORDS)]

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)


class WholeNumbers(TorchFunctionMode):
    """Works above autograd, so that gradients pass through the conversions."""

    def __init__(self, tracer: Tracer, codes: LabelCodes) -> None:
        super().__init__()
        self._tracer, self._codes = tracer, codes
        self._alive = weakref.WeakValueDictionary[int, Tensor]()  # Every integer or boolean tensor in use.
        self._sums_of_booleans = weakref.WeakSet[Any]()  # Their storages.
        self._dtype_read: tuple[FrameType, int] | None = None  # Where `x.dtype` has just given an integer dtype.
        self._model_read_a_dtype = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, real = getattr(func, "__name__", "").strip("_"), kwargs or {}, torch.get_default_dtype()
        if name == "get":
            result = func(*args, **kwargs)
            if _is_whole(result) and is_passed_on(func):
                self._dtype_read = (frame := caller(), frame.f_lineno)
                self._model_read_a_dtype |= is_users(frame.f_code.co_filename)
            elif isinstance(result, Tensor):
                self._note_aliases([args, result])
            return result
        if name in _REDUCTIONS and _is_whole(kwargs.get("dtype")) and self._dtype_was_just_read(caller()):
            kwargs = {key: each for key, each in kwargs.items() if key != "dtype"}
        is_cast = name in _CASTS or name in _GRIDS
        if is_cast or any(each.dtype != real for each in tensors_in([args, kwargs])):
            result = self._run_exactly(_Call(func, name, tuple(args), kwargs))
            self._note_aliases([args, result])
        else:
            result = func(*args, **kwargs)
        self._dtype_read = None
        return result

    def _note_aliases(self, tree: Any) -> None:
        for each in tensors_in(tree):
            if _is_whole(each.dtype):
                self._alive[id(each)] = each

    def _run_exactly(self, call: _Call) -> Any:
        self._check_sums_of_booleans(call)
        if (call.name in _CASTS or call.name in _GRIDS) and (dtype := self._borrowed_dtype(call)):
            return self._cast(call, dtype)
        operands, real = call.operands(), torch.get_default_dtype()
        are_real = all(each.dtype == real for each in operands)
        if are_real or call.kwargs.get("out") is not None or any(each.is_complex() for each in operands):
            return call.run()
        if call.name in ("broadcast_tensors", "expand") and _builds_a_distribution(caller()):
            return call.mapped(lambda each: each.to(real) if _is_whole(each.dtype) else each).run()
        is_sum_of_booleans = self._is_sum_of_booleans(call, operands)
        if dtype := self._dtype_needed(call, operands):
            result = self._converted(call, dtype).run()
        else:
            result = self._run_or_retry_as_floats(call, operands)
        if is_sum_of_booleans:
            self._sums_of_booleans.add(storage_of(result))
        return result

    def _run_or_retry_as_floats(self, call: _Call, operands: list[Tensor]) -> Any:
        """Only torch knows which of its functions accept integers, or mixed dtypes, so the call is simply tried."""
        try:
            return call.run()
        except RuntimeError as error:
            try:
                result = self._converted(call, torch.get_default_dtype()).run()
            except (RuntimeError, ValueError, TypeError, IndexError) as second:
                if str(second) != str(error):
                    error.add_note(f"  With every tensor as floats: {second}")
                raise error from None
        if not transforms_are_active():
            self._codes.refuse_arithmetic(call.name, operands)
        return result

    def _dtype_needed(self, call: _Call, operands: list[Tensor]) -> torch.dtype | None:
        """The dtype in which the call is exact, if torch would give a wrong result in its own."""
        if call.kwargs.get("dtype") or not operands:
            return None
        if call.name in _ARITHMETIC or call.kwargs.get("accumulate"):
            return self._dtype_of_arithmetic(call, operands)
        if call.name in _STORES and _is_whole(own := operands[0].dtype):
            needed = self._dtype_that_holds(call.value(_STORES[call.name]), own)
            return None if needed == own else needed
        return None

    def _dtype_of_arithmetic(self, call: _Call, operands: list[Tensor]) -> torch.dtype | None:
        dtypes = {each.dtype for each in operands}
        with_a_float = len(call.args) == 2 and any(isinstance(each, float) for each in call.args)
        if with_a_float or not all(map(_is_whole, dtypes)):
            return None
        if dtypes == {torch.bool} and call.name in _RIGHT_FOR_BOOLEANS and not call.is_in_place:
            return None
        narrowest = min(dtypes - {torch.bool} or {torch.int64}, key=lambda dtype: dtype.itemsize)
        if all(map(self._is_known, tensors_in([call.args, call.kwargs]))):
            needed = self._dtype_that_holds(_in_float64(call), narrowest)
        elif call.name in ("pow", "rpow", "ipow") and self._may_be_negative(_exponent(call)):
            needed = torch.get_default_dtype()
        else:
            needed = narrowest  # A kernel holds integers as floats, so they do not wrap.
        stays_boolean = call.name in _RIGHT_FOR_BOOLEANS and dtypes == {torch.bool} and len(operands) > 1
        return needed if needed != narrowest or (torch.bool in dtypes and not stays_boolean) else None

    def _is_known(self, tensor: Tensor) -> bool:
        """Whether its values are fixed, and can be read. Under `torch.vmap` none can."""
        return not transforms_are_active() and not self._tracer.is_traced(tensor)

    def _may_be_negative(self, tree: Any) -> bool:
        if transforms_are_active():
            return bool(tensors_in(tree))
        with untraced():
            series = map(self._tracer.whole_series, tensors_in(tree))
            return any(self._tracer.is_traced(each) or bool((each < 0).any()) for each in series)

    def _dtype_that_holds(self, values: Any, own: torch.dtype) -> torch.dtype:
        """`own` if that changes none of `values`; else int64; else the model's dtype."""
        candidates = (dtype for dtype in (own, torch.int64) if all(self._fits(each, dtype) for each in leaves(values)))
        return next(candidates, torch.get_default_dtype())

    def _fits(self, value: Any, dtype: torch.dtype) -> bool:
        low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        if isinstance(value, int | float):
            return bool(low <= value <= high and value % 1 == 0)
        if not (isinstance(value, Tensor) or hasattr(value, "__array__")):
            return True
        with untraced():
            value = torch.as_tensor(value)
            if torch.promote_types(value.dtype, dtype) == dtype:
                return True
            if not self._is_known(value) or value.is_complex():
                return False
            value = value.double()
            is_within = (value >= max(low, -_LARGEST)) & (value <= min(high, _LARGEST))
            return bool((is_within & (value == value.round())).all())

    def _converted(self, call: _Call, dtype: torch.dtype) -> _Call:
        if call.is_in_place and call.args and isinstance(target := call.args[0], Tensor):
            if _is_whole(target.dtype) and target.dtype != dtype:
                self._widen(target, dtype)
            dtype = target.dtype
        return call.mapped(lambda each: each.to(dtype))

    def _widen(self, target: Tensor, dtype: torch.dtype) -> None:
        """Changes the dtype of `target` in place, with every tensor that shares its memory."""
        target.copy_(target)  # The tracer refuses this write if the tensor is not the model's own.
        storage, itemsize = target.untyped_storage(), target.itemsize
        found = [each for tensor in (target, *self._alive.values()) for each in (tensor, tensor._base)]
        aliases = {id(each): each for each in found if each is not None and each.untyped_storage() is storage}
        size = storage.nbytes() // itemsize
        whole = next((each for each in aliases.values() if each.is_contiguous() and each.numel() == size), None)
        memory = (target.as_strided((size,), (1,), 0) if whole is None else whole).to(dtype)
        with unwatched():
            for each in aliases.values():
                each.data = memory.as_strided(each.shape, each.stride(), each.storage_offset())

    def _borrowed_dtype(self, call: _Call) -> torch.dtype | None:
        """The whole dtype of a cast that takes it from another tensor, as `a.to(x)` and `dtype=x.dtype` do."""
        if call.name in ("to", "type_as") and call.args[1:] and isinstance(other := call.args[1], Tensor):
            return other.dtype if _is_whole(other.dtype) else None
        dtype = next(filter(_is_whole, [*call.args, *call.kwargs.values()]), None)
        if not dtype:
            return None
        frame = caller()
        if self._dtype_was_just_read(frame) or _builds_a_distribution(frame):
            return dtype
        is_in_a_variable = self._model_read_a_dtype and any(each is dtype for each in frame.f_locals.values())
        if is_in_a_variable and is_users(frame.f_code.co_filename) and self._dtype_of_cast(call, dtype) != dtype:
            raise error_here(
                f"The model casts to {dtype}, which would truncate, and may have taken that dtype from a column of "
                "whole numbers. To keep the values, use torch.get_default_dtype(). To truncate them, write .long()."
            )
        return None

    def _dtype_was_just_read(self, frame: FrameType) -> bool:
        read = self._dtype_read
        return read is not None and read[0] is frame and read[1] >= frame.f_lineno

    def _dtype_of_cast(self, call: _Call, dtype: torch.dtype) -> torch.dtype:
        if call.name in _CASTS:
            return self._dtype_that_holds(call.value(_CASTS[call.name]), dtype)
        return self._dtype_that_holds(call.args, dtype) if call.name == "arange" else torch.get_default_dtype()

    def _cast(self, call: _Call, dtype: torch.dtype) -> Any:
        if (needed := self._dtype_of_cast(call, dtype)) == dtype:
            return call.run()
        if call.name in ("to", "type", "type_as"):
            return call.args[0].to(needed)
        return call._replace(kwargs=call.kwargs | {"dtype": needed}).run()

    def _is_sum_of_booleans(self, call: _Call, operands: list[Tensor]) -> bool:
        """Whether torch would have given booleans, and we give counts."""
        if call.name not in ("add", "iadd", "mul", "imul") or len(operands) != 2 or transforms_are_active():
            return False
        sums = [storage_of(each) in self._sums_of_booleans for each in operands]
        are_booleans = all(is_sum or each.dtype == torch.bool for each, is_sum in zip(operands, sums, strict=True))
        return are_booleans and (any(sums) or "add" in call.name) and all(_is_whole(each.dtype) for each in operands)

    def _check_sums_of_booleans(self, call: _Call) -> None:
        if not self._sums_of_booleans or transforms_are_active():
            return
        if call.name in ("long", "to"):
            self._sums_of_booleans.discard(storage_of(call.args[0]))
        index = call.args[1] if call.name in ("getitem", "setitem") else ()
        used_as_booleans = call.args if call.name in _LOGIC else index
        if any(storage_of(each) in self._sums_of_booleans for each in tensors_in(used_as_booleans)):
            raise error_here(
                "The model selects with a sum of booleans, which counts them: True + True is 2. For a mask of the "
                "rows where either holds, write a | b. To index by the count, write (a + b).long()."
            )


def _exponent(call: _Call) -> tuple[Any, ...]:
    """The exponent of a power, in a tuple that is empty if it was passed by keyword."""
    return call.args[:1] if call.name == "rpow" else call.args[1:2]


def _in_float64(call: _Call) -> Any:
    """The result of the call on floats, computed out of the model's sight; None if it has none."""
    with untraced():
        try:
            return call.mapped(lambda each: each.to(torch.float64, copy=True)).run()
        except (RuntimeError, IndexError):  # The call itself will report the mistake.
            return None


def _builds_a_distribution(frame: FrameType) -> bool:
    """Whether `frame` is constructing a distribution of torch's.

    Those give every argument the dtype of the first, and most cannot draw with integers.
    """
    while frame.f_back and frame.f_code.co_name == "<listcomp>":
        frame = frame.f_back
    if frame.f_code.co_name == "broadcast_all":
        return module_of(frame) == "torch.distributions.utils"
    return frame.f_code.co_name == "__init__" and module_of(frame).startswith("torch.distributions.")

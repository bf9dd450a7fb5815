"""How much work a traced graph is, from its shapes alone."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cobnut._compiler.affine_loops import affine_loops
from cobnut._compiler.ir.functions import FUNCTIONS
from cobnut._compiler.ir.graph import Call, Constant, View, leaves

_PRODUCTS = {"mm", "bmm", "mv", "addmm", "addmv", "baddbmm"}
_CUBIC = {
    "linalg_cholesky_ex": 1 / 6,
    "linalg_lu_factor_ex": 1 / 3,
    "linalg_solve_triangular": 1 / 2,
    "cholesky_solve": 1,
    "cholesky_inverse": 1,
    "linalg_lu_solve": 1,
}
_PIVOT = 50  # Instructions that one pivot of a sweep waits for.
_LIKE_EXP = {
    "sigmoid", "softplus", "log_sigmoid_forward", "logsumexp", "logaddexp", "xlogy", "_softmax", "_log_softmax",
    "binary_cross_entropy_with_logits", "gelu", "elu", "logit", "special_xlog1py",
}  # fmt: skip
_FUSED_AWAY = 0.3  # What an operation without a function of its own costs on average, after simplification.
_TYPICAL_ROUNDS = 4  # Iterations of a loop that stops on a condition, as an ODE's steps do.
_FEWEST_MEMBERS = 32
LARGE_PRODUCT = 2**14  # Multiplications.
WIDEST_TILE = 512  # Columns.
_WIDE_DATA = 128  # Columns.
_SMALL_MATRIX, _MANY_ROWS = 128 * 128, 256


def suits_tiles(sides: Sequence[int]) -> bool:
    """Whether a product with these three sides is of many rows with a small matrix."""
    shortest, middle, longest = sorted(sides)
    return middle <= WIDEST_TILE and shortest * middle <= _SMALL_MATRIX and longest >= max(_MANY_ROWS, 2 * middle)


def joins_tiles(a: Sequence[int], b: Sequence[int], is_data: Sequence[bool]) -> bool:
    """Whether a product is better done a tile of rows at a time. BLAS, though, reads data once for all chains."""
    sides = [a[0], a[-1], math.prod(b[1:])]
    larger, larger_is_data = max(zip((a, b), is_data, strict=True), key=lambda each: math.prod(each[0]))
    is_mostly_data = larger_is_data and a[-1] > 1 and (min(sides) == 1 or min(larger) > _WIDE_DATA)
    return len(a) == 2 and suits_tiles(sides) and not is_mostly_data


def pays_for_blas(a: Sequence[int], b: Sequence[int]) -> bool:
    """Whether to give BLAS a product of these shapes. One with a short sum or two short sides is better written out."""
    sides = sorted([a[-2] if a[1:] else 1, a[-1], b[-1] if b[1:] else 1])
    return a[-1] > 8 and sides[1] > (16 if sides[0] == 1 else 8) and math.prod(sides) >= LARGE_PRODUCT


@dataclass
class Work:
    """The cost of one evaluation for one chain."""

    pointwise: float = 0  # Rough instructions that lanes share.
    serial: float = 0  # Rough instructions that follow one another.
    scanned: float = 0  # Those of them that a GPU solves by a parallel scan.
    member: float = 0  # Rough instructions of one among the `members` that run side by side, on a lane each.
    members: int = 0
    products: float = 0  # Multiplications in large products with a vector, which chains can share.
    blocked: float = 0  # Multiplications in large products of two matrices, which run nearly at the peak for one chain.
    factorisations: float = 0  # Multiplications in factorisations and solves.
    sweeps: float = 0  # Multiplications in the sweeps of covariances.
    matrix_elements: float = 0  # What the products that go to BLAS read.
    calls: int = 0  # Of BLAS and LAPACK, if torch runs them.
    longest: int = 1  # Elements of the largest tensor.


def measure(calls: Sequence[Call], lengths: Mapping[int, int]) -> Work:
    """The work of `calls`. `lengths` maps each number of rows that least squares condenses to the number left."""
    ends, work, affine = [call for call in calls if call.name == "loop_end"], Work(), affine_loops(calls)
    rounds = {end.args[0]: _TYPICAL_ROUNDS if end.kwargs["conditional"] else end.args[1] for end in ends}
    members = {end.args[0]: end.args[1] for end in ends if end.kwargs["side_by_side"]}
    batches = {end.args[0]: count for end in ends if not end.loops and (count := _batch_of(end)) >= _FEWEST_MEMBERS}
    work.members = max((members | batches).values(), default=0)
    for call in calls:
        serial, pointwise = work.serial, work.pointwise
        _add(work, call, math.prod(rounds.get(loop, 1) for loop in call.loops), lengths)
        count = math.prod(members.get(loop, 1) for loop in call.loops)
        work.serial = serial + (work.serial - serial) / count
        if (count := max([count, *(batches.get(loop, 1) for loop in call.loops)])) > 1:
            work.member += (work.pointwise - pointwise) / count
        elif call.loops and call.loops <= affine:
            work.scanned += work.serial - serial
    return work


def _batch_of(end: Call) -> int:
    """The longest axis of a loop's carry. It is usually one of independent members, which lowering will find."""
    firsts = [] if end.kwargs["reverse"] else [first for _, first, _ in end.args[2]]
    return max((extent for first in firsts for extent in first.shape), default=0)


def _add(work: Work, call: Call, repeats: int, lengths: Mapping[int, int]) -> None:
    def compiled(shape: Sequence[int]) -> list[int]:
        return [lengths.get(extent, extent) for extent in shape]

    views = [leaf for leaf in leaves(call.args) if isinstance(leaf, View)]
    shapes = [compiled(view.shape) for view in views]
    made = math.prod(compiled(call.results[0].shape)) if call.results else 0
    if call.name in _PRODUCTS:
        a, b = shapes[-2:]
        if pays_for_blas(a, b) and not call.loops:
            _add_product(work, a, b, made * a[-1], [isinstance(view.base, Constant) for view in views[-2:]])
        else:
            work.pointwise += repeats * made * a[-1]
    elif call.name == "cobnut::covariance_distances":  # The other operations on a covariance read its sweep.
        n = shapes[0][-1]
        work.sweeps += repeats * math.prod(shapes[0]) * n / 2
        work.serial += repeats * _PIVOT * n
        work.calls += 1
    elif call.name in _CUBIC:
        n = shapes[1 if call.name == "cholesky_solve" else 0][-1]
        work.factorisations += repeats * _CUBIC[call.name] * max(map(math.prod, shapes)) * n
        work.serial += repeats * n * n
        work.calls += 1
    elif not call.name.startswith("loop_"):
        function = FUNCTIONS.get("exp" if call.name in _LIKE_EXP else call.name.removeprefix("special_"))
        cost = function.cost if function and function.cost > 1 and call.name != "pow" else _FUSED_AWAY
        elements = max([made, *map(math.prod, shapes)])
        # The function of a broadcast value, such as the logarithm of one scale for all rows, is hoisted from the loop.
        distinct = math.prod(compiled(_unbroadcast(views[0]))) if function and len(views) == 1 else elements
        work.pointwise += repeats * cost * distinct
        work.serial += repeats * cost
        work.longest = max(work.longest, elements)


def _add_product(work: Work, a: Sequence[int], b: Sequence[int], count: int, is_data: Sequence[bool]) -> None:
    is_tiled = joins_tiles(a, b, is_data)
    if is_tiled or min(a[-2] if a[1:] else 1, b[-1] if b[1:] else 1) > 1:
        work.blocked += count
    else:
        work.products += count
    if not is_tiled:
        work.matrix_elements += math.prod(a) + math.prod(b)
        work.calls += 1


def _unbroadcast(view: View) -> list[int]:
    return [extent for extent, stride in zip(view.shape, view.strides, strict=True) if stride]

"""Linear algebra and sparse matrices."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from cobnut._compiler.tracing.factors import note_factor
from cobnut._loops.stepping.tolerance import generic_vector
from cobnut._stan.dataflow import ops
from cobnut._stan.dataflow.boxes import Array, number
from cobnut._stan.dataflow.ops import Op
from cobnut._stan.functions.constraints import check_covariance, check_symmetric
from cobnut._stan.functions.containers import as_matrix, indexed
from cobnut._stan.functions.scalars import LOG, ROOT, SQUARE
from cobnut._stan.functions.use import Builtin, Use, table, with_core
from cobnut._stan.value_types import ROW_VECTOR, VECTOR
from cobnut.distributions._multivariate.covariance import cholesky


def _noted_cholesky(matrix: Tensor) -> Tensor:
    note_factor(factor := cholesky(matrix), matrix)
    return factor


def _product(first: Tensor, second: Tensor) -> Tensor:
    """One matrix that serves the whole batch loses its axes of length 1, so that torch makes one large product."""
    batch = torch.broadcast_tensors(first[..., :0, :0], second[..., :0, :0])[0].shape[:-2]
    plain = [each.reshape(each.shape[-2:]) if each.shape[:-2].numel() == 1 else each for each in (first, second)]
    return (plain[0] @ plain[1]).reshape(*batch, first.shape[-2], second.shape[-1])


def _times_vector(matrix: Tensor, vector: Tensor) -> Tensor:
    if matrix.dim() == 2 and vector.dim() == 1:
        return matrix @ vector
    if matrix.shape[:-2].numel() == 1:
        return _product(vector.unsqueeze(-2), matrix.mT).squeeze(-2)
    return _product(matrix, vector.unsqueeze(-1)).squeeze(-1)


def _solve(matrix: Tensor, sides: Tensor) -> Tensor:
    batch = torch.broadcast_tensors(matrix[..., :0, :0], sides[..., :0, :0])[0].shape[:-2]
    return torch.linalg.solve_ex(matrix, sides.expand(*batch, -1, -1)).result


PRODUCT, TIMES_VECTOR = Op(_product, "(m,k),(k,n)->(m,n)"), Op(_times_vector, "(m,k),(k)->(m)")
_CHOLESKY, _INVERSE = Op(_noted_cholesky, "(n,n)->(n,n)"), Op(lambda x: torch.linalg.inv_ex(x).inverse, "(n,n)->(n,n)")
_SOLVE = Op(_solve, "(n,n),(n,k)->(n,k)")
_SOLVE_LOWER = Op(functools.partial(torch.linalg.solve_triangular, upper=False), "(n,n),(n,k)->(n,k)")
_SOLVE_UPPER = Op(functools.partial(torch.linalg.solve_triangular, upper=True), "(n,n),(n,k)->(n,k)")
_EXPONENTIAL = Op(lambda x: torch.linalg.matrix_exp(x.contiguous()), "(n,n)->(n,n)")


def _turned(matrix: Array) -> Array:
    return matrix.swapaxes(1, 2)


def _multiply(use: Use, first: Array, second: Array) -> Array:
    if min(first.ndim, second.ndim) == 1:
        return use(ops.MULTIPLY, first, second)
    if use.types == (VECTOR, ROW_VECTOR):
        return use(ops.MULTIPLY, first[:, :, None], second[:, None])
    if first.ndim == 2:
        return use(ops.DOT, first, second) if second.ndim == 2 else use(TIMES_VECTOR, _turned(second), first)
    return use(TIMES_VECTOR if second.ndim == 2 else PRODUCT, first, second)


def _factor(use: Use, matrix: Array) -> Array:
    check_covariance(use, "the matrix", matrix)
    return use(_CHOLESKY, matrix)


def _solve_by_factor(use: Use, factor: Array, sides: Array) -> Array:
    return use(_SOLVE_UPPER, _turned(factor), use(_SOLVE_LOWER, factor, sides))


def _left(solve: Callable[[Use, Array, Array], Array]) -> Builtin:
    return lambda use, a, b: solve(use, a, b) if b.ndim == 3 else solve(use, a, b[:, :, None])[:, :, 0]


def _right(solve: Callable[[Use, Array, Array], Array]) -> Builtin:
    """`solve` is given the matrix's transpose."""
    return lambda use, b, a: _left(solve)(use, _turned(a), b.swapaxes(1, -1)).swapaxes(1, -1)


def _by_op(op: Op) -> Callable[[Use, Array, Array], Array]:
    return lambda use, matrix, sides: use(op, matrix, sides)


def _solve_covariance(use: Use, matrix: Array, sides: Array) -> Array:
    return _solve_by_factor(use, _factor(use, matrix), sides)


def _symmetrised(matrix: Array) -> Array:
    """From its lower triangle."""
    return np.where(np.tri(*matrix.shape[1:], dtype=np.bool_), matrix, _turned(matrix))


def _outer(use: Use, matrix: Array) -> Array:
    return use(PRODUCT, matrix, _turned(matrix))


def _square(use: Use, matrix: Array) -> Array:
    if matrix.shape[1] != matrix.shape[2]:
        raise use.machine.error(f"{use.name} needs a square matrix, and this has size {list(matrix.shape[1:])}.")
    return matrix


def _diagonal(matrix: Array) -> Array:
    return matrix.diagonal(axis1=1, axis2=2)


def _dots(axis: int) -> Builtin:
    def dots(use: Use, *args: Array) -> Array:
        use.same_size(*args)
        first, *others = (np.moveaxis(as_matrix(*each), axis, 2) for each in zip(args, use.types, strict=True))
        return use(ops.DOT, first, *(others or [first]))

    return dots


def _scaled(use: Use, matrix: Array, vector: Array, axis: int) -> Array:
    if matrix.shape[axis] != vector.shape[1]:
        raise use.mismatch(matrix.shape[1:], vector.shape[1:])
    return use(ops.MULTIPLY, matrix, np.expand_dims(vector, 3 - axis))


def _add_diag(use: Use, matrix: Array, addend: Array) -> Array:
    diagonal = use.elementwise(ops.ADD, _diagonal(matrix), addend)
    result, places = np.array(np.broadcast_to(matrix, (len(diagonal), *matrix.shape[1:]))), np.arange(diagonal.shape[1])
    result[:, places, places] = diagonal
    return result


def _quad_form(use: Use, matrix: Array, other: Array) -> Array:
    if use.name == "quad_form_sym":
        check_symmetric(use, "the matrix", matrix)
    if other.ndim == 2:
        return use(ops.DOT, other, use(TIMES_VECTOR, matrix, other))
    result = use(PRODUCT, _turned(other), use(PRODUCT, matrix, other))
    return _symmetrised(result) if use.name == "quad_form_sym" else result


def _trace(use: Use, x: Array) -> Array:
    return use.total(_diagonal(x)) if x.ndim == 3 else x


def _power(use: Use, matrix: Array, exponent: Array) -> Array:
    result = np.eye(_square(use, matrix).shape[1])[None]
    for place, digit in enumerate(f"{use.size(exponent):b}"):
        result = use(PRODUCT, result, result) if place else result
        result = result if digit == "0" else use(PRODUCT, result, matrix) if place else matrix
    return result


def _signed_qr(matrix: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    """As in Stan, the diagonal of R is not negative."""
    q, r = torch.linalg.qr(matrix, mode)
    signs = torch.where(r.diagonal(dim1=-2, dim2=-1) < 0, -1.0, 1.0)
    signs = torch.nn.functional.pad(signs, (0, q.shape[-1] - signs.shape[-1]), value=1.0)
    return q * signs.unsqueeze(-2), r * signs.unsqueeze(-1)


def _decomposition(
    function: Callable[[Tensor], tuple[Tensor, ...]], shapes: Callable[..., list[tuple[int, ...]]]
) -> Builtin:
    """Its parts come end to end from one node, so a program that asks for them one by one gets equal nodes."""

    def flat(matrix: Tensor) -> Tensor:
        return torch.cat([each.reshape(*matrix.shape[:-2], -1) for each in function(matrix)], -1)

    def sizes(shape: tuple[int, ...]) -> list[int]:
        return [int(np.prod(each)) for each in shapes(*shape, min(shape))]

    op = Op(flat, "(m,n)->(k)", shape=lambda shape: (sum(sizes(shape)),))

    def parts(use: Use, matrix: Array) -> tuple[Array, ...]:
        pieces = np.split(use(op, matrix), np.cumsum(sizes(matrix.shape[1:]))[:-1], 1)
        wanted = shapes(*matrix.shape[1:], min(matrix.shape[1:]))
        return tuple(each.reshape(len(each), *shape) for each, shape in zip(pieces, wanted, strict=True))

    return parts


def _finite(function: Callable[[Tensor], tuple[Tensor, ...]]) -> Callable[[Tensor], tuple[Tensor, ...]]:
    """LAPACK raises at a NaN, where a draw should only fail."""

    def guarded(matrix: Tensor) -> tuple[Tensor, ...]:
        is_finite = matrix.isfinite().flatten(-2).all(-1)
        parts = function(torch.where(is_finite[..., None, None], matrix, 0.0))
        return tuple(
            torch.where(is_finite[..., *[None] * (each.dim() - is_finite.dim())], each, torch.nan) for each in parts
        )

    return guarded


def _signed_eigh(matrix: Tensor) -> tuple[Tensor, ...]:
    """The signs are fixed by a rule, since a kernel and LAPACK must agree on them."""
    values, vectors = torch.linalg.eigh(matrix)
    leanings = (generic_vector(matrix.new_empty(matrix.shape[-1])).unsqueeze(-1) * vectors).sum(-2, keepdim=True)
    return torch.where(leanings < 0, -vectors, vectors), values


def _svd(matrix: Tensor) -> tuple[Tensor, ...]:
    u, values, vh = torch.linalg.svd(matrix, full_matrices=False)
    return u, values, vh.mT


_qr = _decomposition(functools.partial(_signed_qr, mode="complete"), lambda m, n, _: [(m, m), (m, n)])
_qr_thin = _decomposition(functools.partial(_signed_qr, mode="reduced"), lambda m, n, k: [(m, k), (k, n)])
_singular = _decomposition(_finite(_svd), lambda m, n, k: [(m, k), (k,), (n, k)])
_eigh = _decomposition(_finite(_signed_eigh), lambda m, n, _: [(m, n), (n,)])


def _eigen(use: Use, matrix: Array) -> tuple[Array, ...]:
    check_symmetric(use, "the matrix", _square(use, matrix))
    return _eigh(use, matrix)


def _part(decomposition: Builtin, place: int) -> Builtin:
    return lambda use, matrix: decomposition(use, matrix)[place]


def _csr_extract(use: Use, matrix: Array) -> tuple[Array, ...]:
    """An element that depends on parameters counts as not zero."""
    present = matrix != 0
    use.machine.uniform(np.unique(present, axis=0, return_inverse=True)[1].ravel() + 0.0, "A sparse matrix")
    rows, columns = np.nonzero(present[0])
    return (
        matrix[:, rows, columns],
        columns[None] + 1.0,
        np.searchsorted(rows, np.arange(matrix.shape[1] + 1))[None] + 1.0,
    )


def _csr_rows(use: Use, rows: Array, values: Array, columns: Array, starts: Array) -> Array:
    """The count of each row."""
    use.machine.uniform(
        np.unique(use.machine.known(starts, "A sparse matrix"), axis=0, return_inverse=True)[1].ravel() + 0.0, ""
    )
    use.same_size(values, columns)
    counts = np.diff(starts[0]).astype(np.int64)
    if len(counts) != use.size(rows) or starts[0, 0] != 1 or (counts < 0).any() or counts.sum() != values.shape[1]:
        raise use.machine.error(
            f"In {use.name}, u must rise from 1 to the size of w plus 1, with m + 1 elements. Use csr_extract_u."
        )
    return counts


def _sums_of_runs(use: Use, terms: Array, counts: Array) -> Array:
    """Each count makes a node of its own, and those are merged later."""
    sums, starts, machine = np.zeros((len(terms), len(counts))), np.cumsum(counts) - counts, use.machine
    again = machine.repeating()
    for count in np.unique(counts[counts > 0]):
        again()
        sums[:, counts == count] = use(ops.SUM, terms[:, starts[counts == count, None] + np.arange(count)])
    return sums


def _csr_times(use: Use, rows: Array, width: Array, values: Array, columns: Array, starts: Array, x: Array) -> Array:
    counts = _csr_rows(use, rows, values, columns, starts)
    if use.size(width) != x.shape[1]:
        raise use.mismatch((len(counts), use.size(width)), x.shape[1:])
    return _sums_of_runs(use, use(ops.MULTIPLY, values, indexed(use, x, columns)), counts)


def _csr_dense(use: Use, rows: Array, width: Array, values: Array, columns: Array, starts: Array) -> Array:
    counts = _csr_rows(use, rows, values, columns, starts)
    use.machine.check_size(shape := (max(len(values), len(columns)), len(counts), use.size(width)))
    places = indexed(use, np.arange(float(shape[2]))[None], use.machine.known(columns, "A sparse matrix"))
    dense = np.zeros(shape)
    dense[np.arange(shape[0])[:, None], np.repeat(np.arange(len(counts)), counts), places.astype(np.int64)] = values
    return dense


def _squared_distance(use: Use, first: Array, second: Array) -> Array:
    return use.total(use(SQUARE, use.elementwise(ops.SUBTRACT, first, second)))


def _identity_like(use: Use, matrix: Array) -> Array:
    return np.eye(_square(use, matrix).shape[1])[None]


def _lower(matrix: Array) -> Array:
    return np.where(np.tri(*matrix.shape[1:], dtype=np.bool_), matrix, 0.0)


ALGEBRA = table(
    ("multiply", _multiply),
    ("dot_product", lambda use, a, b: use(ops.DOT, a, b)),
    ("dot_self", lambda use, x: use.total(use(SQUARE, x))),
    ("squared_distance", _squared_distance),
    ("distance", lambda use, a, b: use(ROOT, _squared_distance(use, a, b))),
    ("columns_dot_product columns_dot_self", _dots(1)),
    ("rows_dot_product rows_dot_self", _dots(2)),
    ("tcrossprod", _outer),
    ("crossprod", lambda use, x: _outer(use, _turned(x))),
    ("multiply_lower_tri_self_transpose", lambda use, x: _outer(use, _lower(x))),
    ("symmetrize_from_lower_tri", lambda use, x: _symmetrised(_square(use, x))),
    ("mdivide_left", _left(_by_op(_SOLVE))),
    ("mdivide_right", _right(_by_op(_SOLVE))),
    ("mdivide_left_tri_low", _left(_by_op(_SOLVE_LOWER))),
    ("mdivide_right_tri_low", _right(_by_op(_SOLVE_UPPER))),
    ("mdivide_left_spd", _left(_solve_covariance)),
    ("mdivide_right_spd", _right(_solve_covariance)),
    ("inverse", lambda use, x: use(_INVERSE, x)),
    ("inverse_spd", lambda use, x: _solve_covariance(use, x, _identity_like(use, x))),
    ("chol2inv", lambda use, x: _solve_by_factor(use, x, _identity_like(use, x))),
    ("generalized_inverse", with_core("(m,n)->(n,m)", torch.linalg.pinv)),
    ("cholesky_decompose", _factor),
    ("matrix_exp", lambda use, x: use(_EXPONENTIAL, x)),
    ("matrix_exp_multiply", lambda use, x, b: use(PRODUCT, use(_EXPONENTIAL, x), b)),
    ("scale_matrix_exp_multiply", lambda use, t, x, b: use(PRODUCT, use(_EXPONENTIAL, use(ops.MULTIPLY, t, x)), b)),
    ("matrix_power", _power),
    ("diagonal", lambda _, x: _diagonal(x)),
    ("trace", lambda use, x: _trace(use, _square(use, x))),
    ("determinant", with_core("(n,n)->()", torch.linalg.det)),
    ("log_determinant", with_core("(n,n)->()", lambda x: torch.linalg.slogdet(x).logabsdet)),
    (
        "log_determinant_spd",
        lambda use, x: use(ops.MULTIPLY, number(2), use.total(use(LOG, _diagonal(_factor(use, x))))),
    ),
    ("diag_matrix", lambda _, x: np.where(np.eye(x.shape[1], dtype=bool), x[:, :, None], 0.0)),
    ("add_diag", _add_diag),
    ("diag_pre_multiply", lambda use, vector, x: _scaled(use, x, vector, 1)),
    ("diag_post_multiply", lambda use, x, vector: _scaled(use, x, vector, 2)),
    ("quad_form_diag", lambda use, x, vector: _scaled(use, _scaled(use, x, vector, 1), vector, 2)),
    ("quad_form quad_form_sym", _quad_form),
    ("trace_quad_form", lambda use, a, b: _trace(use, _quad_form(use, a, b))),
    ("trace_gen_quad_form", lambda use, d, a, b: _trace(use, use(PRODUCT, d, _quad_form(use, a, b)))),
    ("trace_dot", lambda use, a, b: use.total(use.elementwise(ops.MULTIPLY, a, _turned(b)))),
    ("qr", _qr),
    ("qr_thin", _qr_thin),
    ("eigendecompose_sym", _eigen),
    ("svd", _singular),
    ("csr_extract", _csr_extract),
    *(
        (name, _part(decomposition, place))
        for names, decomposition in (
            ("qr_Q qr_R", _qr),
            ("qr_thin_Q qr_thin_R", _qr_thin),
            ("eigenvectors_sym eigenvalues_sym", _eigen),
            ("svd_U singular_values svd_V", _singular),
            ("csr_extract_w csr_extract_v csr_extract_u", _csr_extract),
        )
        for place, name in enumerate(names.split())
    ),
    ("csr_to_dense_matrix", _csr_dense),
    ("csr_matrix_times_vector", _csr_times),
)

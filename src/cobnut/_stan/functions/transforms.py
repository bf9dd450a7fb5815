"""Stan's maps from unconstrained coordinates, for parameters and as the functions that end in `_constrain`.

Those that cobnut's own supports share are taken from there. The others follow the reference manual of Stan 2.37.
"""

import functools
import math

import numpy as np
import torch
from torch import Tensor
from torch.distributions import constraints
from torch.nn.functional import pad

from cobnut._stan.dataflow.boxes import Array
from cobnut._stan.dataflow.ops import Op, Shape
from cobnut._stan.functions.use import Builtin, Use
from cobnut.constraints import _matrices
from cobnut.constraints._interface import Transform
from cobnut.constraints._supports import Ordered, PositiveOrdered, rounding_allowance
from cobnut.constraints._transforms import transform_onto
from cobnut.distributions._multivariate.covariance import cholesky


def _helmert(u: Tensor) -> Tensor:
    counts = torch.arange(1, u.shape[-1] + 1, dtype=u.dtype, device=u.device)
    weights = u / (counts * (counts + 1)).sqrt()
    return pad(weights.flip(-1).cumsum(-1).flip(-1), (0, 1)) - pad(counts * weights, (1, 0))


def _from_helmert(x: Tensor) -> Tensor:
    counts = torch.arange(1, x.shape[-1], dtype=x.dtype, device=x.device)
    return (x[..., :-1].cumsum(-1) - counts * x[..., 1:]) / (counts * (counts + 1)).sqrt()


def _if_zero(error: Tensor, u: Tensor) -> Tensor:
    return torch.where(error.abs() <= rounding_allowance(u), u, math.nan)


class _SumToZero(Transform):
    removes = 1

    def forward(self, u: Tensor) -> tuple[Tensor, None]:
        return _helmert(u), None

    def inverse(self, x: Tensor) -> Tensor:
        return _if_zero(x.sum(-1, keepdim=True), _from_helmert(x))


class _SumToZeroMatrix(Transform):
    """Stan's basis for a matrix is the vector's along each axis, with the first row and column moved to the end."""

    def free_shape(self, shape: Shape) -> Shape:
        return (*shape[:-2], shape[-2] - 1, shape[-1] - 1)

    def forward(self, u: Tensor) -> tuple[Tensor, None]:
        return _helmert(_helmert(u).mT).mT.roll((-1, -1), (-2, -1)), None

    def inverse(self, x: Tensor) -> Tensor:
        return _SumToZero().inverse(_SumToZero().inverse(x.roll((1, 1), (-2, -1))).mT).mT


class _Simplex(Transform):
    """The inverse of the isometric log ratio (Egozcue and others, 2003)."""

    removes = 1

    def forward(self, u: Tensor) -> tuple[Tensor, Tensor]:
        logs = _helmert(u).log_softmax(-1)
        return logs.exp(), logs + math.log(logs.shape[-1]) / (2 * logs.shape[-1])

    def inverse(self, x: Tensor) -> Tensor:
        return _if_zero(x.sum(-1, keepdim=True) - 1, _from_helmert(x.log()))


class _SimplexColumns(Transform):
    def free_shape(self, shape: Shape) -> Shape:
        return (*shape[:-2], shape[-2] - 1, shape[-1])

    def forward(self, u: Tensor) -> tuple[Tensor, Tensor]:
        value, terms = _Simplex().forward(u.mT)
        return value.mT, terms

    def inverse(self, x: Tensor) -> Tensor:
        return _Simplex().inverse(x.mT).mT


class _UnitVector(Transform):
    """Its coordinates have a standard normal density, in place of a Jacobian."""

    def forward(self, u: Tensor) -> tuple[Tensor, Tensor]:
        return u / u.square().sum(-1, keepdim=True).sqrt(), -0.5 * u.square()

    def inverse(self, x: Tensor) -> Tensor:
        return _if_zero(x.square().sum(-1, keepdim=True) - 1, x)


class _CorrMatrix(_matrices.CorrMatrix):
    """Its partial correlations go by columns."""

    def _order(self, u: Tensor) -> Tensor:
        rows, columns = self._places(size := self._size(u))
        return (columns * size + rows).argsort()

    def forward(self, u: Tensor) -> tuple[Tensor, Tensor]:
        return super().forward(u[..., self._order(u).argsort()])

    def inverse(self, x: Tensor) -> Tensor:
        u = super().inverse(x)
        return u[..., self._order(u)]


class _TallCholesky(Transform):
    """A lower triangle, and then any further rows as they are."""

    def __init__(self, columns: int) -> None:
        self._columns, self._triangle = columns, columns * (columns + 1) // 2

    def free_shape(self, shape: Shape) -> Shape:
        return (*shape[:-2], self._triangle + (shape[-2] - self._columns) * self._columns)

    def forward(self, u: Tensor) -> tuple[Tensor, Tensor]:
        top, logs = _matrices.LowerCholesky().forward(u[..., : self._triangle])
        rest = u[..., self._triangle :]
        return torch.cat([top, rest.unflatten(-1, (-1, self._columns))], -2) if rest.numel() else top, logs

    def inverse(self, x: Tensor) -> Tensor:
        top = _matrices.LowerCholesky().inverse(x[..., : self._columns, :])
        return torch.cat([top, x[..., self._columns :, :].flatten(-2)], -1)


class _Affine(Transform):
    def __init__(self, offset: Tensor | float, multiplier: Tensor | float) -> None:
        self._offset, self._multiplier = offset, torch.as_tensor(multiplier)

    def forward(self, u: Tensor) -> tuple[Tensor, Tensor]:
        return self._offset + self._multiplier * u, self._multiplier.log().expand(u.shape)

    def inverse(self, x: Tensor) -> Tensor:
        return (x - self._offset) / self._multiplier


_SHAPED = {
    "simplex": _Simplex(),
    "row_stochastic_matrix": _Simplex(),
    "column_stochastic_matrix": _SimplexColumns(),
    "unit_vector": _UnitVector(),
    "sum_to_zero_vector": _SumToZero(),
    "sum_to_zero_matrix": _SumToZeroMatrix(),
    "ordered": transform_onto(Ordered()),
    "positive_ordered": transform_onto(PositiveOrdered()),
    "cholesky_factor_corr": _matrices.CorrCholesky(),
    "corr_matrix": _CorrMatrix(),
    "cov_matrix": _matrices.PositiveDefinite(),
}


def transform_of(kind: str, shape: Shape, bounds: dict[str, Tensor | float]) -> Transform:
    if kind == "cholesky_factor_cov":
        return _TallCholesky(shape[-1])
    if bounds.keys() & {"offset", "multiplier"}:
        return _Affine(bounds.get("offset", 0.0), bounds.get("multiplier", 1.0))
    interval = constraints.interval(bounds.get("lower", -math.inf), bounds.get("upper", math.inf))
    found = _SHAPED.get(kind) or transform_onto(interval)
    assert found
    return found


@functools.cache
def _ops_of(kind: str, names: tuple[str, ...], core: Shape) -> tuple[Op, Op, Op]:
    """The value, the log Jacobian and the coordinates, for values with that core shape."""
    free = transform_of(kind, core, {}).free_shape(core)

    def transform(bounds: tuple[Tensor, ...]) -> Transform:
        # A bound that needs a gradient may be infinite in any element, so none is read into Python.
        live = (each if each.requires_grad else each.detach().requires_grad_() for each in bounds)
        return transform_of(kind, core, dict(zip(names, live, strict=True)))

    def forward(u: Tensor, *bounds: Tensor) -> tuple[Tensor, Tensor | None]:
        with torch.device(u.device):
            return transform(bounds).forward(torch.broadcast_tensors(u, *bounds)[0])

    def jacobian(u: Tensor, *bounds: Tensor) -> Tensor:
        terms, batch = forward(u, *bounds)[1], u.dim() - len(free)
        return u.new_zeros(u.shape[:batch]) if terms is None else terms.flatten(batch).sum(-1) if core else terms

    def inverse(x: Tensor, *bounds: Tensor) -> Tensor:
        with torch.device(x.device):
            return (own := transform(bounds)).inverse(cholesky(x) if own.factored else x)

    def op(function: object, given: Shape, result: Shape) -> Op:
        signature = f"({','.join('mn'[: len(given)])})->()" if core else ""
        return Op(function, signature, shape=lambda *_: result)  # type: ignore[arg-type]

    return op(lambda *args: forward(*args)[0], free, core), op(jacobian, free, ()), op(inverse, core, free)


def _builtin(kind: str, names: tuple[str, ...], way: str) -> Builtin:
    def builtin(use: Use, x: Array, *others: Array) -> Array:
        own = "sum_to_zero_matrix" if kind == "sum_to_zero_vector" and use.types[0].base == "matrix" else kind
        core = x.shape[1 + use.types[0].array_dims :] if kind != "real" else ()
        if core and others:
            core = (use.size(others[0]), use.size(others[-1]))
        elif core and way != "unconstrain":
            core = tuple(2 * np.array(core) - transform_of(own, core, {}).free_shape(core))
        value, jacobian, inverse = _ops_of(own, names, tuple(map(int, core)))
        args = (x, *others) if names else (x,)
        use.same_size(*(each for each in args if each.ndim > 1))
        free = transform_of(own, core, {}).free_shape(core)
        if way != "unconstrain" and x.shape[x.ndim - len(free) :] != free:
            raise use.mismatch(x.shape[1:], core)
        if way == "jacobian":
            use.machine.add_term("jacobian", use(jacobian, *args))
        return use(inverse if way == "unconstrain" else value, *args)

    return builtin


_BOUNDED = {
    "lower_bound": ("lower",),
    "upper_bound": ("upper",),
    "lower_upper_bound": ("lower", "upper"),
    "offset_multiplier": ("offset", "multiplier"),
}
_KINDS = {
    "sum_to_zero": "sum_to_zero_vector",
    "stochastic_column": "column_stochastic_matrix",
    "stochastic_row": "row_stochastic_matrix",
} | {kind: kind for kind in (*_SHAPED, "cholesky_factor_cov")}

TRANSFORMS = {
    f"{name}_{way}": _builtin(_KINDS.get(name, "real"), _BOUNDED.get(name, ()), way)
    for name in (*_BOUNDED, *_KINDS)
    for way in ("constrain", "jacobian", "unconstrain")
}

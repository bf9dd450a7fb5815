"""Maps from unconstrained coordinates onto each support.

Each log Jacobian comes from the coordinates themselves, never from the rounded value, so it stays exact far into
the tails. An inverse is not finite outside the support.
"""

import math

import torch
from torch import Tensor
from torch.distributions import constraints
from torch.distributions.constraints import Constraint
from torch.nn.functional import logsigmoid, pad

from cobnut.constraints import _matrices
from cobnut.constraints._interface import Shape, Transform
from cobnut.constraints._supports import (
    Bound,
    Ordered,
    PositiveOrdered,
    SumToZero,
    UnitVector,
    bounds,
    corr_matrix,
    innermost,
    is_real,
    is_simplex,
    rounding_allowance,
    sum_to_zero,
    unit_vector,
)


def _is_number(bound: Bound, number: float) -> bool:
    """Whether every element of `bound` equals `number`, and depends on no parameter."""
    if isinstance(bound, Tensor):
        return not bound.requires_grad and bool((bound == number).all())
    return bound == number


class _HalfLine(Transform):
    def __init__(self, end: Bound, direction: int) -> None:
        self.end, self.direction = end, direction

    def forward(self, u: Tensor) -> tuple[Tensor, Tensor]:
        return self.end + self.direction * u.exp(), u

    def logs(self, u: Tensor) -> tuple[Tensor, ...]:
        return (u,) if _is_number(self.end, 0) and self.direction == 1 else ()

    def inverse(self, x: Tensor) -> Tensor:
        return (self.direction * (x - self.end)).log()


class _Interval(Transform):
    def __init__(self, low: Bound, high: Bound) -> None:
        self.low, self.high = low, high

    def forward(self, u: Tensor) -> tuple[Tensor, Tensor]:
        width = torch.as_tensor(self.high - self.low, dtype=u.dtype)
        # The value is measured from the nearer end, so that its distance from that end, and its gradient, stay
        # accurate.
        gap = width * torch.sigmoid(torch.where(u < 0, u, -u))
        return torch.where(u < 0, self.low + gap, self.high - gap), width.log() + 2 * logsigmoid(u) - u

    def logs(self, u: Tensor) -> tuple[Tensor, ...]:
        from_zero, to_one = _is_number(self.low, 0), _is_number(self.high, 1)
        if not (from_zero or to_one):
            return ()
        log_width = torch.as_tensor(self.high - self.low, dtype=u.dtype).log()
        log_value = log_width + logsigmoid(u) if from_zero else self.forward(u)[0].log()
        return (log_value, log_width + logsigmoid(-u)) if to_one else (log_value,)

    def inverse(self, x: Tensor) -> Tensor:
        return (x - self.low).log() - (self.high - x).log()


class _PartlyBounded(Transform):
    """An interval whose ends are infinite for some elements, or may become so."""

    def __init__(self, low: Tensor, high: Tensor) -> None:
        self.has_low, self.has_high = low > -math.inf, high < math.inf
        both = self.has_low & self.has_high
        # Unused branches get harmless ends: an infinity there would put NaN in the gradient.
        self.branches = (
            _Interval(torch.where(both, low, 0.0), torch.where(both, high, 1.0)),
            _HalfLine(torch.where(self.has_low, low, 0.0), 1),
            _HalfLine(torch.where(self.has_high, high, 0.0), -1),
        )

    def _choose(self, both: Tensor, above: Tensor, below: Tensor, free: Tensor | float) -> Tensor:
        return torch.where(
            self.has_low, torch.where(self.has_high, both, above), torch.where(self.has_high, below, free)
        )

    def forward(self, u: Tensor) -> tuple[Tensor, Tensor]:
        one_sided = torch.where(self.has_low != self.has_high, u, 0.0)
        both, above, below = (
            self.branches[0].forward(u),
            self.branches[1].forward(one_sided),
            self.branches[2].forward(one_sided),
        )
        return self._choose(both[0], above[0], below[0], u), self._choose(both[1], above[1], below[1], 0.0)

    def inverse(self, x: Tensor) -> Tensor:
        both, above, below = (branch.inverse(x) for branch in self.branches)
        return self._choose(both, above, below, x)


class _Ordered(Transform):
    def forward(self, u: Tensor) -> tuple[Tensor, Tensor]:
        return torch.cat([u[..., :1], u[..., 1:].exp()], -1).cumsum(-1), u[..., 1:]

    def inverse(self, x: Tensor) -> Tensor:
        return torch.cat([x[..., :1], (x[..., 1:] - x[..., :-1]).log()], -1)


class _PositiveOrdered(Transform):
    def forward(self, u: Tensor) -> tuple[Tensor, Tensor]:
        return u.exp().cumsum(-1), u

    def inverse(self, x: Tensor) -> Tensor:
        return (x - pad(x, (1, 0))[..., :-1]).log()


class Simplex(Transform):
    """Stick breaking in torch's coordinates, where zero is the centre, carried out in logarithms."""

    removes = 1

    @staticmethod
    def _centre(u: Tensor) -> Tensor:
        return torch.arange(u.shape[-1], 0, -1, dtype=u.dtype, device=u.device).log()

    def forward(self, u: Tensor) -> tuple[Tensor, Tensor]:
        logits = u - self._centre(u)
        log_parts = pad(logsigmoid(logits), (0, 1)) + pad(logsigmoid(-logits).cumsum(-1), (1, 0))
        return log_parts.exp(), log_parts  # The Jacobian's determinant is the product of the parts.

    def logs(self, u: Tensor) -> tuple[Tensor, ...]:
        return (self.forward(u)[1],)

    def coordinates(self, x: Tensor) -> Tensor:
        """The inverse, for parts of any sum."""
        remaining = x.flip(-1).cumsum(-1).flip(-1)[..., 1:]
        return x[..., :-1].log() - remaining.log() + self._centre(remaining)

    def inverse(self, x: Tensor) -> Tensor:
        return torch.where((x.sum(-1, keepdim=True) - 1).abs() <= rounding_allowance(x), self.coordinates(x), math.nan)


class _SumToZero(Transform):
    """The Householder reflection that takes the last axis to the diagonal. It keeps lengths, so it has no Jacobian
    term, and independent normal coordinates give exchangeable values."""

    removes = 1

    def forward(self, u: Tensor) -> tuple[Tensor, None]:
        count, total = u.shape[-1] + 1, u.sum(-1, keepdim=True)
        return torch.cat([u - total / (count + math.sqrt(count)), -total / math.sqrt(count)], -1), None

    def inverse(self, x: Tensor) -> Tensor:
        u = x[..., :-1] - x[..., -1:] / (1 + math.sqrt(x.shape[-1]))
        return torch.where(sum_to_zero.check(x).unsqueeze(-1), u, math.nan)


class _UnitVector(Transform):
    """The direction of the coordinates. No smooth map covers a sphere with fewer, so their length is an extra variable.

    In place of a Jacobian it gets a chi distribution, so that a flat prior's mass is the sphere's area. With the normal
    coordinates of Muller (1959) the length could near zero, where the direction turns so fast that NUTS diverges.
    Extra degrees of freedom keep it away, except in one dimension, where zero is the only way from -1 to 1.
    """

    @staticmethod
    def _extra_freedom(size: int) -> int:
        return 16 if size > 1 else 0

    def forward(self, u: Tensor) -> tuple[Tensor, Tensor]:
        extra, square = self._extra_freedom(u.shape[-1]), u.square().sum(-1, keepdim=True)
        half = (u.shape[-1] + extra) / 2
        log_weight = (extra * square.log() - square) / 2 - ((half - 1) * math.log(2) + math.lgamma(half))
        return u / square.sqrt() if extra else u.sign(), log_weight

    def inverse(self, x: Tensor) -> Tensor:
        usual_length = math.sqrt(x.shape[-1] + self._extra_freedom(x.shape[-1]))
        return torch.where(unit_vector.check(x).unsqueeze(-1), x * usual_length, math.nan)


class Angle(Transform):
    """The angle, from -pi to pi, of a point in the plane. A chain can go right round it, unlike an interval.

    In place of a Jacobian, the point's radius gets a normal density, scaled so that a flat prior has mass one for each
    radian. That keeps the point on a ring, away from the origin, where the angle turns so fast that NUTS diverges.
    """

    _RADIUS = 6.0  # In units of the ring's thickness. A wider ring takes more steps to go round.

    def free_shape(self, shape: Shape) -> Shape:
        return (*shape, 2)

    def forward(self, u: Tensor) -> tuple[Tensor, Tensor]:
        radial_error = u.square().sum(-1).sqrt() - self._RADIUS
        log_weight = -0.5 * radial_error.square() - math.log(self._RADIUS * math.sqrt(2 * math.pi))
        return torch.atan2(u[..., 1], u[..., 0]), log_weight

    def inverse(self, x: Tensor) -> Tensor:
        return self._RADIUS * torch.stack([x.cos(), x.sin()], -1)


_SHAPED: dict[type, type[Transform]] = {
    Ordered: _Ordered,
    PositiveOrdered: _PositiveOrdered,
    SumToZero: _SumToZero,
    UnitVector: _UnitVector,
    type(constraints.lower_cholesky): _matrices.LowerCholesky,
    type(constraints.positive_definite): _matrices.PositiveDefinite,
    type(constraints.corr_cholesky): _matrices.CorrCholesky,
    type(corr_matrix): _matrices.CorrMatrix,
}
_SCALAR = (
    constraints.greater_than,
    constraints.greater_than_eq,
    constraints.less_than,
    constraints.interval,
    constraints.half_open_interval,
)


def transform_onto(support: Constraint) -> Transform | None:
    """None if cobnut has no transform onto `support`."""
    inner = innermost(support)
    if is_real(inner):
        return Transform()
    if is_simplex(inner):
        return Simplex()
    if isinstance(inner, _SCALAR):
        return _between(*bounds(support))
    return _SHAPED[type(inner)]() if type(inner) in _SHAPED else None


def _is_finite(bound: Bound) -> bool | None:
    """None if that differs between elements, or depends on parameters."""
    if not isinstance(bound, Tensor):
        return math.isfinite(bound)
    if bound.requires_grad:
        return None
    finite = bound.isfinite()
    return True if finite.all() else None if finite.any() else False


def _between(low: Bound, high: Bound) -> Transform:
    match _is_finite(low), _is_finite(high):
        case False, False:
            return Transform()
        case True, True:
            return _Interval(low, high)
        case True, False:
            return _HalfLine(low, 1)
        case False, True:
            return _HalfLine(high, -1)
    return _PartlyBounded(torch.as_tensor(low), torch.as_tensor(high))

"""Student's t distribution, and the half-t."""

import math

import torch
from torch import Tensor
from torch.distributions import constraints

from cobnut import random
from cobnut._special.stirling import LOG_ROOT_TWO_PI, stirling_remainder
from cobnut._special.tails import log_beta_tail
from cobnut.distributions._base.arguments import Parameter
from cobnut.distributions._base.continuous import Continuous
from cobnut.distributions._base.tail_forms import LOG_TWO, finite_exp, log1p_square, symmetric_tail

_NORMAL_DF = 1e18  # Beyond this, infinity included, the distribution is normal to every digit.


def _log_density_at_zero(df: Tensor) -> Tensor:
    """The standard log density at zero."""
    half = 0.5 * df
    remainders = stirling_remainder(half + 0.5) - stirling_remainder(half)
    return half * df.reciprocal().log1p() - 0.5 + remainders - LOG_ROOT_TWO_PI


def _folded_tail(df: Tensor, t: Tensor, upper: bool) -> Tensor:
    """A tail of |T| at t > 0."""
    return log_beta_tail(torch.full_like(df, 0.5), 0.5 * df, 2 * t.log() - df.log(), upper)


class _StudentTBase(Continuous):
    df: Tensor
    scale: Tensor
    _unbroadcasted_df: Tensor

    @property
    def _clamped_df(self) -> Tensor:
        return self._unbroadcasted_df.clamp(max=_NORMAL_DF)

    def _log_prob_of(self, distance: Tensor) -> Tensor:
        df = self._clamped_df
        return -0.5 * (df + 1) * log1p_square(distance / (self.scale * df.sqrt())) + (
            _log_density_at_zero(df) - self.scale.log()
        )

    def _draw_distance(self, shape: torch.Size) -> Tensor:
        half = 0.5 * self._clamped_df
        return self.scale * self._normal(shape) * finite_exp(0.5 * (half.log() - random.log_gamma(half.expand(shape))))

    def _second_moment(self) -> Tensor:
        df = torch.where(self.df > 2, self.df, 3.0)
        return torch.where(self.df > 2, self.scale**2 / (1 - 2 / df), math.inf)


class StudentT(_StudentTBase, torch.distributions.StudentT):
    """The distribution of loc + scale T, for Student's T with `df` degrees of freedom, which may be infinite."""

    def __init__(
        self, df: Parameter, loc: Parameter = 0.0, scale: Parameter = 1.0, validate_args: bool | None = None
    ) -> None:
        self._unbroadcasted_df = self._declare({"df": df, "loc": loc, "scale": scale}, validate_args)["df"]

    @property
    def mean(self) -> Tensor:
        return torch.where(self.df > 1, self.loc, math.nan)

    @property
    def variance(self) -> Tensor:
        return torch.where(self.df > 1, self._second_moment(), math.nan)

    def _log_prob(self, value: Tensor) -> Tensor:
        return self._log_prob_of(value - self.loc)

    def _log_tail(self, value: Tensor, upper: bool) -> Tensor:
        return symmetric_tail((value - self.loc) / self.scale, self._log_upper_tail, upper)

    def _log_upper_tail(self, t: Tensor) -> Tensor:
        df = self._clamped_df
        # Near zero the tail is linear in t, and going through log(t) would lose its gradient.
        central = t * t * (1 + 1 / df) < 1e-14
        linear = (-2 * torch.where(central, t, 0.0) * _log_density_at_zero(df).exp()).log1p()
        return torch.where(central, linear, _folded_tail(df, torch.where(central, 1.0, t), upper=True)) - LOG_TWO

    def _draw(self, shape: torch.Size) -> Tensor:
        return self.loc + self._draw_distance(shape)


class HalfStudentT(_StudentTBase):
    """The distribution of |X| for X from StudentT(df, 0, scale)."""

    arg_constraints = {"df": constraints.positive, "scale": constraints.positive}  # noqa: RUF012
    support = constraints.nonnegative

    def __init__(self, df: Parameter, scale: Parameter = 1.0, validate_args: bool | None = None) -> None:
        self._unbroadcasted_df = self._declare({"df": df, "scale": scale}, validate_args)["df"]

    @property
    def mean(self) -> Tensor:
        df = torch.where(self.df > 1, self._clamped_df, 2.0)
        return torch.where(self.df > 1, 2 * self.scale * _log_density_at_zero(df).exp() / (1 - 1 / df), math.inf)

    @property
    def mode(self) -> Tensor:
        return torch.zeros_like(self.scale)

    @property
    def variance(self) -> Tensor:
        return self._second_moment() - torch.where(self.df > 2, self.mean, 0.0) ** 2

    def entropy(self) -> Tensor:
        return StudentT(self.df, 0.0, self.scale, validate_args=False).entropy() - LOG_TWO

    def _log_prob(self, value: Tensor) -> Tensor:
        return torch.where(value < 0, -math.inf, self._log_prob_of(value) + LOG_TWO)

    def _log_tail(self, value: Tensor, upper: bool) -> Tensor:
        return _folded_tail(self._clamped_df, value / self.scale, upper)

    def _draw(self, shape: torch.Size) -> Tensor:
        return self._draw_distance(shape).abs()

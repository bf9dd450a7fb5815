"""The F distribution."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from cobnut import random
from cobnut._special.tails import log_beta_tail
from cobnut.distributions._base.arguments import Parameter
from cobnut.distributions._base.continuous import Continuous
from cobnut.distributions._base.gamma_kernel import beta_log_density
from cobnut.distributions._base.tail_forms import finite_exp


class FisherSnedecor(Continuous, torch.distributions.FisherSnedecor):
    """df1 X / (df1 X + df2) has the distribution Beta(df1 / 2, df2 / 2)."""

    _needs_float64 = True

    def __init__(self, df1: Parameter, df2: Parameter, validate_args: bool | None = None) -> None:
        self._declare({"df1": df1, "df2": df2}, validate_args)

    def _logit(self, value: Tensor) -> Tensor:
        return value.log() + (self.df1 / self.df2).log()

    def _log_prob(self, value: Tensor) -> Tensor:
        a, b, logit = 0.5 * self.df1, 0.5 * self.df2, self._logit(value)
        logs = logsigmoid(logit), logsigmoid(-logit)
        share, rest = logs[0].exp(), logs[1].exp()
        density = beta_log_density(a, b, (share, rest), logs, a * (rest * (1 - value)))
        return density + logs[0] + logs[1] - value.log()

    def _log_tail(self, value: Tensor, upper: bool) -> Tensor:
        return log_beta_tail(0.5 * self.df1, 0.5 * self.df2, self._logit(value), upper)

    def _draw(self, shape: torch.Size) -> Tensor:
        above, below = (random.log_gamma((0.5 * df).expand(shape)) - df.log() for df in (self.df1, self.df2))
        return finite_exp(above - below)

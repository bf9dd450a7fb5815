"""Exact samplers for the GPU and the CPU, on counter-based random numbers.

Each takes `generator=` or `key=`. With neither, it follows `torch.manual_seed`.
"""

from cobnut.random._beta import beta
from cobnut.random._counts import binomial, poisson
from cobnut.random._dirichlet import dirichlet
from cobnut.random._gamma import gamma, log_gamma
from cobnut.random._implicit_gradients import beta_grad, gamma_grad
from cobnut.random._lkj import lkj_cholesky

__all__ = ["beta", "beta_grad", "binomial", "dirichlet", "gamma", "gamma_grad", "lkj_cholesky", "log_gamma", "poisson"]

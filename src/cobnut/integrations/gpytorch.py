"""LKJ priors for GPyTorch, with its arguments. docs/integrations.md says where the values differ from its own."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from gpytorch.kernels import IndexKernel
from gpytorch.priors import Prior
from torch import Tensor, nn
from torch.distributions import Distribution, constraints

from cobnut._operators.checks import require as _require  # This module is public, so the name is hidden.
from cobnut.distributions import LKJCholesky, LKJCorr

__all__ = ["LKJCholeskyFactorPrior", "LKJCovariancePrior", "LKJPrior"]


class _MatrixPrior(Prior):
    arg_constraints: dict[str, Any] = {}  # noqa: RUF012
    has_rsample = True
    __repr__ = nn.Module.__repr__

    def __init__(self, n: int, batch_shape: torch.Size, validate_args: bool | None, transform: Any) -> None:
        nn.Module.__init__(self)
        Distribution.__init__(self, batch_shape, torch.Size((n, n)), validate_args)
        self.n = self.dim = n
        self._transform = transform


class _CorrelationPrior(_MatrixPrior):
    _family: type[LKJCholesky | LKJCorr]
    concentration: Tensor

    def __init__(
        self,
        n: int,
        eta: Tensor | float,
        validate_args: bool | None = False,
        transform: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        checked = self._family(n, eta, validate_args=True)
        super().__init__(checked.dim, checked.batch_shape, validate_args, transform)
        if isinstance(eta, nn.Parameter):
            self.concentration = eta
        else:
            self.register_buffer("concentration", checked.concentration.detach().clone())

    @property
    def eta(self) -> Tensor:
        return self.concentration

    def extra_repr(self) -> str:
        return f"n={self.n}, eta={self.concentration}"

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._family(self.n, self.concentration, validate_args=False).rsample(sample_shape)

    def log_prob(self, x: Tensor) -> Tensor:
        return self._family(self.n, self.concentration, self._validate_args).log_prob(self.transform(x))

    def expand(self, batch_shape: Sequence[int]) -> Self:
        return type(self)(self.n, self.concentration.expand(batch_shape), self._validate_args, self._transform)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        state.setdefault(f"{prefix}concentration", self.concentration)  # GPyTorch's own priors save nothing.
        super()._load_from_state_dict(state, prefix, *arguments)


class LKJCholeskyFactorPrior(_CorrelationPrior):
    """The LKJ density of the lower Cholesky factor of an n by n correlation matrix."""

    _family = LKJCholesky
    support = LKJCholesky.support


class LKJPrior(_CorrelationPrior):
    """The LKJ density of an n by n correlation matrix, which is proportional to det^(eta - 1)."""

    _family = LKJCorr
    support = LKJCorr.support

    def log_prob(self, X: Tensor) -> Tensor:
        """As in GPyTorch, anything but a correlation matrix is an error, whatever `validate_args` says."""
        return LKJCorr(self.n, self.concentration, validate_args=True).log_prob(self.transform(X))


class LKJCovariancePrior(_MatrixPrior):
    """`LKJPrior(n, eta)` on the correlations of a covariance matrix, and `sd_prior` on its standard deviations.

    `log_prob` is the sum of the two, with no Jacobian. `sd_prior` is for one deviation, or for all n.
    """

    support = constraints.positive_definite

    def __init__(self, n: int, eta: Tensor | float, sd_prior: Prior, validate_args: bool | None = False) -> None:
        correlation_prior = LKJPrior(n, eta, validate_args)
        n, batch = correlation_prior.n, correlation_prior.batch_shape
        if not isinstance(sd_prior, Prior):
            raise ValueError(f"sd_prior is of type {type(sd_prior).__name__}. Give one of gpytorch.priors.")
        shape = sd_prior.batch_shape + sd_prior.event_shape
        lead = shape if not sd_prior.event_shape and shape == batch else shape[:-1]
        if lead not in ((), batch) or shape[len(lead) :] not in ((), (1,), (n,)):
            raise ValueError(
                f"sd_prior draws values of shape {tuple(shape)}, and eta has shape {tuple(batch)}. "
                f"Give a prior for one standard deviation or for all {n}, with eta's batch shape or none."
            )
        super().__init__(n, batch, validate_args, None)
        self.correlation_prior, self.sd_prior = correlation_prior, sd_prior
        self._sd_batch, self._sd_shape = lead, shape[len(lead) :]

    def log_prob(self, X: Tensor) -> Tensor:
        """A matrix that is not positive definite gets -inf, or with `validate_args` an error."""
        if X.shape[-2:] != self.event_shape:
            raise ValueError(f"LKJCovariancePrior: X has shape {tuple(X.shape)}. Give (..., {self.n}, {self.n}).")
        variances = X.diagonal(dim1=-2, dim2=-1)
        _require(~(variances <= 0), variances, "LKJCovariancePrior: a variance is {}. Give positive variances.")
        sds = variances.sqrt()
        correlations = LKJCorr(self.n, self.correlation_prior.concentration, self._validate_args)
        total = correlations.log_prob(X / (sds.unsqueeze(-1) * sds.unsqueeze(-2)))
        sds = sds.expand(*total.shape, self.n)
        if self._sd_shape == (self.n,):
            terms = self.sd_prior.log_prob(sds)
            return total + (terms if self.sd_prior.event_shape else terms.sum(-1))
        terms = self.sd_prior.log_prob(sds.movedim(-1, 0).reshape(self.n, *total.shape, *self._sd_shape))
        return total + terms.reshape(self.n, *total.shape).sum(0)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        correlations = self.correlation_prior.rsample(sample_shape)
        batch = correlations.shape[:-2]
        draws = batch[: len(batch) - len(self._sd_batch)]
        if self._sd_shape == (self.n,):
            sds = self.sd_prior.rsample(draws)
        else:
            sds = self.sd_prior.rsample(torch.Size((self.n, *draws))).reshape(self.n, *batch).movedim(0, -1)
        sds = sds.to(correlations.device)
        return correlations * (sds.unsqueeze(-1) * sds.unsqueeze(-2))

    def expand(self, batch_shape: Sequence[int]) -> Self:
        new = copy.deepcopy(self)
        new.correlation_prior, new._batch_shape = self.correlation_prior.expand(batch_shape), torch.Size(batch_shape)
        return new

    def register_on(self, kernel: IndexKernel) -> None:
        """Makes this the prior of `kernel`, with the setter that `sample_from_prior` needs and GPyTorch leaves out."""
        if not isinstance(kernel, IndexKernel) or kernel.raw_var.shape[-1] != self.n:
            raise ValueError(f"kernel is {kernel!r:.60}. Give an IndexKernel for {self.n} tasks.")
        kernel.register_prior("IndexKernelPrior", self, _task_covariance, _set_task_covariance)

    def _apply(self, *arguments: Any, **options: Any) -> Self:
        super()._apply(*arguments, **options)
        # A log-normal or half-normal prior computes with an inner distribution, which is updated only when a buffer is
        # assigned.
        for name, buffer in list(self.sd_prior.named_buffers(recurse=False)):
            setattr(self.sd_prior, name, buffer)
        return self


def _task_covariance(kernel: IndexKernel) -> Tensor:
    return kernel.covar_factor @ kernel.covar_factor.mT + kernel.var.diag_embed()


def _set_task_covariance(kernel: IndexKernel, covariance: Tensor) -> None:
    """Exact from rank n - 1 up. A lower rank keeps the variances and the leading principal components."""
    covariance, (n, rank) = covariance.detach().to(kernel.covar_factor), kernel.covar_factor.shape[-2:]
    variances = covariance.diagonal(dim1=-2, dim2=-1)
    sds = variances.double().sqrt().unsqueeze(-1)
    values, vectors = torch.linalg.eigh(covariance / (sds * sds.mT))
    floor = (values[..., :1] / (2 if rank == n else 1)).clamp(min=0)  # A column of zeros would have no gradient.
    components = (values - floor).clamp(min=0).unsqueeze(-2).sqrt() * vectors
    unshared, shared = components.split([n - rank, rank], -1)
    own = variances * (floor + unshared.square().sum(-1)).clamp(min=torch.finfo(variances.dtype).eps)
    kernel.var = own.to(variances.dtype).expand_as(kernel.raw_var)
    kernel.initialize(covar_factor=(sds * shared).to(variances.dtype).expand_as(kernel.covar_factor))

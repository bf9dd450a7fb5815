"""The priors that have a location and a scale, and the density of each one's standard form."""

from typing import Any

import torch
from torch import Tensor, distributions

from cobnut import distributions as D
from cobnut._model.checks.truncation import Declaration, elementwise, writes_to

_STANDARD_FORMS: dict[type, Any] = {
    distributions.Normal: D.Normal,
    distributions.LogNormal: D.Normal,  # Its coordinates are the logarithms.
    distributions.Cauchy: D.Cauchy,
    distributions.Laplace: D.Laplace,
    D.Logistic: D.Logistic,
    distributions.StudentT: D.StudentT,
    distributions.MultivariateNormal: D.Normal,
    D.MultivariateStudentT: D.MultivariateStudentT,
}
_DENSITY_METHODS = ("log_prob", "_log_prob", "_log_prob_with_logs")


def location_scale_prior(declaration: Declaration) -> Any:
    """The prior, if its density is known to be that of such a family with its present arguments. Otherwise None."""
    prior = elementwise(declaration.prior)
    if not isinstance(prior, tuple(_STANDARD_FORMS)) or writes_to(declaration.prior) != declaration.writes:
        return None
    authors = (kind.__module__ for kind in type(prior).__mro__ if not vars(kind).keys().isdisjoint(_DENSITY_METHODS))
    is_known = all(author.startswith(("torch.", "cobnut.distributions.")) for author in authors)
    return prior if is_known and vars(prior).keys().isdisjoint(_DENSITY_METHODS) else None


def degrees_of_freedom(prior: Any) -> Tensor | None:
    return prior.df if isinstance(prior, distributions.StudentT | D.MultivariateStudentT) else None


def standard_log_density(prior: Any, standard: Tensor) -> Tensor:
    family, df = (
        next(form for kind, form in _STANDARD_FORMS.items() if isinstance(prior, kind)),
        degrees_of_freedom(prior),
    )
    if family is D.MultivariateStudentT:
        size = standard.shape[-1]
        return family(prior.df, torch.zeros(size), scale_tril=torch.eye(size)).log_prob(standard).sum()
    return (family(0.0, 1.0) if df is None else family(df, 0.0, 1.0)).log_prob(standard).sum()

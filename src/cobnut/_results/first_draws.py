"""A sum of a fit's first draws, which tells later whether they have been edited."""

from cobnut._density.identity import rough_sums
from cobnut._results.fit import Fit

FIRST_DRAWS = 3  # At which a model is held to a fit. One at the edge of its support does not give its coordinates.


def first_draws(fit: Fit) -> float:
    return sum(rough_sums(fit[name][:1, :FIRST_DRAWS].cpu())[0] for name in fit)

"""An exact Gaussian process for several tasks that are observed at the same inputs."""

from cobnut.gp._covariance import covariance
from cobnut.gp._likelihood import log_marginal_likelihood
from cobnut.gp._model import KroneckerMultiTaskGP

__all__ = ["KroneckerMultiTaskGP", "covariance", "log_marginal_likelihood"]

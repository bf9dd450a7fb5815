"""Bayesian computation for PyTorch that stays on the GPU."""

from cobnut import constraints, diagnostics, distributions, gp, linalg, losses, random
from cobnut._data.data import Data
from cobnut._density.density import Density, compile
from cobnut._inference.approximate.laplace import laplace
from cobnut._inference.approximate.optimize import optimize
from cobnut._inference.approximate.pathfinder import pathfinder
from cobnut._inference.approximate.variational import variational
from cobnut._inference.run.sample import sample
from cobnut._loops import odeint, scan
from cobnut._many.sample_many import sample_many
from cobnut._model.layout import Layout
from cobnut._model.model import Model
from cobnut._prediction.likelihood import log_likelihood
from cobnut._prediction.predict import predict
from cobnut._prediction.prior import sample_prior
from cobnut._results import Fit, load
from cobnut._runtime.flags import check

__version__ = "0.1.0"

__all__ = [
    "Data",
    "Density",
    "Fit",
    "Layout",
    "Model",
    "check",
    "compile",
    "constraints",
    "diagnostics",
    "distributions",
    "gp",
    "laplace",
    "linalg",
    "load",
    "log_likelihood",
    "losses",
    "odeint",
    "optimize",
    "pathfinder",
    "predict",
    "random",
    "sample",
    "sample_many",
    "sample_prior",
    "scan",
    "variational",
]

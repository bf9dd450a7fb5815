"""Bayesian computation for PyTorch that stays on the GPU."""

from cobnut import constraints, diagnostics, distributions, gp, linalg, losses, random
from cobnut.inference.laplace import laplace
from cobnut.inference.optimize import optimize
from cobnut.inference.sample import sample
from cobnut.loops import odeint, scan
from cobnut.many.sample_many import sample_many
from cobnut.model.data import Data
from cobnut.model.density import Density, compile
from cobnut.model.layout import Layout
from cobnut.model.model import Model
from cobnut.prediction.likelihood import log_likelihood
from cobnut.prediction.predict import predict
from cobnut.prediction.prior import sample_prior
from cobnut.results import Fit, load
from cobnut.runtime.flags import check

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
    "predict",
    "random",
    "sample",
    "sample_many",
    "sample_prior",
    "scan",
]

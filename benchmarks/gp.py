"""The Kronecker multi-task GP beside BoTorch's, both with their default priors, in float64."""

import functools
import math
import time

import torch
from botorch import fit_gpytorch_mll, models
from botorch.models.transforms import Normalize, Standardize
from gpytorch.mlls import ExactMarginalLogLikelihood

from benchmarks.operations import milliseconds, seconds_a_call
from cobnut.gp import KroneckerMultiTaskGP

GRADIENT_SIZES = [(30, 3), (500, 10)]
LARGE_SIZES = {"cuda": [(2000, 50), (10_000, 100)], "cpu": [(2000, 50)]}
INPUTS, NOISE_SD, HELD_OUT, FOLDS = 4, 0.1, 1000, 5


def simulated(points, tasks, device):
    """Each task is its own mixture of 200 random waves, of which a few are strong, plus noise."""
    torch.manual_seed(1)
    x, waves = torch.rand(points, INPUTS).double(), torch.randn(INPUTS, 200).double()
    weights = torch.randn(200, tasks).double() / torch.arange(1, 201).unsqueeze(1)
    y = (3 * x @ waves + 2 * math.pi * torch.rand(200)).cos() @ weights + NOISE_SD * torch.randn(points, tasks)
    return x.to(device), y.to(device)


def botorchs(x, y):
    scales = {"input_transform": Normalize(x.shape[1]), "outcome_transform": Standardize(y.shape[1])}
    model = models.KroneckerMultiTaskGP(x, y, **scales)
    return model, ExactMarginalLogLikelihood(model.likelihood, model)


def our_gradient(model):
    return torch.autograd.grad(model.log_marginal_likelihood() + model.log_prior(), list(model.parameters()))


def botorchs_gradient(model, mll):
    value = mll(model(*model.train_inputs), model.train_targets)
    return torch.autograd.grad(value, list(model.parameters()), allow_unused=True)


def gradient_rows(device):
    for points, tasks in GRADIENT_SIZES:
        x, y = simulated(points, tasks, device)
        ours = seconds_a_call(functools.partial(our_gradient, KroneckerMultiTaskGP(x, y)), device)
        model = models.KroneckerMultiTaskGP(x, (y - y.mean(0)) / y.std(0))  # It is spared the scaling.
        mll = ExactMarginalLogLikelihood(model.likelihood, model).train()
        theirs = seconds_a_call(functools.partial(botorchs_gradient, model, mll), device)
        times = {"cobnut, ms": milliseconds(ours), "BoTorch, ms": milliseconds(theirs)}
        yield {"points x tasks": f"{points} x {tasks}", **times, "cobnut's lead": f"{theirs / ours:.2f}"}


def scores(errors, variances):
    """Errors are in units of each task's standard deviation."""
    squares = errors.square() / variances
    return {
        "RMSE": f"{errors.square().mean().sqrt():.3f}",
        "within the 95% interval": f"{(squares < 1.96**2).double().mean():.1%}",
        "mean log density": f"{-(squares + (2 * math.pi * variances).log()).mean() / 2:.3f}",
    }


def large_rows(device):
    for points, tasks in LARGE_SIZES[device]:
        if device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        (x, y), started = simulated(points + HELD_OUT, tasks, device), time.perf_counter()
        mean, variance = our_predictions(x[:points], y[:points], x[points:])
        cells = scores((y[points:] - mean) / y.std(0), variance / y.var(0))
        peak = {"peak GB": f"{torch.cuda.max_memory_allocated() / 1e9:.2f}"} if device == "cuda" else {}
        yield (
            {"points x tasks": f"{points:,} x {tasks}", "seconds": f"{time.perf_counter() - started:.1f}"}
            | peak
            | cells
        )


def our_predictions(x, y, at):
    found = KroneckerMultiTaskGP(x, y).fit().predict(at, observation_noise=True)
    return found.mean, found.variance


def botorchs_predictions(x, y, at):
    model, mll = botorchs(x, y)
    fit_gpytorch_mll(mll)
    with torch.no_grad():
        found = model.posterior(at, observation_noise=True)
        return found.mean, found.variance


def public_data():
    """As scikit-learn ships them. Linnerud is from Tenenhaus (1998), and the wines from Forina et al., through UCI."""
    from sklearn import datasets

    yield "Linnerud: 3 body measures from 3 exercises", *datasets.load_linnerud(return_X_y=True)
    wines, phenols = datasets.load_wine().data, [5, 6, 7, 8]
    others = [column for column in range(wines.shape[1]) if column not in phenols]
    yield "Wine: 4 phenol measures from 9 others", wines[:, others], wines[:, phenols]


def held_out_rows(device):
    for name, *tables in public_data():
        x, y = (torch.tensor(each, dtype=torch.float64, device=device) for each in tables)
        for side, predictions in (("cobnut", our_predictions), ("BoTorch", botorchs_predictions)):
            torch.manual_seed(1)
            folds, started = torch.randperm(len(x)).to(device) % FOLDS, time.perf_counter()
            mean, variance = torch.empty_like(y), torch.empty_like(y)
            for held in (folds == fold for fold in range(FOLDS)):
                mean[held], variance[held] = predictions(x[~held], y[~held], x[held])
            cells = scores((y - mean) / y.std(0), variance / y.var(0))
            yield {"data": name, "model": side, "seconds": f"{time.perf_counter() - started:.1f}"} | cells

"""The Kronecker multi-task GP beside BoTorch's, both with their default priors, in float64.

BoTorch is slow to import, so only the functions that need it do so.
"""

import math
import time
from importlib.metadata import version

import torch

from benchmarks.results import attempt
from benchmarks.timing import time_sides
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


def botorchs(x, y, **scales):
    from botorch import models
    from gpytorch.mlls import ExactMarginalLogLikelihood

    model = models.KroneckerMultiTaskGP(x, y, **scales)
    return model, ExactMarginalLogLikelihood(model.likelihood, model).train()


def botorchs_version():
    return f"botorch {version('botorch')}, gpytorch {version('gpytorch')}"


def our_gradient(model):
    return torch.autograd.grad(model.log_marginal_likelihood() + model.log_prior(), list(model.parameters()))


def botorchs_gradient(model, mll):
    value = mll(model(*model.train_inputs), model.train_targets)
    return torch.autograd.grad(value, list(model.parameters()), allow_unused=True)


def gradient_row(points, tasks, device):
    x, y = simulated(points, tasks, device)
    ours, theirs = KroneckerMultiTaskGP(x, y), botorchs(x, (y - y.mean(0)) / y.std(0))  # It is spared the scaling.
    calls = {"cobnut": lambda: our_gradient(ours), "BoTorch": lambda: botorchs_gradient(*theirs)}
    return {"seeds": [1], "peer_version": botorchs_version()} | time_sides(calls, device)


def gradient_rows(options):
    for points, tasks in GRADIENT_SIZES:
        yield attempt(f"{points} x {tasks}", gradient_row, points, tasks, options.device)


def scores(errors, variances):
    """Errors are in units of each task's standard deviation."""
    squares = errors.square() / variances
    return {
        "rmse": errors.square().mean().sqrt().item(),
        "coverage": (squares < 1.96**2).double().mean().item(),
        "log_density": -(squares + (2 * math.pi * variances).log()).mean().item() / 2,
    }


def large_row(points, tasks, device):
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated() if device == "cuda" else 0  # What earlier parts have left.
    (x, y), started = simulated(points + HELD_OUT, tasks, device), time.perf_counter()
    mean, variance = our_predictions(x[:points], y[:points], x[points:])
    return {
        "seeds": [1],
        **scores((y[points:] - mean) / y.std(0), variance / y.var(0)),
        "seconds": time.perf_counter() - started,
        "device_bytes": torch.cuda.max_memory_allocated() - before if device == "cuda" else None,
    }


def large_rows(options):
    for points, tasks in LARGE_SIZES[options.device]:
        yield attempt(f"{points:,} x {tasks}", large_row, points, tasks, options.device)


def our_predictions(x, y, at):
    found = KroneckerMultiTaskGP(x, y).fit().predict(at, observation_noise=True)
    return found.mean, found.variance


def botorchs_predictions(x, y, at):
    from botorch import fit_gpytorch_mll
    from botorch.models.transforms import Normalize, Standardize

    model, mll = botorchs(x, y, input_transform=Normalize(x.shape[1]), outcome_transform=Standardize(y.shape[1]))
    fit_gpytorch_mll(mll)
    with torch.no_grad():
        found = model.posterior(at, observation_noise=True)
        return found.mean, found.variance


def public_data():
    """As scikit-learn ships them. Linnerud is from Tenenhaus (1998), and the wines from Forina et al., through UCI."""
    from sklearn import datasets

    yield "20 men: 3 body measures from 3 exercises", *datasets.load_linnerud(return_X_y=True)
    wines, phenols = datasets.load_wine().data, [5, 6, 7, 8]
    others = [column for column in range(wines.shape[1]) if column not in phenols]
    yield "178 wines: 4 phenol measures from 9 others", wines[:, others], wines[:, phenols]


def held_out_row(tables, device):
    import botorch  # noqa: F401  Before the clock starts.

    x, y = (torch.tensor(each, dtype=torch.float64, device=device) for each in tables)
    row = {"seeds": [1], "peer_version": botorchs_version(), "times": {}, "scores": {}}
    for side, predictions in (("cobnut", our_predictions), ("BoTorch", botorchs_predictions)):
        torch.manual_seed(1)
        folds, started = torch.randperm(len(x)).to(device) % FOLDS, time.perf_counter()
        mean, variance = torch.empty_like(y), torch.empty_like(y)
        for held in (folds == fold for fold in range(FOLDS)):
            mean[held], variance[held] = predictions(x[~held], y[~held], x[held])
        row["scores"][side] = scores((y - mean) / y.std(0), variance / y.var(0))
        row["times"][side] = [time.perf_counter() - started]
    return row


def held_out_rows(options):
    for name, *tables in public_data():
        yield attempt(name, held_out_row, tables, options.device)

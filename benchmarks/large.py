"""The batched engine on large problems: many rows, many groups, many parameters."""

import math
import time
from statistics import median

import torch
import torch.nn.functional as F

import cobnut as cn
from benchmarks.results import attempt
from benchmarks.timing import EVERY_ROW, empty_cache, in_new_process, time_call, time_work, visiting
from cobnut import distributions as D
from cobnut._density.traced import TracedModel
from cobnut._inference.engines.settings import Settings
from cobnut._inference.nuts.settings import NutsSettings
from cobnut._inference.run.choices import start_engine
from cobnut._runtime import parse_device
from cobnut._runtime.graphs import capture

ROWS, COLUMNS, GROUPS, FEW_GROUPS = 200_000, 100, 10**4, 400


def noise(*shape, seed=1):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def logistic(m, X, y):
    m.observe("y", D.Bernoulli(logits=X @ m.param("beta", D.Normal(0, 1), shape=X.shape[1])), y)


def logistic_data(rows=ROWS):
    X = noise(rows, COLUMNS)
    chances = (X @ noise(COLUMNS, seed=2) / COLUMNS**0.5).sigmoid()
    return {"X": X, "y": torch.bernoulli(chances, generator=torch.Generator().manual_seed(3))}


def hierarchy(m, group, x, y):
    alpha = m.param("alpha", D.Normal(m.param("mu", D.Normal(0, 1)), m.param("tau", D.HalfNormal(1))), shape=GROUPS)
    m.observe("y", D.Normal(alpha[group] + m.param("slope", D.Normal(0, 1)) * x, m.param("sigma", D.HalfNormal(1))), y)


def hierarchy_data(rows, groups=GROUPS):
    group, x = torch.randint(groups, (rows,), generator=torch.Generator().manual_seed(1)), noise(rows, seed=2)
    return {"group": group, "x": x, "y": noise(groups, seed=3)[group] + x / 2 + noise(rows, seed=4)}


def robust(m, group, x, y):
    """Its rows cannot be condensed, and each takes little arithmetic."""
    alpha = m.param("alpha", D.Normal(0, 1), shape=FEW_GROUPS)
    m.observe("y", D.Laplace(alpha[group] + m.param("slope", D.Normal(0, 1)) * x, m.param("sigma", D.HalfNormal(1))), y)


def many_parameters(m, y):
    sigma = m.param("sigma", D.HalfNormal(1))
    m.observe("y", D.Normal(m.param("x", D.Normal(0, sigma), shape=len(y)), 0.5), y)


def stepping(traced, chains, device, engine="auto", starts=None):
    """An engine whose chains take steps for as long as they are asked to: its steps are too short to turn back."""
    settings, nuts = Settings(chains, 0, 2**20, seed=1, thin=2**20), NutsSettings(max_depth=6, fixed_step=1e-7)
    names = [*traced.shapes][:1]
    sampler, _ = start_engine(traced, settings, nuts, names, starts, parse_device(device), engine, "diagonal")
    sampler.advance(1)
    sampler.progress()
    return sampler


def ceilings(device):
    """Bytes a second of a copy, and operations a second of a float64 product."""
    source, square = torch.ones(2**26, dtype=torch.float64, device=device), noise(4096, 4096).to(device)
    copy = source.clone()
    return (
        2 * source.nbytes / median(time_call(lambda: copy.copy_(source), device)),
        2 * 4096**3 / median(time_call(lambda: square @ square, device)),
    )


def logistic_rows(options):
    device = options.device
    (bandwidth, rate), traced = ceilings(device), TracedModel(logistic, logistic_data(), torch.float64)

    def measure(chains):
        engine = stepping(traced, chains, device)
        return {
            "seeds": [1],
            "engine": engine.name,
            "times": {"cobnut": time_work(engine.advance, device, least=0.1)},
            "floor_seconds": max(8 * ROWS * COLUMNS / bandwidth, 4 * ROWS * COLUMNS * chains / rate),
        }

    for chains in (4, 64, 1024) if device == "cuda" else (4, 64):
        yield attempt(f"{chains:,} chains", measure, chains)


def compilers(way, device, chains=64):
    data, q = logistic_data(), noise(chains, COLUMNS).to(device) / 10
    X, y = data["X"].to(device), data["y"].to(device)

    def by_hand(beta):
        logits = beta @ X.T
        value = (y * logits - F.softplus(logits)).sum(1) - beta.square().sum(1) / 2
        return value, (y - logits.sigmoid()) @ X - beta

    started = time.perf_counter()
    if way == "cobnut":
        function = cn.compile(logistic, data, device=device, engine="batched").log_density_and_gradient
    else:
        function = torch.compile(by_hand) if way == "torch.compile" else by_hand
    function(q)[0].cpu()
    seconds = time.perf_counter() - started
    call = capture(lambda: function(q), q.device) if device == "cuda" else lambda: function(q)
    return {"seeds": [1], "compile_seconds": seconds, "times": {way: time_call(call, device)}}


def compiler_rows(options):
    ours = {}
    for way in ("cobnut", "torch.compile", "eager torch"):
        with empty_cache():
            row = attempt(way, in_new_process, compilers, way, options.device)
        if "error" not in row:
            row["times"] = ours | row["times"]
            ours = row["times"] if way == "cobnut" else ours
        yield row


def whole_fit(model, data, least_bytes, bandwidth):
    """`least_bytes` is what a step of all chains must move, if that is known."""
    torch.cuda.reset_peak_memory_stats()
    before, options = torch.cuda.memory_allocated(), {"warmup": 300, "draws": 300, "seed": 1, "progress": False}
    fit = cn.sample(model, data, keep="sigma", **options)
    peak = torch.cuda.max_memory_allocated() - before
    engine = stepping(TracedModel(model, data, torch.float64), 4, "cuda")
    return {
        "seeds": [1],
        "chosen": f"{fit.engine} on {fit.device}",
        "compile_seconds": fit.timings["compile"],
        "sample_seconds": fit.timings["sample"],
        "ess": float(fit.summary().loc["sigma", "ess_bulk"]),
        "rhat": float(fit.summary().loc["sigma", "r_hat"]),
        "times": {"cobnut": time_work(engine.advance, "cuda", least=0.05)},
        "floor_seconds": least_bytes and least_bytes / bandwidth,
        "device_bytes": peak,
    }


def fit_rows(options):
    bandwidth, size = ceilings("cuda")[0], 100_000
    for rows in (10**6, 10**7):
        data = hierarchy_data(rows)
        yield attempt(f"{rows:,} rows", whole_fit, hierarchy, data, None, bandwidth)
        with visiting(every_row=True):
            row = attempt(f"{rows:,} rows{EVERY_ROW}", whole_fit, hierarchy, data, 16 * rows, bandwidth)
        yield row
    # A leapfrog step reads and writes a position, a momentum and a gradient, and reads a metric.
    data = {"y": math.sqrt(1.25) * noise(size)}
    yield attempt(f"{size:,} parameters", whole_fit, many_parameters, data, 4 * 7 * 8 * size, bandwidth)

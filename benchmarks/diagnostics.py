"""What the diagnostics cost beside sampling, on one core: `python -m benchmarks.diagnostics [MODEL ...]`."""

import sys
import time
import warnings
from unittest import mock

import numpy as np
import torch

import cobnut as cn
from cobnut import distributions as D
from cobnut._inference.run import job


def normals(m):
    m.param("x", D.Normal(0, 1), shape=5000)


def volatility(m, y):
    mu, sigma = m.param("mu", D.Normal(0, 5)), m.param("sigma", D.HalfNormal(1))
    phi = 2 * m.param("persistence", D.Beta(20, 1.5)) - 1
    shocks = sigma * m.param("z", D.Normal(0, 1), shape=len(y))
    first = shocks[0] / (1 - phi**2).sqrt()
    _, rest = cn.scan(lambda h, shock: (phi * h + shock,) * 2, first, shocks[1:])
    m.observe("y", D.Normal(0, ((mu + torch.cat([first[None], rest])) / 2).exp()), y)


def volatility_data(random, days=3000):
    h = np.zeros(days)
    for day in range(1, days):
        h[day] = 0.97 * h[day - 1] + 0.2 * random.normal()
    return {"y": np.exp((h - 1) / 2) * random.normal(size=days)}


def spatial(m, left, right, x, exposure, y):
    """BYM2, on a square grid."""
    field = m.param("field", shape=len(y))
    m.add(-0.5 * (field[left] - field[right]) ** 2)
    m.add(D.Normal(0, 0.001 * len(y)).log_prob(field.sum()))
    rho, noise = m.param("rho", D.Beta(0.5, 0.5)), m.param("noise", D.Normal(0, 1), shape=len(y))
    effect = m.param("sigma", D.HalfNormal(1)) * (rho.sqrt() * field + (1 - rho).sqrt() * noise)
    line = m.param("a", D.Normal(0, 2)) + m.param("b", D.Normal(0, 1)) * x
    m.observe("y", D.Poisson(log_rate=exposure.log() + line + effect), y)


def spatial_data(random, side=60):
    cell, wave = np.arange(side**2).reshape(side, side), np.linspace(0, 6, side)
    field = 0.5 * np.outer(np.sin(wave), np.cos(wave)).ravel() + 0.15 * random.normal(size=side**2)
    x, exposure = random.normal(size=side**2), random.gamma(4, 3, side**2)
    return {
        "left": np.r_[cell[:, :-1].ravel(), cell[:-1].ravel()],
        "right": np.r_[cell[:, 1:].ravel(), cell[1:].ravel()],
        "x": x,
        "exposure": exposure,
        "y": 1.0 * random.poisson(exposure * np.exp(field + 0.3 * x)),
    }


MODELS = {
    "normals": (normals, lambda random: None),
    "volatility": (volatility, volatility_data),
    "spatial": (spatial, spatial_data),
}


def seconds_of(name):
    """Processor seconds for sampling, for all that `cn.sample` does after it, and for `summary()`."""
    (model, make_data), moments = MODELS[name], []

    def timed(*arguments, drive=job.drive):
        moments.append(time.process_time())
        drive(*arguments)
        moments.append(time.process_time())

    with mock.patch.object(job, "drive", timed):
        fit = cn.sample(model, make_data(np.random.default_rng(0)), seed=1, device="cpu", progress=False)
    moments.append(time.process_time())
    elements = len(fit.summary())
    return elements, *np.diff([*moments, time.process_time()])


def main(names):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    cn.diagnostics.rhat(torch.randn(4, 1000, 100))  # Compiles the kernel, as the first use on a machine does.
    for name in names or MODELS:
        elements, sampling, checks, summary = seconds_of(name)
        print(
            f"{name}: {elements:,} elements, sampling {sampling:.1f} s, checks {checks:.2f} s "
            f"({checks / sampling:.0%}), summary {summary:.2f} s",
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1:])

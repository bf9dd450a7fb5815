"""What the diagnostics cost beside sampling, on one core: `python -m benchmarks.diagnostics [MODEL ...]`."""

import sys
import time
import warnings
from unittest import mock

import numpy as np
import torch

import cobnut as cn
from benchmarks.working import datasets, in_cobnut
from cobnut import distributions as D
from cobnut._inference.run import job


def normals(m):
    m.param("x", D.Normal(0, 1), shape=5000)


MODELS = ("normals", "volatility", "spatial")


def seconds_of(name):
    """Processor seconds for sampling, for all that `cn.sample` does after it, and for `summary()`."""
    model, data = (normals, None) if name == "normals" else (getattr(in_cobnut, name), datasets.make(name))
    moments = []

    def timed(*arguments, drive=job.drive):
        moments.append(time.process_time())
        drive(*arguments)
        moments.append(time.process_time())

    with mock.patch.object(job, "drive", timed):
        fit = cn.sample(model, data, seed=1, device="cpu", progress=False)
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

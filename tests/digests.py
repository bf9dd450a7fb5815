"""Prints a digest of each benchmark model's generated source on each target, and of its seeded draws on the CPU.

Run `make digests` at two commits, on one machine, and compare the outputs. A change that only moves code leaves them
the same. The idea is tinygrad's process replay. No GPU is needed.
"""

import argparse
import hashlib
import os
import re
import warnings
from pathlib import Path
from unittest import mock

import torch

import cobnut as cn
from benchmarks.models import MODELS, read_data
from cobnut._density.batches import BatchFunction
from cobnut._density.rows import RowKernel
from cobnut._density.traced import TracedModel
from cobnut._inference.engines import batched
from cobnut._inference.engines.fused import FusedEngine
from cobnut._inference.engines.settings import Settings
from cobnut._inference.nuts.sampler import Nuts
from cobnut._inference.nuts.settings import NutsSettings
from cobnut._runtime.host import Host
from cobnut._runtime.opencl import OpenCL
from tests.everything import DATA, correlated, everything
from tests.recorder import Recorder

SHORT = {"chains": 2, "warmup": 120, "draws": 20, "max_depth": 6, "seed": 1, "device": "cpu", "progress": False}
SETTINGS = Settings(chains=1024, warmup=100, draws=10, seed=1)
TOKEN = re.compile(r"//.*|[A-Za-z_]\w*|\d[\w.]*|\S")


class HostRecorder(Host):
    def __init__(self):
        super().__init__()
        self.sources = set()

    load = Recorder.load


TARGETS = {"cpu": HostRecorder, "cuda": Recorder, "opencl": lambda: Recorder(dialect=OpenCL.dialect)}


def sampling(traced):
    return SETTINGS, Nuts(traced, NutsSettings()), list(traced.shapes)


def batched_sampler(traced, target):
    with mock.patch.object(batched, "capture"), mock.patch.object(batched, "waits_for_device"):
        batched.BatchedEngine(traced, target, *sampling(traced))


KERNELS = {
    "density": lambda traced, target: RowKernel(traced, traced.log_density, target),
    "stages": lambda traced, target: BatchFunction(traced, traced.log_density, target),
    "fused": lambda traced, target: FusedEngine(traced, target, *sampling(traced)),
    "batched": batched_sampler,
}


def digest(*parts):
    return hashlib.sha256(b"".join(parts)).hexdigest()[:10]


def of_source(source, ignore_names):
    """Comments and spacing never count. With `ignore_names`, an identifier is known only by where it first occurs."""
    tokens, numbers = [token for token in TOKEN.findall(source) if not token.startswith("//")], {}
    if ignore_names:
        tokens = [f"${numbers.setdefault(token, len(numbers))}" if token.isidentifier() else token for token in tokens]
    return digest(" ".join(tokens).encode())


def of_fits(*fits):
    tensors = [each for fit in fits for each in (*(fit[name] for name in fit), *fit.stats.values())]
    return digest(*(each.contiguous().numpy().tobytes() for each in tensors))


def sources(model, data):
    traced = TracedModel(model, data, torch.float64)
    for kernel, build in KERNELS.items():
        for name, make_target in TARGETS.items():
            if name != "opencl" or kernel in ("density", "fused"):  # OpenCL has no batched engine.
                build(traced, target := make_target())
                yield kernel, name, "\n".join(sorted(target.sources, key=len))


def draws(model, data):
    for engine in ("fused", "batched"):
        yield f"draws {engine}", of_fits(cn.sample(model, data, engine=engine, **SHORT))


def shop(m, x, y):
    slope, noise = m.param("slope", cn.distributions.Normal(0, 1)), m.param("noise", cn.distributions.HalfNormal(1))
    m.observe("y", cn.distributions.Normal(slope * x, noise), y)


def other_draws():
    """Of the paths that the benchmark models leave out."""
    for metric in ("dense", "low_rank"):
        yield metric, of_fits(cn.sample(correlated, metric=metric, **SHORT))
    yield "float32", of_fits(cn.sample(correlated, dtype=torch.float32, thin=2, **SHORT))
    x = torch.linspace(-1, 1, 36, dtype=torch.float64)
    data = {"x": x, "y": x + (9 * x).sin()}
    yield "predict", of_fits(cn.predict(shop, cn.sample(shop, data, **SHORT), seed=1))
    yield "laplace", of_fits(cn.laplace(shop, data, draws=20, seed=1, device="cpu"))
    fits = cn.sample_many(shop, data | {"shop": [0] * 11 + [1] * 12 + [2] * 13}, by="shop", **SHORT)
    yield "many", of_fits(*(fits[label] for label in range(3)))


def models():
    yield "everything", everything, DATA
    if folder := os.environ.get("COBNUT_POSTERIORS"):
        yield from ((name, model, read_data(folder, name)) for name, model in MODELS.items())
    else:
        print("The benchmark models are left out, since COBNUT_POSTERIORS does not name the folder of their data.")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help='only these; "other" stands for the draws of no benchmark model')
    parser.add_argument("--ignore-names", action="store_true", help="let C identifiers be renamed")
    parser.add_argument("--sources", type=Path, help="also write each source into this folder, for diff")
    options = parser.parse_args(arguments)
    warnings.simplefilter("ignore")  # The runs are too short to converge.
    torch.set_num_threads(1)
    for name, model, data in models():
        if options.models and name not in options.models:
            continue
        for kernel, target, source in sources(model, data):
            print(name, kernel, target, of_source(source, options.ignore_names), flush=True)
            if options.sources:
                options.sources.mkdir(parents=True, exist_ok=True)
                (options.sources / f"{name}-{kernel}-{target}.c").write_text(source)
        for line in draws(model, data):
            print(name, *line, flush=True)
    for line in other_draws() if not options.models or "other" in options.models else ():
        print("other draws", *line, flush=True)


if __name__ == "__main__":
    main()

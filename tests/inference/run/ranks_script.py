"""What each rank runs, under torchrun or by itself: `ranks_script.py TASK FOLDER DEVICE`."""

import json
import os
import signal
import sys
import warnings
from pathlib import Path

import numpy as np
import torch

import cobnut as cn
from cobnut import distributions as D
from cobnut._inference.engines import engine
from cobnut._inference.run import checkpoints
from cobnut._runtime import ranks
from cobnut.integrations.stan import from_stan

RANDOM = np.random.default_rng(0)
DATA = {"shop": RANDOM.integers(5, size=31), "x": np.linspace(0, 3, 31), "y": RANDOM.normal(2, 1, 31)}


def line(m, x, y):
    """Its prior weighs as much as its data, so counting that twice would show."""
    b = m.param("b", D.Normal(0, 0.2), shape=2)
    mean = m.record("mean", b[0] + b[1] * (x - m.constant("centre", x.mean())))
    m.observe("y", D.Normal(mean, 1), y)


def recentred(m, x, y):
    m.observe("y", D.Normal(m.param("b", D.Normal(0, 1)) * (x - x.mean()), 1), y)


def two_modes(m):
    m.param("w", D.Normal(0, 1))
    m.add(-50 * (m.param("z", D.Normal(0, 3)).abs() - 2) ** 2)


def error_of(call):
    try:
        call()
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def one_fit(folder, rank, device):
    cn.sample(line, DATA, chains=16, warmup=150, seed=1, device=device).save(folder / f"{rank}.nc")


def stan_program(folder, rank, device):
    generated = "generated quantities { real b = normal_rng(a, 1); }"
    model = from_stan("parameters { real a; } model { a ~ normal(3, 1); }" + generated)
    for name, options in (("plain", {}), ("stored", {"store": folder / "store"})):
        cn.sample(model, chains=4, seed=1, device=device, **options).save(folder / f"{name}-{rank}.nc")


def everything(folder, rank, device):
    common = {"warmup": 150, "device": device}
    for split, options in {
        "auto": {"chains": 16},
        "rows": {"chains": 64, "draws": 50, "warmup": 50, "seed": 1},
    }.items():
        cn.sample(line, DATA, split=split, **common | options).save(folder / f"{split}-{rank}.nc")
    cn.sample(line, DATA, chains=1, draws=9, seed=1, **common).save(folder / f"one-{rank}.nc")
    for store in (None, folder / "many"):
        fits = cn.sample_many(line, DATA, by="shop", seed=1, store=store, **common)
        fits.summary().to_json(folder / f"many-{bool(store)}-{rank}.json", orient="split")
    cn.sample(line, DATA, chains=2, draws=9, seed=rank, **common).save(folder / f"own-{rank}.nc")
    errors = [
        error_of(lambda: cn.sample(recentred, DATA, split="rows", **common)),
        error_of(lambda: cn.sample(line, DATA | {"y": DATA["y"] + rank}, split="chains", **common)),
        error_of(lambda: cn.sample(line, {"x": DATA["x"]} if rank else DATA, **common)),
    ]
    ranks.JOIN_TIMEOUT = 1
    if not rank:
        errors.append(cn.sample(line, DATA, chains=3, draws=9, **common)["b"].shape)
    (folder / f"errors-{rank}.json").write_text(json.dumps(errors))
    torch.distributed.init_process_group("gloo")  # The program's own group is still free to be made.
    torch.distributed.barrier()


def to_a_goal(folder, rank, device):
    """With two chains, the third rank has none."""
    common = {"warmup": 100, "draws": 40, "seed": 1, "device": device}
    for name, options in {"chains": {"chains": 2}, "stored": {"chains": 2, "store": folder / "store"}}.items():
        cn.sample(line, DATA, ess=600, keep="mean", **common | options).save(folder / f"{name}-{rank}.nc")
    cn.sample(line, DATA, ess=300, split="rows", keep="b", **common).save(folder / f"rows-{rank}.nc")
    # Only the last rank's chain is in the other mode.
    apart = {"chains": 3, "init": {"z": torch.tensor([2.0, 2, -2])}, "keep": "w", "ess": 100, "max_draws": 200}
    cn.sample(two_modes, **common | apart).save(folder / f"apart-{rank}.nc")
    cn.sample_many(line, DATA, by="shop", ess=600, keep="mean", **common)[4].save(folder / f"many-{rank}.nc")


def stored(folder, rank, device):
    """The last rank dies during its draws, unless the file `spare` exists."""
    write = checkpoints.Checkpoints.write

    def dying(self, now):
        write(self, True)
        if rank == 1 and self._engine.counts().min() > 20 and not (folder / "spare").exists():
            os.kill(os.getpid(), signal.SIGKILL)

    options = {"warmup": 30, "draws": 1000 if sys.argv[4] == "chains" else 40, "split": sys.argv[4], "device": device}
    if (folder / "spare").exists():
        cn.sample(line, DATA, seed=1, **options).save(folder / "unbroken.nc")
    else:
        checkpoints.Checkpoints.write = dying
        for kind in engine.Engine.__subclasses__():
            kind.advance = lambda self, steps, advance=kind.advance: advance(self, 7)
    cn.sample(line, DATA, seed=1, store=folder / "store", resume=True, **options)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    globals()[sys.argv[1]](Path(sys.argv[2]), int(os.environ["RANK"]), sys.argv[3])

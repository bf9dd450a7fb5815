"""`cn.sample`: from a model and its data to a `Fit`."""

import os
import time
from collections.abc import Iterable
from typing import Any

import torch

from cobnut._density.generating import Generation
from cobnut._density.traced import TracedModel
from cobnut._inference.run.generated import simulate
from cobnut._inference.run.job import Job
from cobnut._inference.run.options import options_of
from cobnut._inference.run.resuming import as_first_begun, stored_seed
from cobnut._inference.starts.inits import Init
from cobnut._model.running import ModelOrPath, on_host
from cobnut._results import Fit
from cobnut._stan.paths import as_model
from cobnut._support.source_lines import warn_here


@on_host()
def sample(
    model: ModelOrPath,
    data: Any = None,
    *,
    chains: int = 4,
    warmup: int = 1000,
    draws: int = 1000,
    ess: float | None = None,
    max_draws: int = 32_000,
    seed: int | None = None,
    device: str | torch.device = "auto",
    dtype: torch.dtype = torch.float64,
    engine: str = "auto",
    metric: str = "auto",
    reparameterize: bool = True,
    target_accept: float = 0.8,
    max_depth: int = 10,
    init: Init = None,
    thin: int = 1,
    keep: str | Iterable[str] | None = None,
    store: str | os.PathLike[str] | None = None,
    resume: bool = False,
    split: str = "auto",
    progress: bool | None = None,
) -> Fit:
    """Draws from the model's posterior with NUTS, whose steps are refined where they are too long.

    Each chain adapts for `warmup` iterations, then runs `draws` more and keeps every `thin`-th. `init` gives starting
    values by name, for all chains or with one row a chain, or as CmdStan's JSON files. `keep` names the variables to
    store. With `reparameterize`, warm-up centres each hierarchical effect as far as suits the data. Problems are raised
    as warnings and listed in `Fit.warnings`. Ctrl-C returns the draws that every chain has reached.

    With `ess`, `draws` is the least. The run goes on until every element has that bulk and tail effective sample size
    and an R-hat of at most 1.01, or until `max_draws` a chain, which warns.

    With `store`, a folder, draws and checkpoints go to the disk, and `resume=True` goes on from there. Under `torchrun`
    the ranks divide the work as `split` says, and each returns the whole result.
    """
    started = time.perf_counter()
    options = options_of(
        chains=chains,
        warmup=warmup,
        draws=draws,
        ess=ess,
        max_draws=max_draws,
        seed=seed,
        device=device,
        dtype=dtype,
        engine=engine,
        metric=metric,
        reparameterize=reparameterize,
        target_accept=target_accept,
        max_depth=max_depth,
        init=init,
        thin=thin,
        keep=keep,
        store=store,
        resume=resume,
        split=split,
        progress=progress,
    )
    ranks = options.ranks()
    with ranks.own_card():
        first_seed = ranks.gather(options.settings.seed)[0]
        with ranks.together():
            data, model = as_first_begun(data, options), as_model(model, stored_seed(options, first_seed))
            traced = TracedModel(model, data, dtype, may_centre=options.reparameterize)
            generation = Generation.of(traced.bound)
            if traced.dim or not generation:
                traced.require_parameters()
            options.check_names([*traced.shapes, *(generation.kinds if generation else ())])
        if generation and not traced.dim:
            return simulate(traced, generation, options, first_seed, started)
        job = Job(traced, options, ranks, started, generation)
        fit = job.run()
    for message in fit.warnings if job.is_first else ():
        warn_here(message)
    return fit

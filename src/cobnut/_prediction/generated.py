"""Predictions and likelihoods from a program that generates its own, as Stan's do."""

import time
from typing import Any

import torch

from cobnut._density.generating import Generation
from cobnut._inference.engines.settings import derived_seed
from cobnut._model.programs import Program
from cobnut._prediction.fitted import device_of, has_fitted_data
from cobnut._prediction.new_data import bind
from cobnut._prediction.replay.replay import torch_target
from cobnut._results.contents import LOG_LIKELIHOOD, Contents, RunFacts
from cobnut._results.fit import Fit, contents_of, join_groups, sample_shape
from cobnut._support.source_lines import warn_here


def generate(program: Program, fit: Fit, data: Any, seed: int, device: str | torch.device, home: str) -> Fit:
    """Runs the program's generated quantities again. `home` is "predictions" or "log_likelihood"."""
    started, bound = time.perf_counter(), bind(program, fit, data, "error")
    is_fitted_data, is_likelihood = has_fitted_data(bound, fit), home == "log_likelihood"
    generation = Generation(bound, with_transformed=is_likelihood or not is_fitted_data)
    names = [name for name in generation.kinds if (name == LOG_LIKELIHOOD) == is_likelihood]
    if not names:
        wanted = f"{LOG_LIKELIHOOD}, with an element for each row," if is_likelihood else "what is to be predicted"
        raise ValueError(f"The program does not generate it. Declare {wanted} in its generated quantities block.")
    for name, shape in generation.generator.parameters.items():
        if name not in fit:
            raise ValueError(
                f"The fit has no parameter {name!r}. Give the program that was fitted, and leave it in keep=."
            )
        if fit[name].shape[2:] != shape:
            raise ValueError(
                f"Parameter {name!r} has size {list(shape)} with these data, and {list(fit[name].shape[2:])} in the "
                "fit. Keep the data that give its size, and give new rows variables of their own."
            )
    target, stream = torch_target(device, device_of(fit)), derived_seed(seed, "predict", int(fit.seed))
    draws, warnings = generation.collect(contents_of(fit).draws, sample_shape(fit), stream, target.device, names)
    for message in warnings:
        warn_here(message)
    home = "posterior_predictive" if is_fitted_data and not is_likelihood else home
    before = contents_of(fit)
    facts = RunFacts(
        seed=seed,
        engine=fit.engine,
        device=target.name,
        metric=fit.metric,
        complete=fit.complete,
        warnings=[*fit.warnings, *warnings],
        timings={home: time.perf_counter() - started},
    )
    groups = {name: group for name, group in before.tree().items() if name != home}
    result = Contents(draws=draws, facts=facts, groups=groups, homes=dict.fromkeys(draws, home))
    if is_fitted_data or not is_likelihood:
        join_groups(fit, {home: result.tree()[home]})
    return Fit(result)

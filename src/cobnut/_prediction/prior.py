"""`cn.sample_prior`: parameters from their priors, and the data that those would give."""

import functools
import itertools
import math
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.distributions.constraints import Constraint

from cobnut._data.data import dimension_labels
from cobnut._data.rereading import with_entries
from cobnut._inference.engines.settings import checked_count, checked_seed, derived_seed
from cobnut._inference.run.attach_data import attach_data
from cobnut._inference.run.sample import sample
from cobnut._model.data_usage import data_usage
from cobnut._model.dimensions import Dims
from cobnut._model.model import Model, run_of
from cobnut._model.outcomes import class_labels
from cobnut._model.run import Run
from cobnut._model.running import ModelFunction, check_dtype, on_host
from cobnut._model.terms import TermKind
from cobnut._prediction.added_priors import added_terms, classify_added_terms
from cobnut._prediction.replay.replay import WithoutOutcomes, torch_target
from cobnut._prediction.replay.simulation import Simulation
from cobnut._results import Fit
from cobnut._results.contents import Contents, RunFacts
from cobnut._stan.paths import refuse_program
from cobnut._support.source_lines import located, warn_here
from cobnut.diagnostics import rhat

_WORTH_A_GPU = 10**7  # Values drawn.
_CHAINS, _THIN, _FEWEST_DRAWS = 4, 5, 500  # For the parameters that need NUTS.
_MAX_RHAT = 1.1  # R-hat.


@on_host()
def sample_prior(
    model: ModelFunction,
    data: Any = None,
    *,
    draws: int = 1000,
    seed: int | None = None,
    device: str | torch.device = "auto",
    dtype: torch.dtype = torch.float64,
) -> Fit:
    """Draws the parameters, recorded quantities and observations before any outcome is seen, as one chain.

    Observed values give only their shapes, and may be absent. A parameter that cannot be drawn directly, such as an
    ordered one, is drawn by NUTS.
    """
    started, seed, draws = time.perf_counter(), checked_seed(seed), checked_count("draws", draws, 1)
    refuse_program(
        model, "sample_prior cannot tell a Stan program's priors from its likelihood. Sample it with no rows."
    )
    bound = WithoutOutcomes(model, data, check_dtype(dtype))
    simulation = Simulation(bound, {})
    run, size = simulation.replay.run, sum(math.prod(site.shape) for site in simulation.sites.values())
    added = _added_priors(run, bound, bool(simulation.outcomes))
    for name in (name for name in run.flat if not any(name in parameters for parameters in added.values())):
        raise simulation.replay.error(
            name, f"Parameter {name!r} has no prior, so it has no draws. Give it one, even a wide one."
        )
    on_gpu = draws * size > _WORTH_A_GPU and torch.cuda.is_available()
    target = torch_target(device, "cuda" if on_gpu else "cpu")
    given = _draw_by_nuts(simulation, bound, added, draws, seed)
    names = [name for name in simulation.dims if name not in given]
    drawn = simulation.run(names, given, (1, draws), target, seed)
    drawn |= {name: values.to(target.device) for name, values in given.items()}
    contents = Contents(
        draws={name: drawn[name] for name in simulation.dims},
        dims=simulation.dims,
        coords=_classes(bound, run) | run.dimensions.coords,
        facts=RunFacts(
            seed=seed, engine="batched", device=target.name, timings={"prior": time.perf_counter() - started}
        ),
        homes={name: "prior_predictive" if name in simulation.outcomes else "prior" for name in simulation.dims},
    )
    usage = data_usage(run)
    return Fit(attach_data(contents, bound, usage._replace(outcomes=[*usage.outcomes, *bound.absent])))


def _classes(bound: WithoutOutcomes, run: Run) -> dict[str, list[Any]]:
    """The labels of the numbers that are drawn for labelled outcomes."""
    labels = {name: dimension_labels(bound.data, name) or [] for name in sorted(run.observed_labels)}
    return {name: class_labels(name, own, run.constants) for name, own in labels.items()}


def _added_priors(run: Run, bound: WithoutOutcomes, observes: bool) -> dict[int, set[str]]:
    """The parameters of each `m.add` that is a part of the prior, by its place among them all."""
    found, terms = {}, added_terms(run)
    for place, is_prior in classify_added_terms(run, bound, observes).items():
        term = terms[place]
        if is_prior:
            message = "This m.add is not the density of any data, so it is taken for a part of the prior."
            found[place] = {origin.name for origin in run.tracer.origins(term.value) if origin.kind == "parameter"}
        else:
            message = "This m.add uses an outcome, so it is taken for a likelihood and left out of the prior."
        warn_here(located(message, term.line))
    return found


def _needing_nuts(simulation: Simulation, added: Mapping[int, set[str]]) -> set[str]:
    """The parameters whose prior cannot be drawn from directly, and those on which they depend."""
    truncations, sites = simulation.replay.run.truncations, simulation.sites
    # Only a run on unconstrained coordinates can check that a truncation keeps a constant share of the prior.
    found = {name for name in simulation.parameters if sites[name].obstacle or name in truncations}
    found.update(*added.values())
    for name in reversed(simulation.parameters):
        found |= simulation.needs(name) if name in found else set()
    return found


def _draw_by_nuts(
    simulation: Simulation, bound: WithoutOutcomes, added: Mapping[int, set[str]], draws: int, seed: int
) -> dict[str, Tensor]:
    if not (names := _needing_nuts(simulation, added)):
        return {}

    @functools.wraps(bound.function)
    def prior(m: Model, /, **data: Any) -> None:
        bound.function(_PriorOf(run_of(m), names, added), **data)

    each = max(_FEWEST_DRAWS, -(-draws // _CHAINS))
    options: dict[str, Any] = {"draws": each * _THIN, "thin": _THIN, "dtype": bound.dtype}
    data = with_entries(bound.data, dict.fromkeys(bound.absent))
    seed = derived_seed(seed, "prior", "NUTS")
    fit = sample(prior, data, seed=seed, keep=names, device="cpu", progress=False, split="none", **options)
    if not fit.complete:
        raise KeyboardInterrupt
    for name in (name for name in simulation.replay.run.flat if (rhat(fit[name]) > _MAX_RHAT).any()):
        raise simulation.replay.error(
            name,
            f"Parameter {name!r} has no prior but what m.add gives it, and its draws do not settle, so that is "
            "probably improper. Give it a prior, even a wide one, or a support such as sum_to_zero.",
        )
    return {name: fit[name].transpose(0, 1).flatten(0, 1)[None, :draws] for name in fit}


class _PriorOf(Model):
    """The joint prior of some parameters. The others become standard normal, and the observations nothing."""

    def __init__(self, run: Run, names: Collection[str], added: Collection[int]) -> None:
        super().__init__(run)
        self._names, self._added, self._places = names, added, itertools.count()

    def param(
        self,
        name: str,
        prior: Distribution | None = None,
        *,
        shape: int | Sequence[int] = (),
        support: Constraint | None = None,
        dims: Dims = None,
    ) -> Tensor:
        run = run_of(self)
        first = len(run.terms)
        value = super().param(name, prior, shape=shape, support=support, dims=dims)
        if name not in self._names:
            del run.terms[first:]
            run.add_term(TermKind.PRIOR, name, -run.tracer.inputs[-1].square() / 2)
        return value

    def observe(self, name: str, dist: Distribution, value: Any, *, mask: Any = None, dims: Dims = None) -> None:
        run_of(self).declare("Observation", name)

    def add(self, term: Tensor | float) -> None:
        if next(self._places) in self._added:
            super().add(term)

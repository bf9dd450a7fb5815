"""Gives a proper density to the masked elements of latent sites on which nothing depends.

Pyro leaves them flat, so a chain drifts along them for ever. A masked element that the density does use keeps its flat
prior. The others get standard normal coordinates, which leave the distribution of everything else as it is.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from cobnut._compiler.ir.graph import needed_calls, views_of
from cobnut._model.checks.validity import along, by_row
from cobnut._model.run import Run
from cobnut._model.terms import Term, TermKind
from cobnut._support.source_lines import located
from cobnut._support.torch_internals import untraced


class MaskedSite(NamedTuple):
    name: str
    value: Tensor  # As the model received it, so its own prior is not computed from this.
    coordinates: Tensor
    jacobian: Term | None
    masked: Tensor  # For each row of the batch.
    is_imputed: bool  # Whether `obs_mask=` made it. Pyro then replaces its masked elements with the observed values.


def pin_unused(run: Run, site: MaskedSite) -> None:
    """Call once the model has made all of its statements."""
    run.auxiliary.add(site.name)
    unused = _unused(run, site)
    if not unused.any():
        return
    if site.jacobian:
        # The bounds may depend on other parameters, whose density an unused element's Jacobian must not change.
        kept = site.jacobian._replace(value=torch.where(along(unused, site.jacobian.value), 0.0, site.jacobian.value))
        run.terms[:] = [kept if term is site.jacobian else term for term in run.terms]
    normal = -0.5 * (site.coordinates.square() + math.log(2 * math.pi))
    value = torch.where(along(unused, normal), normal, 0.0)
    run.terms.append(Term(TermKind.MASKED_PRIOR, site.name, run.lines[site.name], value))


def _unused(run: Run, site: MaskedSite) -> Tensor:
    if _enters_a_loop(run, site):  # A compiled loop has run only one step, so its gradient tells nothing.
        return site.masked & site.is_imputed
    with untraced():
        total = sum((term.value.sum() for term in run.terms), torch.zeros(()))
        if not total.requires_grad:
            return site.masked
        (slope,) = torch.autograd.grad(total, site.value, retain_graph=True, materialize_grads=True)
        if total.isfinite() and (along(site.masked, slope) & slope.isnan()).any():
            message = (
                f"Site {site.name!r} has masked elements that meet a NaN, so it cannot be told whether the model uses "
                "them. Fill the predictors of masked rows with any finite value, as nan_to_num does."
            )
            raise ValueError(located(message, run.lines[site.name]))
        is_flat = by_row(slope == 0, site.masked.dim())
    return site.masked & is_flat


def _enters_a_loop(run: Run, site: MaskedSite) -> bool:
    graph, source = run.tracer.graph, run.tracer.view(site.coordinates).base
    ends = [result.whole() for call in graph.calls if call.name == "loop_end" for result in call.results]
    return any(view.base is source for call in needed_calls(graph, ends) for view in views_of(call))

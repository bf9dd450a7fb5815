"""Says why a model's density or its gradient is not finite at a point."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from cobnut._compiler.program import Signature
from cobnut._compiler.tracing.trace import Tracer
from cobnut._density.batches import BatchFunction
from cobnut._density.traced import TracedModel
from cobnut._model.checks.term_checks import explain
from cobnut._model.model import Model
from cobnut._model.run import Run
from cobnut._model.running import torch_settings
from cobnut._runtime import open_target, parse_device
from cobnut._support.source_lines import with_notes
from cobnut._support.torch_internals import untraced, unwatched


def no_start(traced: TracedModel, who: str, q: Tensor) -> str:
    """The message for when `who` has given up looking for a start. `q` is the last point tried."""
    return (
        f"{who} found no starting point with a finite log density and gradient. Give each parameter a support= "
        "(in Stan, bounds) on which the model is defined, or pass init= with values that work. "
        "At the last point tried:\n" + explain_failure(traced, q)
    )


def explain_failure(traced: TracedModel, q: Tensor) -> str:
    """Which term of the density has a value or a gradient that is not finite at `q`.

    It raises if that is because an integer outgrows the dtype.
    """

    def make_model(run: Run) -> Model:
        run.tracer.evaluate = functools.partial(_evaluate, traced, run.tracer)
        return Model(run)

    with torch_settings(traced.dtype):
        try:
            run = traced.run_at(q.cpu(), True, make_model)
            return explain(run.tracer, run.terms, run.free_shapes, traced.bound.entries)
        except torch.linalg.LinAlgError as error:
            return with_notes(error)


def _evaluate(traced: TracedModel, tracer: Tracer, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Compiles what the tracer has recorded so far, and runs it on the CPU."""
    with untraced():
        signature = Signature([tracer.view(each) for each in tensors])
    with unwatched(), torch.no_grad():
        cpu = parse_device("cpu")
        assert cpu
        function = BatchFunction(traced, signature, open_target(cpu), tracer.graph, rows=1)
        _, row = function(torch.cat([each.flatten() for each in tracer.inputs]))
        parts = row.split([each.numel() for each in tensors])
        return [part.view(each.shape).to(each.dtype) for part, each in zip(parts, tensors, strict=True)]

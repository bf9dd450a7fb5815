"""Reads from a traced model, and from points that its chains noted, what may have caused their trouble."""

from collections.abc import Sequence

import torch

from cobnut._compiler.ir.graph import View, needed_calls, views_of
from cobnut._density.failures import explain_failure
from cobnut._density.traced import TracedModel
from cobnut._model.checks.term_checks import ALL_FINITE, SOLVER_FAILED
from cobnut._model.terms import TermKind
from cobnut._results.warnings.trajectories import Clues
from cobnut._results.warnings.wording import and_more

# Operations whose result jumps as their argument moves.
_JUMPING = {
    "lt", "le", "gt", "ge", "sign", "sgn", "signbit", "heaviside", "floor", "ceil", "trunc", "round", "floor_divide",
    "remainder", "fmod", "frac", "argmax", "argmin", "bucketize", "searchsorted",
}  # fmt: skip
_MOST_NAMED = 3


def clues_of(traced: TracedModel, bad_gradient: Sequence[float] | None, jump: Sequence[float] | None) -> Clues:
    """The two are points at which a chain diverged for that cause. They may be padded at the end."""

    def explained(point: Sequence[float]) -> str:
        return explain_failure(traced, torch.tensor(point[: traced.dim], dtype=traced.dtype, device="cpu"))

    return Clues(
        bad_gradient=explained(bad_gradient) if bad_gradient else None,
        jump=_jump(traced, explained(jump)) if jump else None,
        comparisons=_comparisons(traced, [term.view for term in traced.terms]),
        scales=_scales(traced),
    )


def _jump(traced: TracedModel, explanation: str) -> str | None:
    """`explanation` is of a point just beyond it. None if nothing in the model jumps, as in a funnel's steep neck."""
    if explanation.startswith(SOLVER_FAILED):
        return None
    is_edge = explanation != ALL_FINITE
    views = [term.view for term in traced.terms if not is_edge or explanation.endswith(str(term.line))]
    parts = [f"Beyond one edge: {explanation}"] if is_edge else []
    if lines := [line for line in _comparisons(traced, views) if not explanation.endswith(line)]:
        parts.append("The model compares with a parameter" + "".join(f"\n  at {line}" for line in lines))
    return "\n".join(parts) or None


def _comparisons(traced: TracedModel, views: list[View]) -> list[str]:
    """The model's own lines behind `views`. A solver steps exactly to the jumps in its equations."""
    has_solver = traced.log_density.failed is not None
    lines = (
        str(call.line)
        for call in needed_calls(traced.graph, views)
        if call.name in _JUMPING and call.is_users and call.line and not (call.loops and has_solver)
    )
    return list(dict.fromkeys(lines))[:_MOST_NAMED]


def _scales(traced: TracedModel) -> dict[str, str]:
    """The parameters that cannot be negative, or on which another's prior depends, with the remedy for a funnel."""
    inputs = zip(traced.graph.inputs, traced.free_shapes, strict=True)
    behind: dict[object, frozenset[str]] = {value: frozenset([name]) for value, name in inputs}
    for call in traced.graph.calls:
        names = frozenset[str]().union(*(behind.get(view.base, ()) for view in views_of(call)))
        behind |= dict.fromkeys(call.results, names)
    children: dict[str, list[str]] = {name: [] for name in traced.non_negative}
    for term in (term for term in traced.terms if term.kind is TermKind.PRIOR):
        for parent in behind.get(term.view.base, frozenset()) - {term.site}:
            children.setdefault(parent, []).append(term.site)
    return {name: _funnel_remedy(traced, name, own) for name, own in children.items()}


def _funnel_remedy(traced: TracedModel, scale: str, children: list[str]) -> str:
    left = [name for name in children if not traced.centring or name not in traced.centring.is_centred]
    if not left:
        return (
            f"Give {scale!r} a prior that keeps it from such small values. If it scales parameters in a term of m.add, "
            "write them as it times a standard variable."
        )
    listed = and_more([repr(name) for name in left[:_MOST_NAMED]], len(left))
    by_hand = f"Write {listed} as a location plus a scale times a standard variable"
    if not traced.may_centre:
        return f"{by_hand}, or leave out reparameterize=False, so that the sampler does it where it can."
    return f"{by_hand}, which the sampler cannot do for such a prior. Or keep {scale!r} from small values by its prior."

"""NUTS as the engines see it: its headers, state, vectors, statistics and warm-up."""

import torch
from torch import Tensor

from cobnut._density.traced import TracedModel
from cobnut._inference.engines.chains import Chains
from cobnut._inference.engines.sampler import Sampler, Statistic
from cobnut._inference.engines.settings import Settings
from cobnut._inference.engines.state import Field, rare
from cobnut._inference.nuts.settings import NutsSettings
from cobnut._inference.starts.protocol import BORROWED_VECTORS, SEARCH_STATE
from cobnut._inference.starts.search import VISITS_VECTORS, Fits
from cobnut._inference.warmup.centring import CENTRING_STATE, CENTRING_VECTORS
from cobnut._inference.warmup.metric_choice import DIAGONAL, MetricPlan
from cobnut._inference.warmup.pool import Broadcast
from cobnut._inference.warmup.pooled import ADAPTATION_STATE, PooledWarmUp
from cobnut._model.layout import Layout
from cobnut._runtime import Target, kernel_source

_HEADERS = (
    "nuts/streams.h",
    "nuts/metric.h",
    "warmup/centring.h",
    "nuts/leapfrog.h",
    "nuts/refinement.h",
    "nuts/turns.h",
    "nuts/tree.h",
    "starts/search.h",
    "starts/jumps.h",
    "warmup/adaptation.h",
    "warmup/pool.h",
    "nuts/nuts.h",
)

_STATE = (
    Field("int", "phase"),  # One of `PHASES`.
    *rare(
        Field("int", "attempt"),  # Counts the points tried for a start, and then the probes for a step size.
        Field("i64", "divergences"),  # After warm-up,
    ),
    Field("i64", "divergences_at_jumps"),  # and those of them that were at a jump or an edge of the density.
    # The trajectory under way.
    Field("wide", "step"),  # The jittered step size, with the sign of the present direction.
    Field("wide", "first_energy"),
    Field("int", "depth"),
    Field("int", "leaf"),  # Steps taken in the new subtree.
    Field("int", "steps"),  # Leapfrog steps, each a gradient, with those of every attempt at refining.
    Field("int", "tree_steps"),
    Field("int", "refinements"),  # How many of those were refined.
    Field("i64", "length"),  # The leapfrog steps that would retrace it,
    Field("i64", "length_before_subtree"),  # and those up to the new subtree's first point.
    Field("wide", "end_energy"),  # At its moving end,
    Field("wide", "far_energy"),  # and at its other end.
    Field("int", "distance"),  # Signed steps from the trajectory's start to its moving end,
    Field("int", "far_distance"),  # and to its other end.
    Field("int", "diverged"),
    Field("int", "reached_limit"),
    Field("wide", "acceptance"),  # Both are sums over the steps.
    Field("wide", "symmetric_acceptance"),
    # The step that is being refined; see refinement.h.
    Field("int", "most_halvings"),
    Field("int", "refining"),  # The direction of the attempt under way.
    Field("wide", "step_share", start=1),  # Of the tree's step, that one leapfrog step takes.
    *rare(
        Field("int", "halvings"),
        Field("int", "substeps"),
        Field("wide", "lowest_energy"),
        Field("wide", "highest_energy"),
        Field("wide", "coarser_error"),  # Of the attempt before.
        Field("int", "chosen_halvings"),  # Of the attempt that settled, forwards.
        Field("wide", "refined_log_density"),  # Where that ended.
        Field("wide", "refined_energy"),
    ),
    # The weights are sums of exp(first_energy - energy - log_weight_unit).
    Field("wide", "weight"),
    Field("wide", "subtree_weight"),
    Field("wide", "log_weight_unit"),
    Field("wide", "subtree_uniform"),  # Decides whether the new subtree supplies the draw.
    # The point chosen from the whole trajectory. Its position and gradient are in the proposal slot `draw_slot`.
    Field("int", "draw_slot"),
    Field("wide", "draw_log_density"),
    Field("wide", "draw_energy"),
    Field("int", "draw_distance"),
    # The point chosen from the new subtree, which has the other slot.
    Field("wide", "candidate_log_density"),
    Field("wide", "candidate_energy"),
    Field("int", "candidate_distance"),
    # Trouble since the last kept draw. That of a draw which thinning drops is charged to the next kept one.
    Field("int", "diverged_unkept"),
    Field("int", "reached_limit_unkept"),
    Field("int", "solver_failed_unkept"),
)

_WORK_VECTORS = ("momentum", "variance", "force")  # The variance is the inverse metric; metric.h explains the force.

_STATISTICS = (
    Statistic("lp", torch.float64, "c->draw_log_density"),
    Statistic("diverging", torch.bool, "c->diverged_unkept"),
    Statistic("energy", torch.float64, "c->draw_energy"),
    Statistic("n_steps", torch.int64, "c->steps"),
    Statistic("tree_depth", torch.int64, "c->depth"),
    Statistic("reached_max_treedepth", torch.bool, "c->reached_limit_unkept"),
    Statistic("step_size", torch.float64, "fabs(c->step)"),
    Statistic("acceptance_rate", torch.float64, "c->acceptance / c->tree_steps"),
)
_REFINEMENTS = Statistic("n_refinements", torch.int64, "c->refinements")
_SOLVER_FAILED = Statistic("ode_failed", torch.bool, "c->solver_failed_unkept")


def statistics_of(traced: TracedModel) -> list[Statistic]:
    """A store numbers its files in this order, so a new statistic goes last."""
    return [*_STATISTICS, *([_SOLVER_FAILED] if traced.log_density.failed else []), _REFINEMENTS]


class Nuts(Sampler):
    def __init__(
        self, traced: TracedModel, settings: NutsSettings, plan: MetricPlan = DIAGONAL, fits: Fits | None = None
    ) -> None:
        """Give `fits` if the chains belong to many, of which `traced` is any."""
        stored_vectors = {
            "far_position": 1,  # tree.h needs the three of the far end in this order.
            "far_force": 1,
            "far_momentum": 1,
            "near_momentum": 1,
            "momentum_sum": 1,
            "proposals": 2 * 2,  # Two slots, each a position and a gradient.
            "estimators": 2 * 4,  # Each has a mean and a sum of squares, of positions and of gradients.
            "last_position": 1,
            "step_start": 3,  # A position, a force and a momentum, for refinement.h.
            "step_end": 4,  # The same, and a gradient.
            **(CENTRING_VECTORS if traced.centring else {}),
            "visits": VISITS_VECTORS,  # Counts the draws in each mode.
            "subtrees": max(4 * settings.max_depth, BORROWED_VECTORS),
        }
        source = kernel_source("cobnut._inference", *_HEADERS)
        super().__init__(
            source,
            (*_STATE, *ADAPTATION_STATE, *SEARCH_STATE, *CENTRING_STATE),
            _WORK_VECTORS,
            stored_vectors,
            statistics_of(traced),
        )
        self._first = Broadcast(float(settings.target_accept), settings.fixed_step, settings.max_depth)
        self._plan, self._fits = plan, fits or Fits([traced], [1])

    def warm_up(self, settings: Settings, layout: Layout, target: Target) -> PooledWarmUp:
        return PooledWarmUp(self._fits, settings, self._first, self._plan, layout, target)


def points_beyond_jumps(chains: Chains) -> dict[int, Tensor]:
    """By chain, the last point at which it diverged for a jump or an edge, if a quarter of its divergences were so."""
    states, points = chains.states, chains.vectors("estimators")[:, 2]  # JUMP_SLOT of tree.h.
    are_many = torch.from_numpy(4 * states["divergences_at_jumps"] >= states["divergences"].clip(1))
    found = (are_many & points.isfinite().all(1).cpu()).nonzero().flatten().tolist()
    return dict(zip(found, points[found].cpu()[:, chains.places], strict=True))


def points_with_bad_gradients(chains: Chains) -> dict[int, Tensor]:
    """By chain, the last point after warm-up at which the density was finite and its gradient was not."""
    points, gradients = chains.vectors("estimators")[:, :2].unbind(1)  # BAD_GRADIENT_SLOT of tree.h.
    found = (~gradients.isfinite().all(1) & points.isfinite().all(1)).nonzero().flatten()
    return dict(zip(found.tolist(), points[found].cpu()[:, chains.places], strict=True))

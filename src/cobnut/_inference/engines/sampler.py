"""What a sampler declares, so that any engine can run it. docs/architecture.md has an example."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from cobnut._inference.engines.chains import Chains, SharedArray
from cobnut._inference.engines.settings import Settings
from cobnut._inference.engines.state import Field
from cobnut._model.layout import Layout
from cobnut._runtime import Target

NEVER = 2**40
"""An iteration that no run reaches."""


class Statistic(NamedTuple):
    """One number for each kept draw, which becomes an entry of `Fit.stats`."""

    name: str
    dtype: torch.dtype
    value: str  # A C expression in the chain's state, `c`, and the settings, `s`.


class WarmUp:
    """The host's side of a sampler's adaptation. This base class has none.

    Every chain stops when it reaches the iteration `next_sync`. Once all have, the engine calls `synchronise`.
    """

    next_sync: int = NEVER
    arrays: Mapping[str, SharedArray] = {}  # The kernel has each as a member of its `Settings`.
    declarations: str = ""  # C that precedes the sampler's source.
    work: int = 0  # Operations that each step spends on the arrays.

    def begin(self, chains: Chains) -> None:
        """May set `chains.states` and the arrays before the first step. A chain may begin at an iteration below 0."""

    def upload(self, chains: Chains) -> None:
        """Writes what the host has decided into the arrays: at the start, and after `synchronise` and `restore`."""

    def synchronise(self, chains: Chains) -> None:
        """May read and change `chains.states` and the arrays. It must leave `next_sync` ahead of some chain.

        In the end it must set that to `NEVER`.
        """

    def state(self) -> dict[str, Any]:
        """As JSON, whatever a checkpoint needs besides the chains and the arrays. Add to it all that is adapted."""
        return {"next_sync": self.next_sync}

    def restore(self, state: dict[str, Any]) -> None:
        """Goes on from what `state` returned."""
        self.next_sync = state["next_sync"]


@dataclass
class Sampler:
    """A Markov kernel as a state machine, which asks for one evaluation of the density at a time."""

    source: str
    """C that defines `prepare_step` and `finish_step`, as `chain.h` describes them."""
    state: Sequence[Field] = ()
    """The scalars of a chain, as `c->name`."""
    work_vectors: Sequence[str] = ()
    """Vectors that every step uses, as `v.name`. The engine adds `position` and `gradient`."""
    stored_vectors: Mapping[str, int] = field(default_factory=dict)
    """Other vectors, and how many of each, as `stored(v, NAME + k)`. The last count is not compiled in."""
    statistics: Sequence[Statistic] = ()

    def warm_up(self, settings: Settings, layout: Layout, target: Target) -> WarmUp:
        """A new one, for chains whose vectors are rows of `layout`."""
        return WarmUp()

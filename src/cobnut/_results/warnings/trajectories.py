"""Warnings about the sampler's trajectories: divergences, the depth limit and energy. Each says what caused it."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from cobnut._results.contents import Contents
from cobnut._results.warnings.elements import MIN_DRAWS
from cobnut._results.warnings.funnels import find_funnel
from cobnut._results.warnings.wording import and_more, count_of, share_of

# The depth limit costs time, not correctness, so a rare hit is not worth a warning.
MIN_DEPTH_SHARE = 0.01
DEFAULT_DEPTH = 10
MIN_BFMI = 0.3
# Among many chains, a few have a low estimate by chance.
MIN_BFMI_SHARE = 0.25
_BFMI_DRAWS, _BFMI_LENGTH = 2**17, 1000  # The last draws that it is judged by: in all, and the least for one chain.
_SMOOTH_FORM = "write it in a smooth form, such as torch.sigmoid((x - cut) / width) for x > cut"


@dataclass(frozen=True, kw_only=True)
class Clues:
    """What the model and the chains' states tell of the causes of trouble.

    Attributes:
        bad_gradient: explains a point at which the density was finite and its gradient was not.
        jump: if many divergences were at a jump or an edge of the density, explains one.
        comparisons: the model's lines at which the density depends on a comparison with a parameter.
        scales: for each parameter that may be the scale of others, the remedy for a funnel in it.
    """

    bad_gradient: str | None = None
    jump: str | None = None
    comparisons: Sequence[str] = ()
    scales: Mapping[str, str] = field(default_factory=dict)


def bfmi(energy: Tensor) -> Tensor:
    """The E-BFMI of each chain (Betancourt, arXiv:1604.00695), from energies shaped (..., chain, draw)."""
    energy = energy[..., -max(_BFMI_LENGTH, _BFMI_DRAWS // energy.shape[-2]) :].double()
    return energy.diff().square().sum(-1) / (energy - energy.mean(-1, keepdim=True)).square().sum(-1)


def has_low_bfmi(energy: Tensor) -> np.ndarray:
    """For each fit, of energies shaped (..., chain, draw). Short chains are not judged."""
    if energy.shape[-1] < 5 * MIN_DRAWS:
        return np.zeros(energy.shape[:-2], bool)
    return np.asarray((bfmi(energy) < MIN_BFMI).cpu().numpy().mean(-1) >= MIN_BFMI_SHARE)


class Trajectories:
    def __init__(self, whole: Contents, judged: Contents, investigate: Callable[[], Clues]) -> None:
        """Draws are counted in `whole`, and causes sought in `judged`, which may have fewer of them."""
        self._whole, self._judged, self._investigate = whole, judged, investigate

    @functools.cached_property
    def _clues(self) -> Clues:
        return self._investigate()

    def _funnel(self, trouble: Tensor) -> str | None:
        found = find_funnel(self._judged, self._clues.scales, trouble)
        return found and f"where {found[1]} is small: the posterior is a funnel. {self._clues.scales[found[0]]}"

    def solver_failures(self) -> Iterator[str]:
        if count := count_of(self._whole, "ode_failed"):
            yield (
                f"cn.odeint failed in {share_of(self._whole, count)}: the solution blew up or needed more than "
                "max_steps steps. Those proposals were rejected, and count as divergences, so the posterior leaves out "
                "the parameters that fail. Raise max_steps, or use priors that keep the equations from becoming stiff "
                "or explosive."
            )

    def divergences(self) -> Iterator[str]:
        """Those that a solver's failure does not explain."""
        count = count_of(self._whole, "diverging") - count_of(self._whole, "ode_failed")
        if count <= 0:
            return
        share, clues = share_of(self._whole, count), self._clues
        if clues.bad_gradient:
            yield (
                f"{share} diverged, some or all at points where the density is finite but its gradient is "
                "not. The sampler cannot enter such a region, so estimates may be biased. Rewrite the step named here, "
                f"for instance on the log scale. {clues.bad_gradient}"
            )
        elif clues.jump:
            yield (
                f"{share} diverged at a jump or an edge of the density, which no step is short enough to follow, so "
                "estimates may be biased. If it bounds a parameter, declare that bound with support=. If it is a "
                f"jump, {_SMOOTH_FORM}. {clues.jump}"
            )
        elif funnel := self._funnel(self._judged.stats["diverging"]):
            yield f"{share} diverged, so estimates may be biased. They did so {funnel}"
        else:
            yield (
                f"{share} diverged: even the shortest steps could not follow the density there, so estimates may be "
                "biased. Plot the draws that fit.stats['diverging'] marks to see where. Look there for overflow, or "
                "for a scale that nears zero, and use priors that rule such values out."
            )

    def depth(self, max_depth: int, may_be_improper: bool, has_converged: bool) -> Iterator[str]:
        fit, count = self._whole, count_of(self._whole, "reached_max_treedepth")
        if count >= MIN_DEPTH_SHARE * fit.chains * fit.length:
            yield (
                f"{share_of(fit, count)} stopped at the tree depth limit, max_depth={max_depth}, which makes sampling "
                f"slow. {self._depth_advice(max_depth, may_be_improper, has_converged)}"
            )

    def _depth_advice(self, max_depth: int, may_be_improper: bool, has_converged: bool) -> str:
        if max_depth < DEFAULT_DEPTH:
            return f"Raise max_depth to its default, {DEFAULT_DEPTH}."
        if may_be_improper:
            return "In an improper posterior a trajectory never turns back, however deep its tree."
        if funnel := self._funnel(self._judged.stats["reached_max_treedepth"]):
            return f"They did so {funnel}"
        if lines := self._clues.comparisons:
            places = "".join(f"\n  at {line}" for line in lines)
            return (
                "The model compares with a parameter. If the density jumps there, steps stay short however deep the "
                f"tree: {_SMOOTH_FORM}.{places}"
            )
        metric = ' Or try metric="low_rank" or "dense".' if self._whole.facts.metric == "diagonal" else ""
        ridge = (
            "The posterior is far longer in some direction than it is wide. Centre and scale the predictors, and give "
            f"tighter priors to parameters that the data cannot tell apart.{metric}"
        )
        if has_converged:
            return f"R-hat and the effective sample size are good, so a deeper tree would only cost more. {ridge}"
        return f"{ridge} Failing that, each further level of max_depth goes twice as far, in twice the time."

    def energy(self) -> Iterator[str]:
        if "energy" not in self._whole.stats or not has_low_bfmi(self._whole.stats["energy"]):
            return
        values, energy = bfmi(self._whole.stats["energy"]).cpu(), self._judged.stats["energy"]
        low = (values < MIN_BFMI).nonzero().flatten().tolist()
        chains = and_more([f"{chain} ({values[chain]:.2f})" for chain in low[:4]], len(low))
        lowest_tenth = energy <= torch.kthvalue(energy.flatten().cpu(), max(1, energy.numel() // 10)).values.item()
        funnel = self._funnel(lowest_tenth)
        cause = (
            f"The energy is lowest {funnel}"
            if funnel
            else "The cause is usually a heavy tail, or a scale shared by many parameters. Use priors with lighter "
            "tails, or write those parameters as the scale times a standard variable."
        )
        yield (
            f"The energy check failed: E-BFMI is under {MIN_BFMI} in chain{'s' if len(low) > 1 else ''} {chains}. New "
            f"momenta change the energy too little to cover its range, so the tails may be missed. {cause}"
        )

"""Say in plain words what went wrong in a run, where, and what to do about it."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterator

import numpy as np

from cobnut._results.contents import Contents
from cobnut._results.diagnostics.measures import Chunk, Statistic, measure
from cobnut._results.io.mapped import slabs
from cobnut._results.warnings.elements import MAX_RHAT, MIN_DRAWS, MIN_ESS, Dropped, Elements
from cobnut._results.warnings.multimodality import MIN_CHAINS, MultimodalityCheck
from cobnut._results.warnings.stuck import stuck_chains
from cobnut._results.warnings.trajectories import Clues, Trajectories
from cobnut._results.warnings.wording import chains_are

# From here there are enough chains to tell short ones from ones that disagree.
MANY_CHAINS = 128
# Above this, chains are too short to vouch for, whatever the cause.
MAX_SHORT_RHAT = 1.1
# What a flat parameter must show before its posterior is called possibly improper.
FAILED_RHAT = 1.2
FAILED_ESS = 20
LARGE, HUGE = 1e12, 1e30
BOUNDED_DRAWS, BOUNDED_LENGTH = 2**15, 1000  # The draws to diagnose in all, and the least for one chain.


def find_problems(
    fit: Contents,
    *,
    flat: Collection[str],
    max_depth: int,
    varying: Collection[str] = (),
    bounded: bool = False,
    investigate: Callable[[], Clues] = Clues,
    dropped: Dropped | None = None,
    measured: dict[str, np.ndarray] | None = None,
) -> list[str]:
    """Return one warning for each kind of trouble, causes before symptoms. A healthy fit gives [].

    `flat` names the parameters that have no prior, and `varying` those that have no fixed elements. `max_depth` is the
    run's. If memory is to be `bounded`, long chains are judged by evenly spaced draws. `investigate` is called only if
    trajectories had trouble. `measured` holds the statistics that are already known, of the same draws as would be
    judged here, and gets the others.
    """
    if fit.chains * fit.length == 0:
        return list(_too_few_draws(fit))
    whole = fit  # Divergences and the like are counted among all the draws.
    fit = _thinned(whole) if bounded else whole
    long_enough = fit.length >= MIN_DRAWS
    stuck = stuck_chains(list(fit.draws.values()), fit.stats.get("lp")) if long_enough else []
    modes = MultimodalityCheck(fit.chains, ignored=stuck)
    shows_modes = long_enough and fit.chains >= MIN_CHAINS
    others: dict[str, Statistic] = {"mode_offset": modes} if shows_modes else {}
    others |= {"lasting_rhat": Chunk.lasting_rhat} if fit.chains >= MANY_CHAINS else {}
    elements = Elements(fit.posterior, {} if measured is None else measured, dropped, others)
    symptoms = list(_too_few_draws(fit))
    if long_enough:
        multimodal = list(_multimodality(fit, elements, modes)) if shows_modes else []
        still = _stuck(stuck) if stuck else _frozen(elements, varying)
        symptoms = [*still, *multimodal, *_high_rhat(fit, elements, bool(multimodal)), *_low_ess(elements)]
    improper, trajectories = list(_improper(fit, elements, flat)), Trajectories(whole, fit, investigate)
    return [
        *improper,
        *_not_finite(elements),
        *trajectories.solver_failures(),
        *trajectories.divergences(),
        *trajectories.depth(max_depth, may_be_improper=bool(improper), has_converged=not symptoms),
        *trajectories.energy(),
        *symptoms,
    ]


def thinning(chains: int, length: int) -> int:
    """The stride between the draws that are diagnosed when memory is bounded."""
    return -(-length // max(BOUNDED_LENGTH, BOUNDED_DRAWS // chains))


def _thinned(fit: Contents) -> Contents:
    every = thinning(fit.chains, fit.length)
    draws = {name: values[:, ::every] for name, values in fit.draws.items()}
    stats = {name: values[:, ::every] for name, values in fit.stats.items()}
    return dataclasses.replace(fit, draws=draws, stats=stats | {"lp": next(slabs(stats["lp"]))})


def _too_few_draws(fit: Contents) -> Iterator[str]:
    remedy = "Raise draws." if fit.facts.complete else "The run was interrupted; let it finish."
    if fit.chains * fit.length == 0:
        yield f"There are no draws to diagnose. {remedy}"
    else:
        yield (
            f"Too few draws to tell whether the chains converged: each has {fit.length}, "
            f"and R-hat and effective sample size need at least {MIN_DRAWS}. {remedy}"
        )


def _improper(fit: Contents, elements: Elements, flat: Collection[str]) -> Iterator[str]:
    rhat = elements["r_hat"]
    # A large value alone may only be the data's units.
    suspect = ~(elements.peak < HUGE) | ((elements.peak > LARGE) & (rhat > MAX_RHAT))
    what = "ran off to huge or infinite values"
    is_flat = elements.of(flat)
    # Short chains of a proper posterior fail these limits too.
    if fit.length >= 5 * MIN_DRAWS:
        failed = ((rhat > FAILED_RHAT) | (elements["ess_bulk"] < FAILED_ESS)) & ~suspect
        if (failed & is_flat).any():
            what = f"did not converge or {what}" if (suspect & is_flat).any() else "did not converge"
        suspect |= failed
    if (suspect := suspect & is_flat).any():
        yield (
            f"The posterior may be improper: {elements.worst(suspect)}, declared with no prior, {what}. "
            "The data may not bound such a parameter; give it a proper prior, even a wide one."
        )


def _not_finite(elements: Elements) -> Iterator[str]:
    # A constant infinity, such as a recorded bound, is meant.
    bad = ~np.isfinite(elements.peak) & (elements["lowest"] != elements["highest"])
    if bad.any():
        yield (
            f"Some draws are not finite (NaN or infinite) for {elements.worst(bad)}, so these have no "
            "diagnostics. Look for overflow, division by zero or the log of a negative number in the model."
        )


def _stuck(chains: list[int]) -> Iterator[str]:
    yield (
        f"{chains_are(chains)} stuck, never or hardly moving, which distorts every estimate. Give starting values "
        "with init, raise warmup, and check the model for a jump in its density."
    )


def _frozen(elements: Elements, varying: Collection[str]) -> Iterator[str]:
    """These have no R-hat and no ESS, so they pass every other check."""
    if (frozen := elements.of(varying) & (elements["lowest"] == elements["highest"])).any():
        yield (
            f"Every draw is the same for {elements.worst(frozen)}, so its uncertainty is unknown and its value may be "
            "wrong. Its steps are lost to rounding. Use float64, or shift and scale the data to be near 1."
        )


def _multimodality(fit: Contents, elements: Elements, modes: MultimodalityCheck) -> Iterator[str]:
    bad = elements["mode_offset"] > 0
    places = [elements.worst(bad, elements["mode_offset"])] if bad.any() else []
    # The log density still shows a mode when `keep` has dropped the parameters that differ.
    if "lp" in fit.stats and measure([fit.stats["lp"]], {"mode_offset": modes})["mode_offset"].item() > 0:
        places.append("the log density (lp)")
    if places:
        yield (
            f"{chains_are(modes.chains)} apart from the rest for the whole run, in {' and in '.join(places)}, and "
            "may sit in another mode. The share of chains in a mode is not its probability, so pooled estimates may be "
            "biased. Compare fit.stats['lp'] between chains: if the mode is negligible, start in the main one with "
            "init; if not, separate the modes with a constraint or a tighter prior."
        )


def _high_rhat(fit: Contents, elements: Elements, is_multimodal: bool) -> Iterator[str]:
    rhat = elements["r_hat"]
    high = rhat > MAX_RHAT
    if not high.any():
        return
    many = fit.chains >= MANY_CHAINS
    serious = high & ((elements["lasting_rhat"] > MAX_RHAT) | (rhat > MAX_SHORT_RHAT)) if many else high
    if is_multimodal or serious.any():
        yield (
            f"R-hat is above {MAX_RHAT} for {elements.worst(high, rhat, '.3f')}: the chains disagree or are "
            "still drifting, so do not rely on these estimates. Raise warmup and draws"
            f"{' (more chains will not help)' if many else ''}; if R-hat stays high, look for several modes "
            "or for parameters that the data cannot tell apart."
        )
        return
    # The excess over 1 falls as 1 / draws; the margin covers its noise.
    enough = 100 * math.ceil(1.5 * fit.length * (rhat[high].max() - 1) / (MAX_RHAT - 1) / 100)
    yield (
        f"R-hat is above {MAX_RHAT} for {elements.worst(high, rhat, '.3f')}, which is expected of chains as "
        f"short as {fit.length:,} draws. The {fit.chains:,} chains show no drift and no lasting "
        "disagreement, so estimates pooled over them are probably sound. To confirm it, "
        f"run about {enough:,} draws a chain; more chains will not lower R-hat."
    )


def _low_ess(elements: Elements) -> Iterator[str]:
    if (low := elements.ess < MIN_ESS).any():
        kinds = " and ".join(kind for kind in ("bulk", "tail") if (elements[f"ess_{kind}"] < MIN_ESS).any())
        yield (
            f"The {kinds} effective sample size (ESS) is under {MIN_ESS} for "
            f"{elements.worst(low, np.floor(elements.ess), '.0f', sign=-1)}, so estimates and intervals are "
            "imprecise. Raise draws, or set ess=; if ESS does not grow in proportion, reparameterise."
        )

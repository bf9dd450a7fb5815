"""Say in plain words what went wrong in a run, where, and what to do about it."""

import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from cobnut._results.contents import Contents
from cobnut._results.diagnostics.measures import Chunk, Statistic, measure
from cobnut._results.io.mapped import slabs
from cobnut._results.warnings.multimodality import MIN_CHAINS, MultimodalityCheck
from cobnut._results.warnings.stuck import stuck_chains

MAX_RHAT = 1.01
MIN_ESS = 400
# With fewer draws a chain, R-hat and ESS are mostly noise.
MIN_DRAWS = 20
# From here there are enough chains to tell short ones from ones that disagree.
MANY_CHAINS = 128
# Above this, chains are too short to vouch for, whatever the cause.
MAX_SHORT_RHAT = 1.1
# The depth limit costs time, not correctness, so a rare hit is not worth a warning.
MIN_DEPTH_SHARE = 0.01
# What a flat parameter must show before its posterior is called possibly improper.
FAILED_RHAT = 1.2
FAILED_ESS = 20
LARGE, HUGE = 1e12, 1e30
MOST_NAMED = 3
BOUNDED_DRAWS, BOUNDED_LENGTH = 2**15, 1000  # The draws to diagnose in all, and the least for one chain.


def find_problems(
    fit: Contents,
    *,
    flat: Collection[str],
    max_depth: int,
    target_accept: float,
    bounded: bool = False,
    bad_gradient: str | None = None,
    measured: Mapping[str, np.ndarray] | None = None,
) -> list[str]:
    """Return one warning for each kind of trouble, causes before symptoms. A healthy fit gives [].

    `flat` names the parameters that have no prior; `max_depth` and `target_accept` are the run's settings.
    If memory is to be `bounded`, long chains are judged by evenly spaced draws. `bad_gradient` explains a point
    at which the run met a finite density whose gradient was not. `measured` holds statistics of the elements that
    are already known, for the same draws as would be judged here.
    """
    if fit.chains * fit.length == 0:
        return list(_too_few_draws(fit))
    whole = fit  # Divergences and the like are counted among all the draws.
    fit = _thinned(whole) if bounded else whole
    long_enough = fit.length >= MIN_DRAWS
    stuck = stuck_chains(list(fit.draws.values()), fit.stats.get("lp")) if long_enough else []
    modes = MultimodalityCheck(fit.chains, ignored=stuck)
    shows_modes = long_enough and fit.chains >= MIN_CHAINS
    elements = _Elements(fit, {"mode_offset": modes} if shows_modes else {}, measured or {})
    problems = [
        *_improper(fit, elements, flat),
        *_not_finite(elements),
        *_solver_failures(whole),
        *_divergences(whole, target_accept, bad_gradient),
        *_depth(whole, max_depth),
    ]
    if not long_enough:
        return [*problems, *_too_few_draws(fit)]
    multimodal = list(_multimodality(fit, elements, modes)) if shows_modes else []
    return [*problems, *_stuck(stuck), *multimodal, *_high_rhat(fit, elements, bool(multimodal)), *_low_ess(elements)]


def thinning(chains: int, length: int) -> int:
    """The stride between the draws that are diagnosed when memory is bounded."""
    return -(-length // max(BOUNDED_LENGTH, BOUNDED_DRAWS // chains))


def _thinned(fit: Contents) -> Contents:
    every = thinning(fit.chains, fit.length)
    draws = {name: values[:, ::every] for name, values in fit.draws.items()}
    return dataclasses.replace(fit, draws=draws, stats={"lp": next(slabs(fit.stats["lp"][:, ::every]))})


class _Elements:
    """Every element's diagnostics, on the host. One that is undefined is NaN, which passes every limit."""

    def __init__(self, fit: Contents, others: dict[str, Statistic], known: Mapping[str, np.ndarray]) -> None:
        self.posterior = fit.posterior
        statistics: dict[str, Statistic] = {
            "lowest": Chunk.lowest,
            "highest": Chunk.highest,
            "rhat": Chunk.rhat,
            "ess_bulk": Chunk.ess_bulk,
            "ess_tail": Chunk.ess_tail,
            **others,
        }
        if fit.chains >= MANY_CHAINS:
            statistics["lasting_rhat"] = Chunk.lasting_rhat
        unknown = {name: statistic for name, statistic in statistics.items() if name not in known}
        measured = measure(list(self.posterior.draws.values()), unknown) if unknown else {}
        self._columns = {**known, **{name: values.cpu().numpy() for name, values in measured.items()}}
        self.peak = np.maximum(np.abs(self["lowest"]), np.abs(self["highest"]))

    def __getitem__(self, statistic: str) -> np.ndarray:
        return self._columns[statistic]

    def of(self, names: Collection[str]) -> np.ndarray:
        """A mask of these variables' elements."""
        mask = np.zeros(len(self.peak), dtype=bool)
        for name, span in self.posterior.spans():
            mask[span] = name in names
        return mask

    def worst(self, bad: np.ndarray, values: np.ndarray | None = None, form: str = "", sign: int = 1) -> str:
        """Name the worst bad element of the worst few variables, so one long vector cannot hide the rest."""
        badness = np.where(bad, 0 if values is None else sign * values, -math.inf)
        found = [
            (name, span.start, span.start + int(badness[span].argmax()))
            for name, span in self.posterior.spans()
            if bad[span].any()
        ]
        found.sort(key=lambda item: -badness[item[2]])
        named = []
        for name, start, element in found[:MOST_NAMED]:
            text = self.posterior.element_name(name, element - start)
            text = text if text.isprintable() and text.strip() else repr(text)
            named.append(text if values is None or not form else f"{text} ({values[element]:{form}})")
        return _and_more(named, int(bad.sum()))


def _too_few_draws(fit: Contents) -> Iterator[str]:
    remedy = "Raise draws." if fit.facts.complete else "The run was interrupted; let it finish."
    if fit.chains * fit.length == 0:
        yield f"There are no draws to diagnose. {remedy}"
    else:
        yield (
            f"Too few draws to tell whether the chains converged: each has {fit.length}, "
            f"and R-hat and effective sample size need at least {MIN_DRAWS}. {remedy}"
        )


def _improper(fit: Contents, elements: _Elements, flat: Collection[str]) -> Iterator[str]:
    rhat = elements["rhat"]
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


def _not_finite(elements: _Elements) -> Iterator[str]:
    # A constant infinity, such as a recorded bound, is meant.
    bad = ~np.isfinite(elements.peak) & (elements["lowest"] != elements["highest"])
    if bad.any():
        yield (
            f"Some draws are not finite (NaN or infinite) for {elements.worst(bad)}, so these have no "
            "diagnostics. Look for overflow, division by zero or the log of a negative number in the model."
        )


def _solver_failures(fit: Contents) -> Iterator[str]:
    if count := _count(fit, "ode_failed"):
        yield (
            f"cn.odeint failed in {_share(fit, count)}: the solution blew up or needed more than max_steps steps. "
            "Those proposals were rejected, and count as divergences, so the posterior leaves out the parameters that "
            "fail. Raise max_steps, or use priors that keep the equations from becoming stiff or explosive."
        )


def _divergences(fit: Contents, target_accept: float, bad_gradient: str | None) -> Iterator[str]:
    count = _count(fit, "diverging")
    if count and bad_gradient:
        yield (
            f"{_share(fit, count)} diverged, some or all at points where the density is finite but its gradient is "
            "not. The sampler cannot enter such a region, so estimates may be biased. Rewrite the step named here, "
            f"for instance on the log scale. {bad_gradient}"
        )
    elif count:
        higher = next((target for target in (0.95, 0.99) if target > target_accept), None)
        remedy = (
            f"Raise target_accept from {target_accept:g} to {higher:g}; if they persist, reparameterise"
            if higher
            else f"target_accept is already {target_accept:g}, so reparameterise"
        )
        yield (
            f"{_share(fit, count)} diverged. Divergences mark a region that the sampler could not explore, "
            f"so estimates may be biased. {remedy} (write a hierarchical effect as mu + tau * z) "
            "or use tighter priors."
        )


def _depth(fit: Contents, max_depth: int) -> Iterator[str]:
    count = _count(fit, "reached_max_treedepth")
    if count >= MIN_DEPTH_SHARE * fit.chains * fit.length:
        yield (
            f"{_share(fit, count)} stopped at the tree depth limit, max_depth={max_depth}, which makes "
            "sampling slow. Centre and scale the predictors, reparameterise strongly correlated "
            f"parameters, or raise max_depth to {max_depth + 2}."
        )


def _stuck(chains: list[int]) -> Iterator[str]:
    if chains:
        yield (
            f"{_chains_are(chains)} stuck, never or hardly moving, which distorts every estimate. Give starting values "
            "with init, raise warmup or target_accept, and check the model for a jump in its density."
        )


def _multimodality(fit: Contents, elements: _Elements, modes: MultimodalityCheck) -> Iterator[str]:
    bad = elements["mode_offset"] > 0
    places = [elements.worst(bad, elements["mode_offset"])] if bad.any() else []
    # The log density still shows a mode when `keep` has dropped the parameters that differ.
    if "lp" in fit.stats and measure([fit.stats["lp"]], {"mode_offset": modes})["mode_offset"].item() > 0:
        places.append("the log density (lp)")
    if places:
        yield (
            f"{_chains_are(modes.chains)} apart from the rest for the whole run, in {' and in '.join(places)}, and "
            "may sit in another mode. The share of chains in a mode is not its probability, so pooled estimates may be "
            "biased. Compare fit.stats['lp'] between chains: if the mode is negligible, start in the main one with "
            "init; if not, separate the modes with a constraint or a tighter prior."
        )


def _high_rhat(fit: Contents, elements: _Elements, is_multimodal: bool) -> Iterator[str]:
    rhat = elements["rhat"]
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


def _low_ess(elements: _Elements) -> Iterator[str]:
    ess = np.minimum(elements["ess_bulk"], elements["ess_tail"])
    if (low := ess < MIN_ESS).any():
        kinds = " and ".join(kind for kind in ("bulk", "tail") if (elements[f"ess_{kind}"] < MIN_ESS).any())
        yield (
            f"The {kinds} effective sample size (ESS) is under {MIN_ESS} for "
            f"{elements.worst(low, np.floor(ess), '.0f', sign=-1)}, so estimates and intervals are "
            "imprecise. Raise draws; if ESS does not grow in proportion, reparameterise."
        )


def _chains_are(chains: list[int]) -> str:
    listed = _and_more([str(chain) for chain in chains[:8]], len(chains))
    return f"Chain {listed} is" if len(chains) == 1 else f"Chains {listed} are"


def _count(fit: Contents, stat: str) -> int:
    return int(fit.stats[stat].count_nonzero()) if stat in fit.stats else 0


def _share(fit: Contents, count: int) -> str:
    total = fit.chains * fit.length
    percent = 100 * count / total
    return f"{count:,} of {total:,} draws ({f'{percent:.1f}' if percent >= 0.1 else 'under 0.1'}%)"


def _and_more(named: list[str], total: int) -> str:
    *rest, last = [*named, f"{total - len(named):,} more"] if total > len(named) else named
    return f"{', '.join(rest)} and {last}" if rest else last

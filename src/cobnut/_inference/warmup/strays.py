"""Finds chains that a random start has left where the posterior has next to no mass, such as a minor mode of an ODE.

The log mass of the region that a chain explores is its mean log density plus its entropy. The entropy is at most that
of a normal with the draws' variances, and at least that of one with the gradients' mean squares as precisions (Stam,
1959). A chain has strayed only if the most that it can hold is far below the least that another must, and its density
is far lower too. So a mode that is narrow, or wide and low, keeps its chains as long as it matters. The draws of a
chain that has not crossed its region understate the variances, and pool.h allows for that.
"""

from typing import NamedTuple

import numpy as np

FIRST_STRAY_SEARCH = 100  # No earlier sync point looks for strays.
# The upper bound on the entropy takes a region to be this many times wider than the draws show, since ripples can
# turn a chain early. It takes the second factor if a quarter of the trees diverged or reached the limit of depth.
WIDTH_FACTOR, UNCROSSED_WIDTH_FACTOR = 2, 10_000
_MARGIN, _MARGIN_PER_DIMENSION = 12, 0.5  # In logarithms. The second allows for variances from few draws.


class Regions(NamedTuple):
    """One number a chain. Entropies leave out a constant."""

    log_density: np.ndarray
    least_entropy: np.ndarray
    most_entropy: np.ndarray


def is_searched_at(iteration: int, warmup: int) -> bool:
    """Early on, a chain may just be slow to converge. A short warm-up has only its last sync point at which to look."""
    return (FIRST_STRAY_SEARCH if 2 * iteration > warmup else 2 * FIRST_STRAY_SEARCH) <= iteration < warmup


def find_strays(regions: Regions, dim: int) -> tuple[np.ndarray, np.ndarray]:
    """The chains that have strayed, and for each a chain that it should go on from."""
    with np.errstate(invalid="ignore"):
        least, most = (regions.log_density + entropy for entropy in regions[1:])
    best, margin = np.where(np.isfinite(least), least, -np.inf).argmax(), _MARGIN + _MARGIN_PER_DIMENSION * dim
    strays = np.flatnonzero((most < least[best] - margin) & (regions.log_density < regions.log_density[best] - margin))
    sound = np.flatnonzero((most >= least[best]) & (regions.log_density >= regions.log_density[best] - margin))
    return strays, np.resize(sound, len(strays))


def report(strays: int, chains: int) -> str:
    return (
        f"During warm-up, {strays:,} of {chains:,} chains settled in another mode, or were stuck, where the "
        "posterior seems to have a negligible share of its mass. They went on from other chains' positions. The share "
        "is judged from what those chains had visited, so a wide region that is broken into many small modes can be "
        "left by mistake. To keep every mode, give starting values with init; to look for more modes, run more chains."
    )

"""The functions of `cobnut.diagnostics`: one statistic of one tensor, with its arguments checked."""

from collections import Counter
from collections.abc import Hashable, Iterable
from numbers import Integral

import torch
from torch import Tensor

from cobnut._results.diagnostics.measures import Chunk, Statistic, measure


def rhat(draws: Tensor) -> Tensor:
    """Rank-normalised split R-hat: the larger of the bulk and folded values. Aim for 1.01 or less."""
    return _each_element(_checked(draws), Chunk.rhat)


def ess_bulk(draws: Tensor) -> Tensor:
    """Effective sample size of the rank-normalised draws, over all chains. Aim for 400 or more."""
    return _each_element(_checked(draws), Chunk.ess_bulk)


def ess_tail(draws: Tensor) -> Tensor:
    """The smaller of the effective sample sizes for the 5% and 95% quantiles."""
    return _each_element(_checked(draws), Chunk.ess_tail)


def mcse_mean(draws: Tensor) -> Tensor:
    """Monte Carlo standard error of the mean."""
    return _each_element(_checked(draws), Chunk.mcse_mean)


def mcse_sd(draws: Tensor) -> Tensor:
    """Monte Carlo standard error of the standard deviation."""
    return _each_element(_checked(draws), Chunk.mcse_sd)


def nested_rhat(draws: Tensor, superchains: int | Iterable[Hashable] | Tensor) -> Tensor:
    """Rank-normalised nested R-hat, for many short chains. One draw a chain is enough.

    `superchains` is a number of equal groups of consecutive chains, or one id for each chain.
    The chains of a group must have started from the same point; arbitrary groups always agree.
    """
    draws = _checked(draws)
    count, order = _group(superchains, len(draws))
    chain_order = torch.tensor(order, dtype=torch.int64, device=draws.device)
    return _each_element(draws, lambda chunk: chunk.nested_rhat(count, chain_order))


def _each_element(draws: Tensor, statistic: Statistic) -> Tensor:
    return measure([draws], {"value": statistic})["value"].reshape(draws.shape[2:])


def _checked(draws: Tensor) -> Tensor:
    if not isinstance(draws, Tensor):
        raise TypeError(
            f'draws is a {type(draws).__name__}; pass one tensor, such as fit["mu"] or torch.as_tensor(array).'
        )
    if draws.ndim < 2:
        raise ValueError(
            f"draws has shape {tuple(draws.shape)} but needs (chain, draw, ...); for a single chain pass draws[None]."
        )
    if draws.is_complex():
        raise TypeError(f"draws has dtype {draws.dtype}; pass torch.view_as_real(draws).")
    return draws


def _group(superchains: int | Iterable[Hashable] | Tensor, chains: int) -> tuple[int, list[int]]:
    """Return the number of superchains, and an order of the chains that puts each one's together."""
    # A tensor's items hash by identity, so each would be a group of its own.
    given = superchains.tolist() if isinstance(superchains, Tensor) else superchains
    if isinstance(given, Integral):
        count = int(given)
        if count < 2 or chains % count:
            raise ValueError(f"superchains={count} must be at least 2 and divide the {chains} chains evenly.")
        return count, list(range(chains))
    if not isinstance(given, Iterable):
        raise TypeError(f"superchains={given!r}; give a whole number of groups, or one id for each chain.")
    ids = list(given)
    if len(ids) != chains:
        raise ValueError(f"superchains has {len(ids)} ids for {chains} chains; give one id for each chain.")
    sizes = Counter(ids)
    if len(sizes) < 2 or len(set(sizes.values())) > 1:
        raise ValueError(f"superchains makes groups of sizes {list(sizes.values())}; give two or more of equal size.")
    place = {group: index for index, group in enumerate(sizes)}
    return len(sizes), sorted(range(chains), key=lambda chain: place[ids[chain]])

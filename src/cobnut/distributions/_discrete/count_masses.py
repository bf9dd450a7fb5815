"""The log masses of counts, each in two forms.

The textbook's subtracts terms of size k log k, so it serves for counts that are known to be small. Loader's
saddle-point form serves for any, at a higher cost.
"""

import math

import torch
from torch import Tensor

from cobnut._compiler.tracing.readable import is_readable, is_sampled
from cobnut._special.logarithms import log1p_ratio, times_log
from cobnut._special.stirling import log_rising_factorial
from cobnut._support.torch_internals import tracer_is_active
from cobnut.distributions._base.chance import Chance, FromOdds
from cobnut.distributions._discrete.saddle_point import poisson_mass, poisson_peak

# The textbook errs by about k log k units of rounding. A sampler can bear more of that than a caller of `log_prob`.
_SMALL = {torch.float64: 1024, torch.float32: 16}
_SMALL_IN_MODELS = {torch.float64: 2**20, torch.float32: 128}


def are_small(counts: Tensor) -> bool:
    # A compiled model has one precision, the default one, whatever its formulas cast to.
    limit = _SMALL_IN_MODELS[torch.get_default_dtype()] if tracer_is_active() else _SMALL[counts.dtype]
    return is_readable(counts) and not (counts > limit).any()


def log_factorial(count: Tensor) -> Tensor:
    return (count + 1).lgamma()


def log_poisson(count: Tensor, rate: Tensor, log_rate: Tensor) -> Tensor:
    if are_small(count):
        # At an infinite rate the terms give NaN, which a sampler rejects like minus infinity.
        absent = count == 0 if is_sampled(rate) else (count == 0) | (log_rate == math.inf)
        return count * torch.where(absent, 0.0, log_rate) - rate - log_factorial(count)
    return poisson_mass(count, rate, log_rate, count - rate)


def _poisson_pair(successes: Tensor, failures: Tensor, chance: Chance) -> Tensor:
    """Two independent Poisson counts, whose means divide their total by `chance`."""
    total, gap = successes + failures, chance.gap(successes, failures)
    log_total = torch.where(total == 0, 1.0, total).log()
    first = poisson_mass(successes, total * chance.p(), log_total + chance.log_p(), gap)
    return first + poisson_mass(failures, total * chance.q(), log_total + chance.log_q(), -gap)


def log_binomial(successes: Tensor, total: Tensor, chance: Chance) -> Tensor:
    failures = total - successes
    if are_small(total) and is_readable(successes):
        ways = log_factorial(total) - log_factorial(successes) - log_factorial(failures)
        return chance.log_sequence(successes, failures) + ways
    return _poisson_pair(successes, failures, chance) - poisson_peak(total)


def _saddle_negative_binomial(count: Tensor, size: Tensor, chance: Chance) -> Tensor:
    """The binomial mass of `count` in count + size trials, times the chance that the last of them fails."""
    return _poisson_pair(count, size, chance) - poisson_peak(size + count) - log1p_ratio(count, size)


def _log_multichoose(count: Tensor, size: Tensor) -> Tensor:
    if are_small(size):
        return (size + count).lgamma() - size.lgamma() - log_factorial(count)
    return log_rising_factorial(size, count) - log_factorial(count)


def _tabled_multichoose(count: Tensor, size: Tensor) -> Tensor:
    """Rows with one size and few distinct counts share the work, which is most of a negative binomial's."""
    if size.numel() == 1 and count.numel() and not count.requires_grad and (count % 1 == 0).all():
        length = 2 ** int(count.max()).bit_length()  # Rounded up, so that new data seldom need a new kernel.
        if length < count.numel():
            table = _log_multichoose(torch.arange(length, dtype=count.dtype, device=count.device), size.reshape(()))
            return table[count.long()]
    return _log_multichoose(count, size)


def log_negative_binomial(count: Tensor, size: Tensor, chance: Chance) -> Tensor:
    """Of `count` successes before `size` failures, for size > 0."""
    if are_small(count):
        return _tabled_multichoose(count, size) + chance.log_sequence(count, size)
    return _saddle_negative_binomial(count, size, chance)


def log_multinomial(counts: Tensor, log_probs: Tensor, probs: Tensor) -> Tensor:
    """Independent Poisson counts, given their total."""
    total = counts.sum(-1, keepdim=True)
    if are_small(total):
        ways = log_factorial(total).squeeze(-1) - log_factorial(counts).sum(-1)
        return times_log(counts, log_probs).sum(-1) + ways
    log_means = torch.where(total == 0, 1.0, total).log() + log_probs
    means = total * probs
    return poisson_mass(counts, means, log_means, counts - means).sum(-1) - poisson_peak(total).squeeze(-1)


def log_dirichlet_multinomial(counts: Tensor, concentration: Tensor) -> Tensor:
    """Independent negative binomial counts, given their total."""
    total, size = counts.sum(-1, keepdim=True), concentration.sum(-1, keepdim=True)
    if are_small(total):
        return _log_multichoose(counts, concentration).sum(-1) - _log_multichoose(total, size).squeeze(-1)
    # Their common chance cancels, so it is free to be the one that makes the total equal its mean.
    parts = _saddle_negative_binomial(counts, concentration, FromOdds(total, size))
    whole = poisson_peak(total) + poisson_peak(size) - poisson_peak(size + total) - log1p_ratio(total, size)
    return parts.sum(-1) - whole.squeeze(-1)

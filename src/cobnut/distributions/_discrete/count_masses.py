"""The log masses of counts, each in two forms.

The textbook form subtracts terms of size k log k, so it is used only for counts that are known to be small. Loader's
saddle-point form is accurate for any count, and costs more.
"""

import math

import torch
from torch import Tensor

from cobnut._compiler.tracing.readable import is_readable, is_sampled
from cobnut._special.logarithms import log1p_ratio, times_log
from cobnut._special.stirling import log_rising_factorial
from cobnut._support.torch_internals import tracer_is_active
from cobnut.distributions._base.probability import FromOdds, Probability
from cobnut.distributions._discrete.saddle_point import poisson_mass, poisson_peak

# The largest counts for the textbook form, whose error is about k log k units of rounding. A sampler tolerates more
# error than a caller of `log_prob` expects.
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


def _poisson_pair(successes: Tensor, failures: Tensor, probability: Probability) -> Tensor:
    """The log mass of two independent Poisson counts, whose means are p and q times their total."""
    total, gap = successes + failures, probability.gap(successes, failures)
    log_total = torch.where(total == 0, 1.0, total).log()
    first = poisson_mass(successes, total * probability.p(), log_total + probability.log_p(), gap)
    return first + poisson_mass(failures, total * probability.q(), log_total + probability.log_q(), -gap)


def log_binomial(successes: Tensor, total: Tensor, probability: Probability) -> Tensor:
    failures = total - successes
    if are_small(total) and is_readable(successes):
        ways = log_factorial(total) - log_factorial(successes) - log_factorial(failures)
        return probability.log_sequence(successes, failures) + ways
    return _poisson_pair(successes, failures, probability) - poisson_peak(total)


def _saddle_negative_binomial(count: Tensor, size: Tensor, probability: Probability) -> Tensor:
    """The binomial mass of `count` in count + size trials, times the probability that the last of them fails."""
    return _poisson_pair(count, size, probability) - poisson_peak(size + count) - log1p_ratio(count, size)


def _log_multichoose(count: Tensor, size: Tensor) -> Tensor:
    if are_small(size):
        return (size + count).lgamma() - size.lgamma() - log_factorial(count)
    return log_rising_factorial(size, count) - log_factorial(count)


def _tabled_multichoose(count: Tensor, size: Tensor) -> Tensor:
    """`_log_multichoose`, looked up in a table if all rows share one size and the counts are small.

    That term is most of the cost of a negative binomial's log mass.
    """
    if size.numel() == 1 and count.numel() and not count.requires_grad and (count % 1 == 0).all():
        length = 2 ** int(count.max()).bit_length()  # Rounded up, so that new data seldom need a new kernel.
        if length < count.numel():
            table = _log_multichoose(torch.arange(length, dtype=count.dtype, device=count.device), size.reshape(()))
            return table[count.long()]
    return _log_multichoose(count, size)


def log_negative_binomial(count: Tensor, size: Tensor, probability: Probability) -> Tensor:
    """The log mass of `count` successes before `size` failures, for size > 0."""
    if are_small(count):
        return _tabled_multichoose(count, size) + probability.log_sequence(count, size)
    return _saddle_negative_binomial(count, size, probability)


def log_multinomial(counts: Tensor, log_probs: Tensor, probs: Tensor) -> Tensor:
    """Large counts are treated as independent Poisson counts, conditional on their total."""
    total = counts.sum(-1, keepdim=True)
    if are_small(total):
        ways = log_factorial(total).squeeze(-1) - log_factorial(counts).sum(-1)
        return times_log(counts, log_probs).sum(-1) + ways
    log_means = torch.where(total == 0, 1.0, total).log() + log_probs
    means = total * probs
    return poisson_mass(counts, means, log_means, counts - means).sum(-1) - poisson_peak(total).squeeze(-1)


def log_dirichlet_multinomial(counts: Tensor, concentration: Tensor) -> Tensor:
    """Large counts are treated as independent negative binomial counts, conditional on their total."""
    total, size = counts.sum(-1, keepdim=True), concentration.sum(-1, keepdim=True)
    if are_small(total):
        return _log_multichoose(counts, concentration).sum(-1) - _log_multichoose(total, size).squeeze(-1)
    # Their shared probability of success cancels in the ratio, so we choose the one that makes the total equal its
    # mean.
    parts = _saddle_negative_binomial(counts, concentration, FromOdds(total, size))
    whole = poisson_peak(total) + poisson_peak(size) - poisson_peak(size + total) - log1p_ratio(total, size)
    return parts.sum(-1) - whole.squeeze(-1)

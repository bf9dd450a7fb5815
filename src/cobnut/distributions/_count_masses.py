"""The log masses of counts, each in two forms.

The textbook's subtracts terms of size k log k, so it serves for counts that are known to be small. Loader's
saddle-point form (see special/_stirling.py) serves for any, at about four times the cost.
"""

import math

import torch
from torch import Tensor

from cobnut.compiler.readable import is_readable
from cobnut.compiler.torch_internals import tracer_is_active
from cobnut.distributions._chance import Chance, FromOdds
from cobnut.special._logarithms import log1p_ratio, times_log
from cobnut.special._stirling import LOG_ROOT_TWO_PI, deviance, log_rising_factorial, stirling_remainder

# The textbook errs by about k log k units of rounding. A sampler can bear more of that than a caller of `log_prob`.
_SMALL = {torch.float64: 1024, torch.float32: 16}
_SMALL_IN_MODELS = {torch.float64: 2**20, torch.float32: 128}


def are_small(counts: Tensor) -> bool:
    # A compiled model has one precision, the default one, whatever its formulas cast to.
    limit = _SMALL_IN_MODELS[torch.get_default_dtype()] if tracer_is_active() else _SMALL[counts.dtype]
    return is_readable(counts) and not (counts > limit).any()


def log_factorial(count: Tensor) -> Tensor:
    return (count + 1).lgamma()


def _log_peak(count: Tensor) -> Tensor:
    """The log mass of a Poisson distribution at a count equal to its rate."""
    positive = torch.where(count == 0, 1.0, count)
    return torch.where(count == 0, 0.0, -LOG_ROOT_TWO_PI - 0.5 * positive.log() - stirling_remainder(positive))


def log_poisson(count: Tensor, rate: Tensor, log_rate: Tensor) -> Tensor:
    if are_small(count):
        return count * torch.where((count == 0) | (log_rate == math.inf), 0.0, log_rate) - rate - log_factorial(count)
    return _log_peak(count) - deviance(count, rate, log_mean=log_rate)


def _deviances(successes: Tensor, failures: Tensor, chance: Chance, gap: Tensor) -> Tensor:
    total = successes + failures
    log_total = torch.where(total == 0, 1.0, total).log()
    first = deviance(successes, total * chance.p(), gap, log_total + chance.log_p())
    return first + deviance(failures, total * chance.q(), -gap, log_total + chance.log_q())


def log_binomial(successes: Tensor, total: Tensor, chance: Chance) -> Tensor:
    failures = total - successes
    if are_small(total) and is_readable(successes):
        ways = log_factorial(total) - log_factorial(successes) - log_factorial(failures)
        return chance.log_sequence(successes, failures) + ways
    peaks = _log_peak(successes) + _log_peak(failures) - _log_peak(total)
    return peaks - _deviances(successes, failures, chance, chance.gap(successes, failures))


def _negative_binomial_peak(count: Tensor, size: Tensor) -> Tensor:
    """The log mass at a count equal to the mean."""
    return _log_peak(count) + (
        stirling_remainder(size + count) - stirling_remainder(size) - 0.5 * log1p_ratio(count, size)
    )


def _log_multichoose(count: Tensor, size: Tensor) -> Tensor:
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
    return _negative_binomial_peak(count, size) - _deviances(count, size, chance, chance.gap(count, size))


def log_multinomial(counts: Tensor, log_probs: Tensor, probs: Tensor) -> Tensor:
    """Independent Poisson counts, given their total."""
    total = counts.sum(-1, keepdim=True)
    if are_small(total):
        ways = log_factorial(total).squeeze(-1) - log_factorial(counts).sum(-1)
        return times_log(counts, log_probs).sum(-1) + ways
    log_means = torch.where(total == 0, 1.0, total).log() + log_probs
    peaks = _log_peak(counts).sum(-1) - _log_peak(total).squeeze(-1)
    return peaks - deviance(counts, total * probs, log_mean=log_means).sum(-1)


def log_dirichlet_multinomial(counts: Tensor, concentration: Tensor) -> Tensor:
    """Independent negative binomial counts, given their total."""
    total, size = counts.sum(-1, keepdim=True), concentration.sum(-1, keepdim=True)
    if are_small(total):
        return _log_multichoose(counts, concentration).sum(-1) - _log_multichoose(total, size).squeeze(-1)
    # Their common chance cancels, so it is free to be the one that makes the total equal its mean.
    chance = FromOdds(total, size)
    parts = _negative_binomial_peak(counts, concentration)
    parts = parts - _deviances(counts, concentration, chance, chance.gap(counts, concentration))
    return parts.sum(-1) - _negative_binomial_peak(total, size).squeeze(-1)

"""The discrete families and the mixtures, each with its textbook formulas in mpmath, hard points, and a SciPy twin."""

import itertools
import math
from types import SimpleNamespace

import mpmath as mp
import numpy as np
from scipy import special, stats

from cobnut import distributions as D
from tests.distributions.harness import Case


def power_log(exponent, x):
    return exponent * mp.log(x) if exponent else 0


def sigmoid(x):
    return 1 / (1 + mp.exp(-x))


def normalised(weights):
    return [each / sum(weights) for each in weights]


def softmax(logits):
    return normalised([mp.exp(each) for each in logits])


def poisson(rate, k):
    return power_log(k, rate) - rate - mp.loggamma(k + 1)


def multinomial(probs, counts):
    terms = (power_log(k, p) - mp.loggamma(k + 1) for p, k in zip(probs, counts, strict=True))
    return mp.loggamma(sum(counts) + 1) + sum(terms)


def binomial(n, p, k):
    return multinomial([p, 1 - p], [k, n - k])


def binomial_by_logit(n, x, k):
    return multinomial([sigmoid(x), sigmoid(-x)], [k, n - k])


def multichoose(size, k):
    return mp.loggamma(size + k) - mp.loggamma(size) - mp.loggamma(k + 1)


def negative_binomial(size, odds, k):
    return multichoose(size, k) + power_log(k, odds) - (size + k) * mp.log1p(odds)


def dirichlet_multinomial(concentration, counts):
    return sum(map(multichoose, concentration, counts)) - multichoose(sum(concentration), sum(counts))


def ordered_logistic(predictor, cuts, k):
    low, high = [-mp.inf, *cuts, mp.inf][int(k) : int(k) + 2]
    if predictor < low:
        return mp.log(sigmoid(predictor - low) - sigmoid(predictor - high))
    return mp.log(sigmoid(high - predictor) - sigmoid(low - predictor))


def ordered_probit(predictor, cuts, k):
    low, high = (each - predictor for each in [-mp.inf, *cuts, mp.inf][int(k) : int(k) + 2])
    return mp.log(mp.ncdf(-low) - mp.ncdf(-high) if low > 0 else mp.ncdf(high) - mp.ncdf(low))


def beta_negative_binomial(a, b, size, k):
    return multichoose(size, k) + mp.log(mp.beta(a + k, b + size) / mp.beta(a, b))


def inflated(gate, log_base, k):
    return mp.log(gate + (1 - gate) * mp.exp(log_base(k))) if k == 0 else mp.log(1 - gate) + log_base(k)


def hurdle(gate, log_base, k):
    return mp.log(gate) if k == 0 else mp.log(1 - gate) + log_base(k) - mp.log(-mp.expm1(log_base(0)))


def mixed(weights, terms):
    return mp.log(mp.fdot(weights, map(mp.exp, terms)))


def summed(log_mass, last):
    """Tails by adding up the masses. `last` gives the largest outcome from the parameters, if there is one."""

    def tails(*point):
        *parameters, k = point
        lower = mp.fsum(mp.exp(log_mass(*parameters, j)) for j in range(int(k) + 1))
        if lower < 1 - mp.mpf(1e-20):
            return lower, 1 - lower
        upper = 0
        for j in range(int(k) + 1, int(last(*parameters)) + 1) if last else itertools.count(int(k) + 1):
            upper += (term := mp.exp(log_mass(*parameters, j)))
            if term < 1e-25 * upper:
                break
        return lower, upper

    return tails


def tabulated(masses):
    """A twin for a distribution on 0, 1, ... that SciPy lacks."""
    masses = np.asarray(masses)
    return SimpleNamespace(pmf=lambda k: masses[k.astype(int)], cdf=lambda k: masses.cumsum()[k.astype(int)])


OUTCOMES = np.arange(2000)


def inflated_twin(gate, base):
    return tabulated(gate * (OUTCOMES == 0) + (1 - gate) * base.pmf(OUTCOMES))


def hurdle_twin(gate, base):
    return tabulated(np.where(OUTCOMES == 0, gate, (1 - gate) * base.pmf(OUTCOMES) / base.sf(0)))


def counts(name, make, log_mass, points, tail_points, scipy, last=None, fixed=()):
    return Case(name, make, log_mass, points, summed(log_mass, last), tail_points, scipy, fixed=(*fixed, -1))


def by_mean(mean, size):
    return stats.nbinom(size, size / (size + mean))


UNIVARIATE = [
    counts(
        "Bernoulli",
        D.Bernoulli,
        lambda p, k: binomial(1, p, k),
        [(0.3, 0), (0.3, 1), (0, 0), (0, 1), (1, 1), (1, 0), (1e-30, 1)],
        [(1e-30, 0)],
        stats.bernoulli,
        last=lambda p: 1,
    ),
    counts(
        "Bernoulli by logits",
        lambda x: D.Bernoulli(logits=x),
        lambda x, k: binomial_by_logit(1, x, k),
        [(0.8, 0), (0, 1), (0, 0), (900, 0), (900, 1), (-900, 1)],
        [(50, 0), (-900, 0)],
        lambda x: stats.bernoulli(special.expit(x)),
        last=lambda x: 1,
    ),
    counts(
        "Binomial",
        D.Binomial,
        binomial,
        [
            *[(12, 0.3, 4), (0, 0.3, 0), (9, 1, 9), (9, 1, 8), (1e6, 0, 0), (1e6, 0, 1), (1, 2**-40, 1)],
            *[(1024, 0.4, 400), (1e4, 0.5, 5e3), (1e8, 0.5, 5e7), (1e9, 2**-30, 1), (1e7, 0.3, 3_002_000)],
        ],
        [(60, 1e-3, 30), (60, 0.999, 2), (1e9, 1e-9, 3)],
        stats.binom,
        last=lambda n, p: n,
        fixed=[0],
    ),
    counts(
        "Binomial by logits",
        lambda n, x: D.Binomial(n, logits=x),
        binomial_by_logit,
        [(12, 0.8, 7), (12, 0, 0), (1, 120, 1), (5, -900, 2), (1e7, 17, 1e7 - 2), (1e5, 900, 5e4), (1e15, 0, 5e14)],
        [(20, 50, 19), (20, -900, 3)],
        lambda n, x: stats.binom(n, special.expit(x)),
        last=lambda n, x: n,
        fixed=[0],
    ),
    counts(
        "Poisson",
        D.Poisson,
        poisson,
        [(3.5, 2), (0, 0), (0, 2), (1e-30, 3), (1e3, 1e3), (1e5, 1e5), (1e8, 1e8), (1e15, 1e15 + 4e7), (2, 1e6)],
        [(1e-3, 30), (900, 3), (1e-25, 0)],
        stats.poisson,
    ),
    counts(
        "Poisson by log rate",
        lambda x: D.Poisson(log_rate=x),
        lambda x, k: poisson(mp.exp(x), k),
        [(1.2, 2), (-900, 0), (-900, 3), (-900, 3000), (13.8, 985_000)],
        [(-900, 2), (7, 1)],
        lambda x: stats.poisson(math.exp(x)),
    ),
    counts(
        "Geometric",
        D.Geometric,
        lambda p, k: mp.log(p) + power_log(k, 1 - p),
        [(0.3, 2), (1, 0), (1, 1), (1e-12, 1e12)],
        [(1e-25, 4), (0.999, 30)],
        lambda p: stats.geom(p, loc=-1),
    ),
    counts(
        "Geometric by logits",
        lambda x: D.Geometric(logits=x),
        lambda x, k: negative_binomial(1, mp.exp(-x), k),
        [(-0.7, 2), (900, 2), (-900, 2)],
        [(-900, 4), (50, 3)],
        lambda x: stats.geom(special.expit(x), loc=-1),
    ),
    counts(
        "NegativeBinomial",
        D.NegativeBinomial,
        lambda size, p, k: negative_binomial(size, p / (1 - p), k),
        [(2.5, 0.6, 3), (5, 0, 0), (5, 0, 1), (1e-20, 0.5, 2), (1e7, 0.5, 1e7)],
        [(2.5, 0.01, 20), (900, 0.9, 2)],
        lambda size, p: stats.nbinom(size, 1 - p),
    ),
    counts(
        "NegativeBinomial by logits",
        lambda size, x: D.NegativeBinomial(size, logits=x),
        lambda size, x, k: negative_binomial(size, mp.exp(x), k),
        [(2.5, 0.4, 3), (1e4, 0, 1e4), (1e6, -12.2060728, 5), (1e16, -35.23192357547063, 7), (3, 900, 2000)],
        [(3, -900, 1), (3, 50, 4)],
        lambda size, x: stats.nbinom(size, special.expit(-x)),
    ),
    counts(
        "NegativeBinomial2",
        D.NegativeBinomial2,
        lambda mean, size, k: negative_binomial(size, mean / size, k),
        [(4.0, 1.5, 3), (0, 2, 0), (0, 2, 1), (5, 1e16, 7), (1e9, 0.01, 3), (1e8, 1e9, 1e8 + 8192)],
        [(0.01, 2, 20), (5, 1e4, 7)],
        by_mean,
    ),
    counts(
        "NegativeBinomial2 by log mean",
        lambda x, size: D.NegativeBinomial2(log_mean=x, concentration=size),
        lambda x, size, k: negative_binomial(size, mp.exp(x) / size, k),
        [(1.4, 0.5, 3), (-900, 2, 3), (900, 2, 3), (14, 30, 1e6)],
        [(-900, 2, 1)],
        lambda x, size: by_mean(math.exp(x), size),
    ),
    counts(
        "BetaBinomial",
        lambda a, b: D.BetaBinomial(a, b, 12),
        lambda a, b, k: dirichlet_multinomial([a, b], [k, 12 - k]),
        [(2.0, 3.5, 4), (1e-8, 1e-8, 0), (1e-8, 1e-8, 5), (1e14, 2e14, 12)],
        [(1, 1e6, 9), (1e6, 1, 2)],
        lambda a, b: tabulated(stats.betabinom(12, a, b).pmf(OUTCOMES)),
        last=lambda a, b: 12,
    ),
    Case(
        "BetaBinomial with a tensor of trials",
        D.BetaBinomial,
        lambda a, b, n, k: dirichlet_multinomial([a, b], [k, n - k]),
        [(0.5, 0.7, 30, 4), (2, 3, 0, 0), (2, 3, 1e9, 4e8), (1e9, 1e9, 1e7, 5_001_000), (2, 3, 1e9, 1e9)],
        scipy=lambda a, b, n: tabulated(stats.betabinom(n, a, b).pmf(OUTCOMES)),
        fixed=(2, -1),
    ),
    counts(
        "Categorical",
        D.Categorical,
        lambda p, k: mp.log(normalised(p)[int(k)]),
        [([1.0, 3.0, 0.5, 2.0], 1), ([0, 1, 2], 0), ([0, 1, 2], 2), ([1e-30, 1], 0)],
        [([1e-25, 1, 1e-25], 0), ([1e-25, 1, 1e-25], 1)],
        lambda p: tabulated(normalised(p)),
        last=lambda p: len(p) - 1,
    ),
    counts(
        "Categorical by logits",
        lambda x: D.Categorical(logits=x),
        lambda x, k: mp.log(softmax(x)[int(k)]),
        [([0.2, -1.0, 0.7], 1), ([900, 0, -900], 2), ([1e6, 1e6 + 1], 0)],
        [([0, -900, -901], 0)],
        lambda x: tabulated(special.softmax(x)),
        last=lambda x: len(x) - 1,
    ),
    Case(
        "OrderedLogistic",
        D.OrderedLogistic,
        ordered_logistic,
        [(0.4, [-1.0, 0.2, 1.5], 1), (900, [-1, 1], 1), (-900, [-1, 1], 2), (3, [0], 0), (0.5, [1, 1 + 2**-20], 1)],
        lambda x, cuts, k: (sigmoid(cuts[int(k)] - x), sigmoid(x - cuts[int(k)])),
        [(900, [-1, 1], 1), (-50, [-1, 1], 0)],
        lambda x, cuts: tabulated(np.diff([0, *special.expit(np.array(cuts) - x), 1])),
        fixed=[-1],
    ),
    Case(
        "OrderedProbit",
        D.OrderedProbit,
        ordered_probit,
        [(0.4, [-1.0, 0.2, 1.5], 1), (60, [-1, 1], 1), (-60, [-1, 1], 2), (3, [0], 0)],
        lambda x, cuts, k: (mp.ncdf(cuts[int(k)] - x), mp.ncdf(x - cuts[int(k)])),
        [(60, [-1, 1], 1), (-9, [-1, 1], 0)],
        lambda x, cuts: tabulated(np.diff([0, *special.ndtr(np.array(cuts) - x), 1])),
        fixed=[-1],
    ),
    Case(
        "BetaNegativeBinomial",
        D.BetaNegativeBinomial,
        beta_negative_binomial,
        [(2.0, 9.5, 4.0, 2), (1e6, 2e6, 3, 1), (0.5, 0.5, 2, 1e6)],
        scipy=lambda a, b, size: tabulated(stats.betanbinom(size, b, a).pmf(OUTCOMES)),
        fixed=[-1],
    ),
]

VECTORS = [
    Case(
        "OneHotCategorical",
        lambda x: D.OneHotCategorical(logits=x),
        lambda x, value: multinomial(softmax(x), value),
        [([0.2, -1.0, 0.7], [0, 1, 0]), ([900, 0], [0, 1])],
        scipy=lambda x: tabulated(special.softmax(x)),
        statistic=lambda draws: draws.argmax(-1),
        fixed=[-1],
    ),
    Case(
        "Multinomial",
        D.Multinomial,
        lambda n, p, value: multinomial(normalised(p), value),
        [
            *[(20, [1.0, 3.0, 0.5, 2.0, 1.5], [2, 9, 0, 5, 4]), (3, [0, 1], [0, 3]), (3, [0, 1], [1, 2])],
            *[(0, [1, 2], [0, 0]), (4, [1], [4]), (7e6, [1, 2, 4], [1_001_000, 2e6, 3_999_000])],
        ],
        scipy=lambda n, p: stats.binom(n, (p[1] + p[4]) / sum(p)),
        statistic=lambda draws: draws[:, 1] + draws[:, 4],
        fixed=(0, -1),
    ),
    Case(
        "Multinomial by logits",
        lambda n, x: D.Multinomial(n, logits=x),
        lambda n, x, value: multinomial(softmax(x), value),
        [(9, [0.2, -1.0, 0.7], [2, 1, 6]), (1e7, [0, -900], [5e6, 5e6]), (1e7, [0, 0.5], [3_775_000, 6_225_000])],
        scipy=lambda n, x: stats.binom(n, special.softmax(x)[2]),
        statistic=lambda draws: draws[:, 2],
        fixed=(0, -1),
    ),
    Case(
        "DirichletMultinomial",
        D.DirichletMultinomial,
        lambda a, n, value: dirichlet_multinomial(a, value),
        [
            *[([0.5, 2.0, 1.5], 20, [3, 0, 17]), ([1e-8, 1e-8], 5, [5, 0]), ([1e14, 3e14], 5, [1, 4])],
            ([2, 3, 0.5], 1e7, [4e6, 6e6, 0]),
        ],
        scipy=lambda a, n: tabulated(stats.betabinom(n, a[0] + a[2], a[1]).pmf(OUTCOMES)),
        statistic=lambda draws: draws[:, 0] + draws[:, 2],
        fixed=(1, -1),
    ),
]


def normal_tails(weights, locs, x):
    return [mp.fdot(normalised(weights), [mp.ncdf(sign * (x - loc)) for loc in locs]) for sign in (1, -1)]


MIXTURES = [
    counts(
        "ZeroInflated Poisson",
        lambda gate, rate: D.ZeroInflated(D.Poisson(rate), gate=gate),
        lambda gate, rate, k: inflated(gate, lambda j: poisson(rate, j), k),
        [(0.3, 2.5, 0), (0.3, 2.5, 4), (0, 2.5, 0), (1, 2.5, 0), (1, 2.5, 1), (0.3, 0, 0), (0.3, 1e7, 1e7)],
        [(0.3, 0.01, 20), (1e-25, 900, 2)],
        lambda gate, rate: inflated_twin(gate, stats.poisson(rate)),
    ),
    counts(
        "ZeroInflated Binomial by logits",
        lambda x, p: D.ZeroInflated(D.Binomial(9, p), gate_logits=x),
        lambda x, p, k: inflated(sigmoid(x), lambda j: binomial(9, p, j), k),
        [(-0.5, 0.4, 3), (-900, 0.4, 0), (40, 0.4, 2), (0.5, 1, 0)],
        [(40, 0.4, 2)],
        lambda x, p: inflated_twin(special.expit(x), stats.binom(9, p)),
        last=lambda x, p: 9,
    ),
    counts(
        "Hurdle Poisson",
        lambda gate, x: D.Hurdle(D.Poisson(log_rate=x), gate=gate),
        lambda gate, x, k: hurdle(gate, lambda j: poisson(mp.exp(x), j), k),
        [(0.3, 0.4, 2), (0.3, 0.4, 0), (0, 0.4, 1), (0.3, -30, 1), (0.3, -900, 2), (0.3, 13.8, 985_000)],
        [(0.3, 0.4, 0), (0.3, -30, 1), (1e-25, 5, 2), (0.3, -900, 2)],
        lambda gate, x: hurdle_twin(gate, stats.poisson(math.exp(x))),
    ),
    counts(
        "Hurdle NegativeBinomial2",
        lambda x, mean, size: D.Hurdle(D.NegativeBinomial2(mean, size), gate_logits=x),
        lambda x, mean, size, k: hurdle(sigmoid(x), lambda j: negative_binomial(size, mean / size, j), k),
        [(-1.0, 3.0, 0.7, 2), (-1, 1e-12, 2, 1), (-1, 1e-9, 1e-9, 3)],
        [(-1, 0.01, 2, 12)],
        lambda x, mean, size: hurdle_twin(special.expit(x), by_mean(mean, size)),
    ),
    counts(
        "Mixture of counts",
        lambda x, rate, p: D.Mixture(D.Categorical(logits=x), [D.Poisson(rate), D.Binomial(4, p)]),
        lambda x, rate, p, k: mixed(softmax(x), [poisson(rate, k), binomial(4, p, k) if k <= 4 else -mp.inf]),
        [([0.3, -0.2], 6.0, 0.3, 2), ([0.3, -0.2], 6, 0.3, 7), ([-900, 0], 6, 0.3, 7)],
        [([0.3, -0.2], 0.1, 0.3, 20)],
        lambda x, rate, p: tabulated(
            special.softmax(x) @ [stats.poisson(rate).pmf(OUTCOMES), stats.binom(4, p).pmf(OUTCOMES)]
        ),
    ),
    Case(
        "MixtureSameFamily",
        lambda weights, locs: D.MixtureSameFamily(D.Categorical(weights), D.Normal(locs, 1.0)),
        lambda weights, locs, x: mixed(normalised(weights), [mp.log(mp.npdf(x - loc)) for loc in locs]),
        [([1.0, 2.0], [-1.0, 2.0], 0.3), ([0, 2], [-1, 2], 0.3), ([1, 2], [-1, 2], 300)],
        normal_tails,
        [([1, 2], [1.5, 2], 60), ([1, 2], [-1, 2], -10)],
        lambda weights, locs: SimpleNamespace(cdf=lambda x: stats.norm.cdf(x[:, None] - locs) @ normalised(weights)),
    ),
]


def truncated(log_base, low, high, k):
    return log_base(k) - mp.log(mp.fsum(mp.exp(log_base(j)) for j in range(low, high + 1))) if k >= low else -mp.inf


def truncated_twin(base, low, high):
    masses = base.pmf(OUTCOMES) * (low <= OUTCOMES) * (high >= OUTCOMES)
    return tabulated(masses / masses.sum())


TRUNCATED = [
    counts(
        "Truncated Poisson",
        lambda rate: D.Truncated(D.Poisson(rate), 2, 9),
        lambda rate, k: truncated(lambda j: poisson(rate, j), 2, 9, k),
        [(4.0, 3), (4, 2), (4, 9), (1e-20, 3), (900, 8)],
        [(1e-3, 7), (900, 3)],
        lambda rate: truncated_twin(stats.poisson(rate), 2, 9),
        last=lambda rate: 9,
    ),
]

CASES = [*UNIVARIATE, *VECTORS, *MIXTURES, *TRUNCATED]
BY_NAME = {case.name: case for case in CASES}

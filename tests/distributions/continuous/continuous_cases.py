"""The continuous families, each with its textbook formulas in mpmath, hard points, and SciPy's twin."""

import math

import mpmath as mp
import torch
from scipy import stats

from cobnut import distributions as D
from tests.distributions.harness import Case


def power_log(exponent, x):
    return exponent * mp.log(x) if exponent else 0


def normal(loc, scale, x):
    return -(((x - loc) / scale) ** 2) / 2 - mp.log(scale * mp.sqrt(2 * mp.pi))


def normal_tails(loc, scale, x):
    return mp.ncdf((x - loc) / scale), mp.ncdf((loc - x) / scale)


def gamma(a, rate, x):
    return a * mp.log(rate) + power_log(a - 1, x) - rate * x - mp.loggamma(a)


def gamma_tails(a, rate, x):
    if rate * x < a:
        lower = mp.gammainc(a, 0, rate * x, regularized=True)
        return lower, 1 - lower
    upper = mp.gammainc(a, rate * x, regularized=True)
    return 1 - upper, upper


def dirichlet(a, x):
    return mp.loggamma(sum(a)) + sum(power_log(p - 1, q) - mp.loggamma(p) for p, q in zip(a, x, strict=True))


def beta_tails(a, b, x, rest):
    if x * b < rest * a:
        lower = mp.betainc(a, b, 0, x, regularized=True)
        return lower, 1 - lower
    upper = mp.betainc(b, a, 0, rest, regularized=True)
    return 1 - upper, upper


def student(df, loc, scale, x):
    height = mp.loggamma((df + 1) / 2) - mp.loggamma(df / 2) - mp.log(scale * mp.sqrt(df * mp.pi))
    return height - (df + 1) / 2 * mp.log1p(((x - loc) / scale) ** 2 / df)


def folded_student_tails(df, scale, x):
    square = (x / scale) ** 2
    return beta_tails(mp.mpf(0.5), df / 2, square / (df + square), df / (df + square))


def unfolded(tails, z):
    return (tails[1] / 2, 1 - tails[1] / 2)[:: 1 if z < 0 else -1]


def student_tails(df, loc, scale, x):
    return unfolded(folded_student_tails(df, scale, x - loc), x - loc)


def by_hazard(hazard):
    return -mp.expm1(-hazard), mp.exp(-hazard)


def logistic_tails(z):
    return 1 / (1 + mp.exp(-z)), 1 / (1 + mp.exp(z))


def pareto_hazard(loc, scale, shape, x):
    return mp.log1p(shape * (x - loc) / scale) / shape if shape else (x - loc) / scale


def fisher(m, n, x):
    return dirichlet([m / 2, n / 2], [m * x / (m * x + n), n / (m * x + n)]) + mp.log(m * n / (m * x + n) ** 2)


def tilted(logit, x):
    return logit * x + mp.log(logit / mp.expm1(logit)) if logit else 0


def tilted_tails(logit, x):
    if not logit:
        return x, 1 - x
    return mp.expm1(logit * x) / mp.expm1(logit), mp.expm1(-logit * (1 - x)) / mp.expm1(-logit)


def concrete(heat, logits, x):
    total = sum(mp.exp(p) * q**-heat for p, q in zip(logits, x, strict=True))
    terms = sum(p - (heat + 1) * mp.log(q) - mp.log(total) for p, q in zip(logits, x, strict=True))
    return terms + mp.loggamma(len(x)) + (len(x) - 1) * mp.log(heat)


def logistic_normal(loc, scale, x):
    free = [mp.log(x[k] / sum(x[k + 1 :]) * (len(loc) - k)) for k in range(len(loc))]
    return sum(map(normal, loc, scale, free)) - sum(map(mp.log, x))


def owen(h, a):
    """Owen's T function, by its power series (Owen, 1956) and his reflection in a."""
    if abs(a) > 1:
        p, q = mp.ncdf(abs(h)), mp.ncdf(abs(a * h))
        return mp.sign(a) * ((p + q) / 2 - p * q) - owen(a * h, 1 / a)
    total, partial, term, power = 0, 0, mp.exp(-h * h / 2), a
    for j in range(int(h * h) + 200):
        partial, term = partial + term, term * h * h / (2 * j + 2)
        total, power = total + (1 - partial) * power / (2 * j + 1), -power * a * a
    return (mp.atan(a) - total) / (2 * mp.pi)


def skew_tails(loc, scale, alpha, x):
    with mp.workdps(300):
        z = (x - loc) / scale
        skew = 2 * owen(z, alpha)
        return mp.ncdf(z) - skew, mp.ncdf(-z) + skew


def symmetric(rows):
    return (mp.matrix(rows) + mp.matrix(rows).T) / 2


def multinormal(loc, covariance, x):
    gap = mp.matrix(x) - mp.matrix(loc)
    return -((gap.T * covariance**-1 * gap)[0] + mp.log(mp.det(2 * mp.pi * covariance))) / 2


def multistudent(df, loc, scale, x):
    gap, size = mp.matrix(x) - mp.matrix(loc), len(x)
    height = mp.loggamma((df + size) / 2) - mp.loggamma(df / 2) - mp.log(mp.det(df * mp.pi * scale)) / 2
    return height - (df + size) / 2 * mp.log1p((gap.T * scale**-1 * gap)[0] / df)


def wishart(df, covariance, x):
    scale, x, size = symmetric(covariance), symmetric(x), len(x)
    ratio = scale**-1 * x
    constant = size * (size - 1) / 4 * mp.log(mp.pi) + sum(mp.loggamma((df - k) / 2) for k in range(size))
    trace = sum(ratio[k, k] for k in range(size))
    return ((df - size - 1) * mp.log(mp.det(x)) - trace - df * mp.log(mp.det(2 * scale))) / 2 - constant


def inverse_wishart(df, covariance, x):
    inverses = [(symmetric(each) ** -1).tolist() for each in (covariance, x)]
    return wishart(df, *inverses) - (len(x) + 1) * mp.log(mp.det(symmetric(x)))


def ex_gaussian(loc, scale, rate, x):
    return mp.log(rate * mp.ncdf((x - loc) / scale - rate * scale)) + rate * (loc - x) + (rate * scale) ** 2 / 2


def ex_gaussian_tails(loc, scale, rate, x):
    excess, (below, above) = mp.exp(ex_gaussian(loc, scale, rate, x)) / rate, normal_tails(loc, scale, x)
    return below - excess, above + excess


def asymmetric_laplace(loc, scale, q, x):
    return mp.log(q * (1 - q) / scale) - (x - loc) / scale * (q - (x < loc))


def asymmetric_laplace_tails(loc, scale, q, x):
    smaller = mp.exp(asymmetric_laplace(loc, scale, q, x)) * scale / (1 - q if x < loc else q)
    return (smaller, 1 - smaller)[:: 1 if x < loc else -1]


def lower(rows):
    return mp.matrix([[each if j <= i else 0 for j, each in enumerate(row)] for i, row in enumerate(rows)])


def sum_of_two(loc, covariance):
    return stats.norm(sum(loc), math.sqrt(sum(map(sum, covariance))))


COVARIANCE, FACTOR = [[2.0, 0.5], [0.5, 1.0]], [[1.5, 0.0], [-0.5, 0.75]]

# fmt: off
UNIVARIATE = [
    Case(
        "Beta", D.Beta, lambda a, b, x: dirichlet([a, b], [x, 1 - x]),
        [(2.5, 1.5, 0.3), (1e7, 3e7, 0.2501), (1e12, 1e12, 0.5), (2, 1e9, 1e-9), (1e6, 3, 0.999999), (1e-6, 1e-5, 0.5),
         (40, 50, 1e-30), (2, 3, 0), (0.5, 3, 0), (20, 30, 1), (10, 10, 0.52)],
        lambda a, b, x: beta_tails(a, b, x, 1 - x), [(2, 3, 1e-30), (3, 400, 0.999), (0.01, 0.02, 0.5)], stats.beta,
    ),
    Case(
        "Cauchy", D.Cauchy, lambda loc, scale, x: student(1, loc, scale, x),
        [(0.5, 2, -1), (0, 1, 1e30), (1, 1e-20, 1)],
        lambda loc, scale, x: (mp.atan2(scale, loc - x) / mp.pi, mp.atan2(scale, x - loc) / mp.pi),
        [(0, 1, -1e15), (0, 1, 1e6), (1, 2, 1)], stats.cauchy,
    ),
    Case(
        "Chi2", D.Chi2, lambda df, x: gamma(df / 2, mp.mpf(0.5), x), [(3, 2.5), (1e8, 1.0001e8)],
        lambda df, x: gamma_tails(df / 2, 0.5, x), [(4, 5000)], stats.chi2,
    ),
    Case(
        "ContinuousBernoulli", lambda logits: D.ContinuousBernoulli(logits=logits), tilted,
        [(-1.5, 0.25), (0, 0.3), (0.004, 0.9), (0.06, 0), (500, 1), (-1e6, 1e-6)],
        tilted_tails, [(0, 0.25), (300, 0.5), (-300, 0.5), (2, 1e-20), (-2, 0.999999)],
        lambda logit: stats.truncexpon(-logit, scale=-1 / logit),
    ),
    Case(
        "ContinuousBernoulli by probs", D.ContinuousBernoulli, lambda p, x: tilted(mp.log(p / (1 - p)), x),
        [(0.75, 0.25), (1e-20, 0.5), (0.5, 0.1)], statistic=lambda x: 1 - x,
        scipy=lambda p: stats.truncexpon(math.log(p / (1 - p)), scale=1 / math.log(p / (1 - p))),
    ),
    Case(
        "Exponential", D.Exponential, lambda rate, x: gamma(1, rate, x), [(1.5, 0.5), (2, 0), (1e-20, 1e25)],
        lambda rate, x: by_hazard(rate * x), [(1e-30, 1e-30), (2, 1e-7), (3, 10), (3, 1e4)],
        lambda rate: stats.expon(scale=1 / rate),
    ),
    Case(
        "FisherSnedecor", D.FisherSnedecor, fisher, [(5, 7, 1.5), (1e7, 2e7, 1.0005), (3, 1e12, 2), (4, 6, 1e30)],
        lambda m, n, x: beta_tails(m / 2, n / 2, m * x / (m * x + n), n / (m * x + n)), [(4, 6, 1e20), (4, 6, 1e-20)],
        stats.f,
    ),
    Case(
        "Gamma", D.Gamma, gamma,
        [(2.5, 1.5, 2), (1e7, 1, 1e7), (1e7, 3.3, 3031000), (1e15, 1, 1e15 + 3e7), (1e-3, 1e-3, 1e-37), (1e-20, 1, 1),
         (20, 1e-20, 1e-30), (100, 1, 103), (100, 1, 104), (9, 2, 1e5), (2, 1, 0), (20, 1, 0), (0.5, 1, 0)],
        gamma_tails, [(3, 2, 1e-30), (3, 2, 1e4), (500, 2, 240), (1e-3, 1, 0.5)],
        lambda a, rate: stats.gamma(a, scale=1 / rate),
    ),
    Case(
        "GeneralizedPareto", D.GeneralizedPareto,
        lambda loc, scale, shape, x: -(1 + shape) * pareto_hazard(loc, scale, shape, x) - mp.log(scale),
        [(0.5, 2, 0.25, 3), (0, 1, 0, 2), (0, 1, 1e-9, 2), (0, 1, 0.004, 2), (0, 2, -0.25, 7.9), (1, 2, 0.5, 1)],
        lambda *point: by_hazard(pareto_hazard(*point)), [(0, 1, 0, 900), (0, 1, 0.5, 1e-20), (0, 2, -0.25, 7.9)],
        lambda loc, scale, shape: stats.genpareto(shape, loc, scale),
    ),
    Case(
        "Gumbel", D.Gumbel, lambda loc, scale, x: (loc - x) / scale - mp.exp((loc - x) / scale) - mp.log(scale),
        [(0.5, 2, 1), (0, 1, -30), (0, 1, 1e4)],
        lambda loc, scale, x: by_hazard(mp.exp((loc - x) / scale))[::-1], [(0, 1, -10), (0, 1, 25), (0, 1, 2000)],
        stats.gumbel_r,
    ),
    Case(
        "HalfCauchy", D.HalfCauchy, lambda scale, x: student(1, 0, scale, x) + mp.log(2), [(2, 1.5), (2, 0), (1, 1e25)],
        lambda scale, x: (2 * mp.atan2(x, scale) / mp.pi, 2 * mp.atan2(scale, x) / mp.pi), [(2, 1e-25), (2, 1e15)],
        lambda scale: stats.halfcauchy(0, scale),
    ),
    Case(
        "HalfNormal", D.HalfNormal, lambda scale, x: normal(0, scale, x) + mp.log(2),
        [(2, 1.5), (2, 0), (1e-25, 1e-25)],
        lambda scale, x: (mp.erf(x / scale / mp.sqrt(2)), mp.erfc(x / scale / mp.sqrt(2))),
        [(2, 1e-25), (2, 500), (1, 5)],
        lambda scale: stats.halfnorm(0, scale),
    ),
    Case(
        "HalfStudentT", D.HalfStudentT, lambda df, scale, x: student(df, 0, scale, x) + mp.log(2),
        [(3, 2, 1.5), (1e9, 1, 2), (4, 2, 0)], folded_student_tails, [(3, 2, 1e-20), (3, 2, 1e20)],
        lambda df, scale: stats.f(1, df, scale=scale**2), torch.square,
    ),
    Case(
        "InverseGamma", D.InverseGamma, lambda a, rate, x: gamma(a, rate, 1 / x) - 2 * mp.log(x),
        [(3, 2, 0.75), (1e7, 2e7, 2.001), (1e-3, 1e-3, 1e30)],
        lambda a, rate, x: gamma_tails(a, rate, 1 / x)[::-1], [(3, 2, 1e-4), (3, 2, 1e15)],
        lambda a, rate: stats.invgamma(a, scale=rate),
    ),
    Case(
        "Kumaraswamy", D.Kumaraswamy, lambda a, b, x: mp.log(a * b) + power_log(a - 1, x) + power_log(b - 1, 1 - x**a),
        [(2, 3, 0.4), (2, 1e9, 3e-5), (1e6, 2, 0.999999), (1e-6, 2, 0.5), (2, 3, 0), (2, 3, 1)],
        lambda a, b, x: by_hazard(-b * mp.log1p(-(x**a))), [(50, 3, 1e-10), (2, 300, 0.999)],
        lambda a, b: stats.beta(1, b), torch.square,
    ),
    Case(
        "Laplace", D.Laplace, lambda loc, scale, x: -abs(x - loc) / scale - mp.log(2 * scale),
        [(0.5, 2, -1), (0, 1, 1e9)],
        lambda loc, scale, x: unfolded(by_hazard(abs(x - loc) / scale), x - loc),
        [(0, 1, -5000), (0, 1, 30), (1, 2, 1)],
        stats.laplace,
    ),
    Case(
        "LogNormal", D.LogNormal, lambda loc, scale, x: normal(loc, scale, mp.log(x)) - mp.log(x),
        [(0.5, 0.75, 2), (10, 1e-3, 22050), (0, 1, 1e-30)],
        lambda loc, scale, x: normal_tails(loc, scale, mp.log(x)), [(0, 1, 1e-30), (0, 1, 1e30)],
        lambda loc, scale: stats.lognorm(scale, scale=math.exp(loc)),
    ),
    Case(
        "Logistic", D.Logistic, lambda loc, scale, x: mp.log(mp.fprod(logistic_tails((x - loc) / scale)) / scale),
        [(0.5, 2, -1), (1, 2, 1), (0, 1, -1e4), (0, 1, 1e4)],
        lambda loc, scale, x: logistic_tails((x - loc) / scale), [(0, 1, -1e4), (0, 1, 40), (1, 2, 1)], stats.logistic,
    ),
    Case(
        "Normal", D.Normal, normal, [(0.5, 2, -1), (0, 1e-25, 2e-25), (0, 1e25, 2e25)],
        normal_tails, [(0, 1, -1e6), (0, 1, 40), (0, 1, -8), (1, 2, 1)], stats.norm,
    ),
    Case(
        "Pareto", D.Pareto, lambda scale, a, x: mp.log(a / x) + a * mp.log(scale / x),
        [(1.5, 3, 2), (2, 3, 2), (3, 1e6, 3.000003), (1e-20, 2, 1e30)],
        lambda scale, a, x: by_hazard(a * mp.log(x / scale)), [(3, 2, 3.000001), (1, 50, 1e30)],
        lambda scale, a: stats.pareto(a, scale=scale),
    ),
    Case(
        "RelaxedBernoulli", lambda heat, logits: D.RelaxedBernoulli(heat, logits=logits),
        lambda heat, logit, x: concrete(heat, [logit, 0], [x, 1 - x]),
        [(0.75, 0.5, 0.3), (0.1, 200, 0.5), (2, -1, 1e-30)],
        lambda heat, logit, x: logistic_tails(heat * mp.log(x / (1 - x)) - logit), [(2, 0, 1e-30), (1, -900, 0.5)],
        lambda heat, logit: stats.logistic(logit / heat, 1 / heat), torch.logit,
    ),
    Case(
        "SkewNormal", D.SkewNormal,
        lambda loc, scale, alpha, x: normal(loc, scale, x) + mp.log(2 * mp.ncdf(alpha * (x - loc) / scale)),
        [(0.5, 2, 3, 1), (0, 1, 50, -10), (0, 1, 0, 1), (1, 2, -4, 1)], skew_tails,
        [(0, 1, 3, -6), (0, 1, 0.75, 9), (0, 1, -0.5, 15), (0, 1, -0.5, -2), (0, 1, 0, 1), (1, 2, 2, 1),
         (0, 1, 1e4, 1e-4),
         (0, 1, 1e4, -1e-4), (0, 1, -2, -0.5)],
        lambda loc, scale, alpha: stats.skewnorm(alpha, loc, scale),
    ),
    Case(
        "StudentT", D.StudentT, student,
        [(3.5, 0.5, 2, -1), (1e7, 0, 1, 0), (1e15, 0, 1, 3), (1e-5, 0, 1, 2), (2, 0, 1, 1e30), (30, 0, 1, 1)],
        student_tails, [(3, 0, 1, -1e20), (300, 0, 1, 60), (4, 1, 2, 1), (4, 0, 1, 1e-6), (0.1, 0, 1, 5)], stats.t,
    ),
    Case(
        "Uniform", D.Uniform, lambda low, high, x: -mp.log(high - low), [(-1, 2, 0.5), (0, 2, 0), (0, 2, 2)],
        lambda low, high, x: ((x - low) / (high - low), (high - x) / (high - low)), [(0, 3, 1e-20), (-3, 0, -1e-20)],
        lambda low, high: stats.uniform(low, high - low),
    ),
    Case(
        "VonMises", D.VonMises, lambda loc, k, x: k * mp.cos(x - loc) - mp.log(2 * mp.pi * mp.besseli(0, k)),
        [(0.5, 2, -1), (0, 1e-10, 1), (0, 3.75, 1), (0, 450, 0.05), (0, 550, 0.05), (0, 1e12, 1e-6)],
        scipy=lambda loc, k: stats.vonmises(k), statistic=lambda x: (x - 0.5 + math.pi) % (2 * math.pi) - math.pi,
    ),
    Case(
        "Weibull", D.Weibull, lambda scale, k, x: mp.log(k / x) + k * mp.log(x / scale) - (x / scale) ** k,
        [(2, 1.5, 1), (100, 1e4, 100.01), (1, 0.01, 1e-30)],
        lambda scale, k, x: by_hazard((x / scale) ** k), [(1, 50, 1e-10), (1, 2, 300), (1, 2, 1e-5)],
        lambda scale, k: stats.weibull_min(k, scale=scale),
    ),
    Case(
        "Frechet", D.Frechet, lambda scale, k, x: mp.log(k / x) - k * mp.log(x / scale) - (scale / x) ** k,
        [(2, 3.5, 1.5), (1, 0.01, 1e30)], lambda scale, k, x: by_hazard((scale / x) ** k)[::-1],
        [(1, 50, 1e10), (1, 2, 2**-8)], lambda scale, k: stats.invweibull(k, scale=scale),
    ),
    Case(
        "LogLogistic", D.LogLogistic,
        lambda scale, k, x: mp.log(k / x) + k * mp.log(x / scale) - 2 * mp.log1p((x / scale) ** k),
        [(2, 3.5, 1), (1, 50, 1e10)], lambda scale, k, x: logistic_tails(k * mp.log(x / scale)),
        [(1, 50, 1e-10), (1, 2, 1e20)], lambda scale, k: stats.fisk(k, scale=scale),
    ),
    Case(
        "ExGaussian", D.ExGaussian, ex_gaussian, [(0.5, 2, 1.5, 1), (0, 1, 1e4, 1), (0, 1, 2, -40), (0, 1e-4, 1, 50)],
        ex_gaussian_tails, [(0, 1, 2, -30), (0, 1, 2, 300)],
        lambda loc, scale, rate: stats.exponnorm(1 / (scale * rate), loc, scale),
    ),
    Case(
        "AsymmetricLaplace", D.AsymmetricLaplace, asymmetric_laplace, [(0.5, 2, 0.25, 1), (0, 1, 2**-20, -3)],
        asymmetric_laplace_tails, [(0, 1, 0.25, -900), (0, 1, 0.25, 900)],
        lambda loc, scale, q: stats.laplace_asymmetric((q / (1 - q)) ** 0.5, loc, scale / (q * (1 - q)) ** 0.5),
    ),
]

VECTORS = [
    Case(
        "Dirichlet", D.Dirichlet, dirichlet,
        [([2, 0.75, 3], [0.25, 0.125, 0.625]), ([1e7, 1e7, 2e7], [0.25, 0.25 + 2**-13, 0.5 - 2**-13]),
         ([1e-6, 1e-5, 1e9], [2**-20, 2**-20, 1 - 2**-19]), ([2, 30, 3], [0.5, 0, 0.5])],
        scipy=lambda a: stats.beta(a[1], sum(a) - a[1]), statistic=lambda x: x[:, 1],
    ),
    Case(
        "LogisticNormal", D.LogisticNormal, logistic_normal,
        [([0.5, -1], [1, 0.5], [0.25, 0.125, 0.625]), ([0, 0], [9, 9], [1, 1e-20, 1e-25])],
        scipy=lambda loc, scale: stats.norm(loc[1], scale[1]), statistic=lambda x: (x[:, 1] / x[:, 2]).log(),
    ),
    Case(
        "RelaxedOneHotCategorical", lambda heat, logits: D.RelaxedOneHotCategorical(heat, logits=logits), concrete,
        [(0.75, [0.5, -1, 0], [0.25, 0.125, 0.625]), (0.1, [50, 0, -50], [1, 1e-20, 1e-25])],
        scipy=lambda heat, logits: stats.logistic((logits[0] - logits[1]) / heat, 1 / heat),
        statistic=lambda x: (x[:, 0] / x[:, 1]).log(),
    ),
]

FACTORISED = [
    Case(
        "MultivariateNormal by its factor", lambda loc, factor: D.MultivariateNormal(loc, scale_tril=factor.tril()),
        lambda loc, factor, x: multinormal(loc, lower(factor) * lower(factor).T, x), [([0.5, -1], FACTOR, [1, 0.25])],
        scipy=lambda loc, factor: stats.norm(sum(loc), 1.25), statistic=lambda x: x.sum(-1),
    ),
    Case(
        "MultivariateNormal", D.MultivariateNormal, lambda loc, matrix, x: multinormal(loc, symmetric(matrix), x),
        [([0.5, -1], COVARIANCE, [1, 0.25])], scipy=sum_of_two, statistic=lambda x: x.sum(-1),
    ),
    Case(
        "MultivariateNormal by its precision", lambda loc, matrix: D.MultivariateNormal(loc, precision_matrix=matrix),
        lambda loc, matrix, x: multinormal(loc, symmetric(matrix) ** -1, x), [([0.5, -1], COVARIANCE, [1, 0.25])],
        scipy=lambda loc, matrix: sum_of_two(loc, (mp.matrix(matrix) ** -1).tolist()), statistic=lambda x: x.sum(-1),
    ),
    Case(
        "LowRankMultivariateNormal", D.LowRankMultivariateNormal,
        lambda loc, w, diagonal, x: multinormal(loc, mp.matrix(w) * mp.matrix(w).T + mp.diag(diagonal), x),
        [([0.5, -1], [[1], [0.5]], [0.5, 2], [1, 0.25]), ([0, 0], [[1], [2]], [1e-6, 1e-6], [1, 2.001])],
        scipy=lambda loc, w, diagonal: stats.norm(sum(loc), math.hypot(1.5, sum(diagonal) ** 0.5)),
        statistic=lambda x: x.sum(-1),
    ),
    Case(
        "MultivariateStudentT", D.MultivariateStudentT,
        lambda df, loc, matrix, x: multistudent(df, loc, symmetric(matrix), x),
        [(3.5, [0.5, -1], COVARIANCE, [1, 0.25]), (1e7, [0, 0], COVARIANCE, [0, 0]), (1e15, [0, 0], COVARIANCE, [3, 1]),
         (1e-5, [0, 0], COVARIANCE, [2, 1]), (2, [0, 0], COVARIANCE, [1e30, -1e29]), (30, [1], [[4]], [2]),
         (1e12, [0, 0], COVARIANCE, [1e7, 1])],
        scipy=lambda df, loc, matrix: stats.t(df, sum(loc), 2), statistic=lambda x: x.sum(-1),
    ),
    Case(
        "Wishart", D.Wishart, wishart,
        [(3.5, COVARIANCE, [[5, 1], [1, 2]]), (1e7, COVARIANCE, [[2.001e7, 5e6], [5e6, 1e7]])],
        scipy=lambda df, matrix: stats.chi2(df, scale=sum(map(sum, matrix))), statistic=lambda x: x.sum((1, 2)),
    ),
    Case(
        "InverseWishart", D.InverseWishart, inverse_wishart, [(6.5, COVARIANCE, [[5, 1], [1, 2]])],
        scipy=lambda df, matrix: stats.invgamma((df - 1) / 2, scale=sum(map(sum, matrix)) / 2),
        statistic=lambda x: x.sum((1, 2)),
    ),
]
# fmt: on

CASES = [*UNIVARIATE, *VECTORS, *FACTORISED]

"""Stan's distributions of classes, vectors and matrices, and its generalised linear models."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cobnut import distributions as D
from cobnut._stan.dataflow import ops
from cobnut._stan.dataflow.boxes import Array, number
from cobnut._stan.dataflow.ops import Op
from cobnut._stan.functions.algebra import PRODUCT, TIMES_VECTOR
from cobnut._stan.functions.constraints import check_covariance, check_shaped
from cobnut._stan.functions.containers import indexed, log_softmax, softmax
from cobnut._stan.functions.families import FAMILIES
from cobnut._stan.functions.scalars import LOG, LOG_SUM_EXP
from cobnut._stan.functions.use import FINITE, NOT_NEGATIVE, ONE, POSITIVE, Builtin, Use, table
from cobnut.distributions._multivariate.covariance import cholesky


def _diagonal(x: Tensor) -> Tensor:
    return x.diagonal(dim1=-2, dim2=-1)


def _positive(x: Tensor) -> Tensor:
    """For a sampler, which may raise at an argument that has failed its check or is masked."""
    return torch.where((x > 0) & x.isfinite(), x, 1.0)


def _check_class(use: Use, outcome: Array, count: int) -> None:
    use.at_most("the outcome", outcome, ONE, f"from 1 to {count}", is_lower=True)
    use.at_most("the outcome", outcome, number(count), f"from 1 to {count}")


def _same_rows(use: Use, *pairs: tuple[Array, int]) -> None:
    """Each array is given with its core's rank. Those that hold several cores must hold equally many."""
    if len({each.shape[1] for each, rank in pairs if each.ndim > rank + 1}) > 1:
        raise use.mismatch(*(each.shape[1:] for each, _ in pairs))


def _categorical(use: Use, outcome: Array, chances: Array) -> Array:
    check_shaped(use, "the probability vector", chances, "simplex")
    _check_class(use, outcome, chances.shape[1])
    return use.total(use(LOG, indexed(use, chances, outcome)))


def _categorical_logit(use: Use, outcome: Array, logits: Array) -> Array:
    _check_class(use, outcome, logits.shape[1])
    return use.total(use(ops.SUBTRACT, indexed(use, logits, outcome), use(LOG_SUM_EXP, logits)))


def draw_class(chances: Tensor) -> Tensor:
    totals = chances.cumsum(-1)
    return (totals[..., :-1] <= torch.rand_like(totals[..., :1]) * totals[..., -1:]).sum(-1) + 1


_CLASS = Op(draw_class, "(n)->()", is_random=True)


def _categorical_rng(use: Use, chances: Array) -> Array:
    chances = softmax(use, chances) if "logit" in use.name else chances
    check_shaped(use, "the probability vector", chances, "simplex")
    return use(_CLASS, chances)


def _ordinal(family: Any, latent: Callable[[Tensor], Tensor]) -> tuple[Builtin, Builtin]:
    def log_mass(y: Tensor, predictor: Tensor, cuts: Tensor) -> Tensor:
        return family(predictor, cuts).log_prob((y - 1).clamp(0, cuts.shape[-1]))

    mass = Op(log_mass, "(),(),(n)->()")
    draw = Op(lambda eta, cuts: (cuts < (eta + latent(eta)).unsqueeze(-1)).sum(-1) + 1, "(),(n)->()", is_random=True)

    def check(use: Use, predictor: Array, cuts: Array) -> None:
        use.within("the predictor", predictor, FINITE)
        check_shaped(use, "the vector of cut points", cuts, "ordered")

    def density(use: Use, y: Array, predictor: Array, cuts: Array) -> Array:
        _same_rows(use, (y, 0), (predictor, 0), (cuts, 1))
        check(use, predictor, cuts)
        _check_class(use, y, cuts.shape[-1] + 1)
        return use.total(use(mass, y, predictor, cuts)) if cuts.size else number(0)

    def rng(use: Use, predictor: Array, cuts: Array) -> Array:
        check(use, predictor, cuts)
        return use(draw, predictor, cuts)

    return density, rng


_ordered_logistic, _ordered_logistic_rng = _ordinal(D.OrderedLogistic, lambda like: torch.rand_like(like).logit())
_ordered_probit, _ordered_probit_rng = _ordinal(D.OrderedProbit, torch.randn_like)

_ARRANGEMENTS = Op(lambda n: (n.sum(-1) + 1).lgamma() - (n + 1).lgamma().sum(-1), "(n)->()", padding=(0,))
_TIMES_LOG = Op(torch.xlogy)
_COUNTS = Op(
    lambda p, n: D.Multinomial(n.clamp(min=0), p.nan_to_num(1.0).clamp(1e-300, 1)).sample(),
    "(n),()->(n)",
    is_random=True,
)
_SHARES = Op(lambda alpha: D.Dirichlet(_positive(alpha)).sample(), "(n)->(n)", is_random=True)
DIRICHLET = Op(lambda x, alpha: D.Dirichlet(alpha).log_prob(x), "(n),(n)->()")
_POLYA = Op(lambda n, alpha: D.DirichletMultinomial(alpha, n.sum(-1)).log_prob(n), "(n),(n)->()")


def _multinomial(use: Use, counts: Array, theta: Array) -> Array:
    use.within("the outcome", counts, NOT_NEGATIVE)
    if use.name.startswith("dirichlet"):
        use.within("alpha", theta, POSITIVE)
        return use(_POLYA, counts, theta)
    if "logit" in use.name:
        terms = use.elementwise(ops.MULTIPLY, counts, log_softmax(use, theta))
    else:
        check_shaped(use, "the probability vector", theta, "simplex")
        terms = use.elementwise(_TIMES_LOG, counts, theta)
    return use(ops.ADD, use.total(terms), use(_ARRANGEMENTS, counts))


def _multinomial_rng(use: Use, theta: Array, trials: Array) -> Array:
    use.within("the number of trials", trials, NOT_NEGATIVE)
    theta = _dirichlet_rng(use, theta) if use.name.startswith("dirichlet") else theta
    theta = softmax(use, theta) if "logit" in use.name else theta
    check_shaped(use, "the probability vector", theta, "simplex")
    return use(_COUNTS, theta, trials)


def _dirichlet(use: Use, x: Array, alpha: Array) -> Array:
    _same_rows(use, (x, 1), (alpha, 1))
    use.within("alpha", alpha, POSITIVE)
    check_shaped(use, "the outcome", x, "simplex")
    return use.total(use(DIRICHLET, x, alpha))


def _dirichlet_rng(use: Use, alpha: Array) -> Array:
    use.within("alpha", alpha, POSITIVE)
    return use(_SHARES, alpha)


def _check_matrix(use: Use, matrix: Array, argument: str) -> None:
    if argument == "scale_tril":
        check_shaped(use, "the Cholesky factor", matrix, "cholesky_factor_cov")
    else:
        check_covariance(use, "the matrix", matrix)


NORMALS: dict[Op, Callable[..., Any]] = {}
"""The densities of vectors that may serve as priors, with what makes each one's distribution."""


def _elliptical(name: str, family: Any, argument: str) -> list[tuple[str, Builtin]]:
    """Its parameters are any degrees of freedom, the location and one matrix."""
    first = "()," * (family is D.MultivariateStudentT)

    def make(*args: Tensor) -> Any:
        return family(*args[:-1], **{argument: args[-1]})

    density = Op(lambda y, *args: make(*args).log_prob(y), f"(n),{first}(n),(n,n)->()")
    draw = Op(
        lambda *args: make(*map(_positive, args[:-2]), *args[-2:]).sample(), f"{first}(n),(n,n)->(n)", is_random=True
    )
    NORMALS[density] = make

    def check(use: Use, *args: Array) -> None:
        for freedom in args[:-2]:
            use.within("the degrees of freedom", freedom, POSITIVE)
        use.within("the location", args[-2], FINITE)
        _check_matrix(use, args[-1], argument)

    def log_density(use: Use, y: Array, *args: Array) -> Array:
        _same_rows(use, (y, 1), (args[-2], 1))
        use.within("the outcome", y, FINITE)
        check(use, *args)
        return use.total(use(density, y, *args)) if y.size else number(0)

    def rng(use: Use, *args: Array) -> Array:
        check(use, *args)
        return use(draw, *args)

    return [(f"{name}_lpdf", log_density), (f"{name}_rng", rng)]


def _multi_gp(argument: str) -> Builtin:
    def log_density(y: Tensor, matrix: Tensor, weights: Tensor) -> Tensor:
        covariance: dict[str, Any] = {argument: matrix.unsqueeze(-3)}
        normal = D.MultivariateNormal(y.new_zeros(y.shape[-1]), **covariance)
        return (normal.log_prob(y * weights.sqrt().unsqueeze(-1)) + y.shape[-1] / 2 * weights.log()).sum(-1)

    op = Op(log_density, "(m,n),(n,n),(m)->()")

    def builtin(use: Use, y: Array, matrix: Array, weights: Array) -> Array:
        _check_matrix(use, matrix, argument)
        use.within("the weight", weights, POSITIVE)
        return use(op, y, matrix, weights)

    return builtin


def _wishart(name: str, family: Any, argument: str) -> list[tuple[str, Builtin]]:
    is_factor = argument == "scale_tril"

    def log_density(x: Tensor, freedom: Tensor, scale: Tensor) -> Tensor:
        density: Tensor = family(freedom, **{argument: scale}).log_prob(x @ x.mT if is_factor else x)
        powers = torch.arange(x.shape[-1], 0, -1, dtype=x.dtype, device=x.device)
        return density + (math.log(2) + powers * _diagonal(x).log()).sum(-1) if is_factor else density

    def sample(freedom: Tensor, scale: Tensor) -> Tensor:
        least = scale.shape[-1] - 1
        draws: Tensor = family(least + _positive(freedom - least), **{argument: scale}).sample()
        return cholesky(draws) if is_factor else draws

    density, draw = Op(log_density, "(n,n),(),(n,n)->()"), Op(sample, "(),(n,n)->(n,n)", is_random=True)

    def builtin(use: Use, *args: Array) -> Array:
        least = args[-1].shape[1] - 1
        use.require(use(ops.LESS, number(least), args[-2]), "the degrees of freedom", f"above {least}", args[-2])
        for matrix in (*args[:-2], args[-1]):
            _check_matrix(use, matrix, argument)
        return use(density if args[2:] else draw, *args)

    return [(f"{name}_lpdf {name}_rng", builtin)]


def _lkj(name: str, family: Any, kind: str) -> list[tuple[str, Builtin]]:
    density = Op(lambda x, eta: family(x.shape[-1], eta).log_prob(x), "(n,n),()->()")
    draw = Op(lambda like, eta: family(like.shape[-1], _positive(eta)).sample(), "(n),()->(n,n)", is_random=True)

    def log_density(use: Use, x: Array, eta: Array) -> Array:
        use.within("the shape", eta, POSITIVE)
        check_shaped(use, "the outcome", x, kind)
        return use(density, x, eta) if x.shape[1] > 1 else number(0)

    def rng(use: Use, size: Array, eta: Array) -> Array:
        use.within("the shape", eta, POSITIVE)
        return use(draw, np.zeros((1, count)), eta) if (count := use.size(size)) > 1 else np.ones((1, count, count))

    return [(f"{name}_lpdf", log_density), (f"{name}_rng", rng)]


def _log_lkj_cov(x: Tensor, loc: Tensor, scale: Tensor, eta: Tensor) -> Tensor:
    sds = _diagonal(x).sqrt()
    correlation = D.LKJCorr(x.shape[-1], eta).log_prob(x / sds.unsqueeze(-1) / sds.unsqueeze(-2))
    return correlation + D.LogNormal(loc, scale).log_prob(sds).sum(-1)


_LKJ_COV = Op(_log_lkj_cov, "(n,n),(n),(n),()->()")


def _linear(use: Use, x: Array, weights: Array) -> Array:
    return use(TIMES_VECTOR if x.ndim == 3 else ops.DOT, x, weights)


def _glm(name: str, place: int) -> Builtin:
    """The predictors, the intercept and the weights stand at `place`, for one argument of the plain function."""

    def builtin(use: Use, *args: Array) -> Array:
        x, intercept, weights = args[place : place + 3]
        predictor = use.elementwise(ops.ADD, _linear(use, x, weights), intercept)
        return FAMILIES[name](use, *args[:place], predictor, *args[place + 3 :])

    return builtin


def _categorical_glm(use: Use, y: Array, x: Array, intercepts: Array, weights: Array) -> Array:
    if intercepts.shape[1] != weights.shape[2] or (y.ndim > 1 and x.ndim == 3 and y.shape[1] != x.shape[1]):
        raise use.mismatch(*(each.shape[1:] for each in (y, x, intercepts, weights)))
    _check_class(use, y, weights.shape[2])
    logits = use(ops.ADD, use(PRODUCT, x if x.ndim == 3 else x[:, None], weights), intercepts[:, None])
    return use.total(use(ops.SUBTRACT, use(ops.PICK, logits, y), use(LOG_SUM_EXP, logits)))


MULTIVARIATE = table(
    ("categorical_lpmf", _categorical),
    ("categorical_logit_lpmf", _categorical_logit),
    ("categorical_rng categorical_logit_rng", _categorical_rng),
    ("ordered_logistic_lpmf", _ordered_logistic),
    ("ordered_logistic_rng", _ordered_logistic_rng),
    ("ordered_probit_lpmf", _ordered_probit),
    ("ordered_probit_rng", _ordered_probit_rng),
    ("multinomial_lpmf multinomial_logit_lpmf dirichlet_multinomial_lpmf", _multinomial),
    ("multinomial_rng multinomial_logit_rng dirichlet_multinomial_rng", _multinomial_rng),
    ("dirichlet_lpdf", _dirichlet),
    ("dirichlet_rng", _dirichlet_rng),
    *_elliptical("multi_normal", D.MultivariateNormal, "covariance_matrix"),
    *_elliptical("multi_normal_cholesky", D.MultivariateNormal, "scale_tril"),
    *_elliptical("multi_normal_prec", D.MultivariateNormal, "precision_matrix"),
    *_elliptical("multi_student_t", D.MultivariateStudentT, "covariance_matrix"),
    *_elliptical("multi_student_t_cholesky", D.MultivariateStudentT, "scale_tril"),
    ("multi_gp_lpdf", _multi_gp("covariance_matrix")),
    ("multi_gp_cholesky_lpdf", _multi_gp("scale_tril")),
    *_wishart("wishart", D.Wishart, "covariance_matrix"),
    *_wishart("wishart_cholesky", D.Wishart, "scale_tril"),
    *_wishart("inv_wishart", D.InverseWishart, "covariance_matrix"),
    *_wishart("inv_wishart_cholesky", D.InverseWishart, "scale_tril"),
    *_lkj("lkj_corr", D.LKJCorr, "corr_matrix"),
    *_lkj("lkj_corr_cholesky", D.LKJCholesky, "cholesky_factor_cov"),
    ("lkj_cov_lpdf", lambda use, *args: use(_LKJ_COV, *args)),
    ("normal_id_glm_lpdf", _glm("normal_lpdf", 1)),
    ("bernoulli_logit_glm_lpmf", _glm("bernoulli_logit_lpmf", 1)),
    ("bernoulli_logit_glm_rng", _glm("bernoulli_logit_rng", 0)),
    ("binomial_logit_glm_lpmf", _glm("binomial_logit_lpmf", 2)),
    ("poisson_log_glm_lpmf", _glm("poisson_log_lpmf", 1)),
    ("neg_binomial_2_log_glm_lpmf", _glm("neg_binomial_2_log_lpmf", 1)),
    ("categorical_logit_glm_lpmf", _categorical_glm),
    ("ordered_logistic_glm_lpmf", lambda use, y, x, b, cuts: _ordered_logistic(use, y, _linear(use, x, b), cuts)),
)

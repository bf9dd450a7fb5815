"""Distributions for priors and likelihoods. Each is a torch `Distribution` with torch's arguments."""

# The rest of torch.distributions, so that a program can change one import.
from torch.distributions import (
    Distribution,
    ExponentialFamily,
    Independent,
    biject_to,
    constraints,
    kl_divergence,
    register_kl,
    transform_to,
    transforms,
)
from torch.distributions.transforms import *  # noqa: F403

from cobnut.distributions import _kl  # noqa: F401 (registers the divergences)
from cobnut.distributions._base.foreign import TransformedDistribution, log_cdf, log_survival
from cobnut.distributions._combinators.censored import Censored
from cobnut.distributions._combinators.mixture import Mixture, MixtureSameFamily
from cobnut.distributions._combinators.truncated import Truncated
from cobnut.distributions._combinators.zero_modified import Hurdle, ZeroInflated
from cobnut.distributions._continuous.bernoulli import ContinuousBernoulli, RelaxedBernoulli
from cobnut.distributions._continuous.beta import Beta
from cobnut.distributions._continuous.cauchy import Cauchy, HalfCauchy
from cobnut.distributions._continuous.fisher_snedecor import FisherSnedecor
from cobnut.distributions._continuous.gamma import Chi2, Exponential, Gamma, InverseGamma
from cobnut.distributions._continuous.gumbel import Gumbel
from cobnut.distributions._continuous.kumaraswamy import Kumaraswamy
from cobnut.distributions._continuous.laplace import AsymmetricLaplace, Laplace
from cobnut.distributions._continuous.logistic import Logistic, LogLogistic
from cobnut.distributions._continuous.normal import ExGaussian, HalfNormal, LogNormal, Normal, SkewNormal
from cobnut.distributions._continuous.pareto import GeneralizedPareto, Pareto
from cobnut.distributions._continuous.student_t import HalfStudentT, StudentT
from cobnut.distributions._continuous.uniform import Uniform
from cobnut.distributions._continuous.von_mises import VonMises
from cobnut.distributions._continuous.weibull import Frechet, Weibull
from cobnut.distributions._continuous.wiener import Wiener
from cobnut.distributions._discrete.bernoulli import Bernoulli
from cobnut.distributions._discrete.beta_binomial import BetaBinomial
from cobnut.distributions._discrete.binomial import Binomial
from cobnut.distributions._discrete.categorical import Categorical, OneHotCategorical, OneHotCategoricalStraightThrough
from cobnut.distributions._discrete.geometric import Geometric
from cobnut.distributions._discrete.multinomial import DirichletMultinomial, Multinomial
from cobnut.distributions._discrete.negative_binomial import NegativeBinomial, NegativeBinomial2
from cobnut.distributions._discrete.ordered_logistic import OrderedLogistic, OrderedProbit
from cobnut.distributions._discrete.poisson import Poisson
from cobnut.distributions._discrete.urns import BetaNegativeBinomial, Hypergeometric
from cobnut.distributions._multivariate.dirichlet import Dirichlet
from cobnut.distributions._multivariate.lkj import LKJCholesky, LKJCorr
from cobnut.distributions._multivariate.logistic_normal import LogisticNormal
from cobnut.distributions._multivariate.multivariate_normal import LowRankMultivariateNormal, MultivariateNormal
from cobnut.distributions._multivariate.multivariate_student_t import MultivariateStudentT
from cobnut.distributions._multivariate.relaxed_one_hot_categorical import RelaxedOneHotCategorical
from cobnut.distributions._multivariate.wishart import InverseWishart, Wishart

__all__ = [
    "AsymmetricLaplace",
    "Bernoulli",
    "Beta",
    "BetaBinomial",
    "BetaNegativeBinomial",
    "Binomial",
    "Categorical",
    "Cauchy",
    "Censored",
    "Chi2",
    "ContinuousBernoulli",
    "Dirichlet",
    "DirichletMultinomial",
    "Distribution",
    "ExGaussian",
    "Exponential",
    "ExponentialFamily",
    "FisherSnedecor",
    "Frechet",
    "Gamma",
    "GeneralizedPareto",
    "Geometric",
    "Gumbel",
    "HalfCauchy",
    "HalfNormal",
    "HalfStudentT",
    "Hurdle",
    "Hypergeometric",
    "Independent",
    "InverseGamma",
    "InverseWishart",
    "Kumaraswamy",
    "LKJCholesky",
    "LKJCorr",
    "Laplace",
    "LogLogistic",
    "LogNormal",
    "Logistic",
    "LogisticNormal",
    "LowRankMultivariateNormal",
    "Mixture",
    "MixtureSameFamily",
    "Multinomial",
    "MultivariateNormal",
    "MultivariateStudentT",
    "NegativeBinomial",
    "NegativeBinomial2",
    "Normal",
    "OneHotCategorical",
    "OneHotCategoricalStraightThrough",
    "OrderedLogistic",
    "OrderedProbit",
    "Pareto",
    "Poisson",
    "RelaxedBernoulli",
    "RelaxedOneHotCategorical",
    "SkewNormal",
    "StudentT",
    "TransformedDistribution",
    "Truncated",
    "Uniform",
    "VonMises",
    "Weibull",
    "Wiener",
    "Wishart",
    "ZeroInflated",
    "biject_to",
    "constraints",
    "kl_divergence",
    "log_cdf",
    "log_survival",
    "register_kl",
    "transform_to",
    "transforms",
]
__all__ += transforms.__all__

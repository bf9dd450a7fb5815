"""Distributions for priors and likelihoods. Each is a torch `Distribution` with torch's arguments."""

from torch.distributions import Independent, MixtureSameFamily

from cobnut.distributions._beta import Beta
from cobnut.distributions._cauchy import Cauchy, HalfCauchy
from cobnut.distributions._censored import Censored
from cobnut.distributions._continuous_bernoulli import ContinuousBernoulli
from cobnut.distributions._dirichlet import Dirichlet
from cobnut.distributions._exponential import Exponential
from cobnut.distributions._fisher_snedecor import FisherSnedecor
from cobnut.distributions._foreign import TransformedDistribution, log_cdf, log_survival
from cobnut.distributions._gamma import Chi2, Gamma, InverseGamma
from cobnut.distributions._gumbel import Gumbel
from cobnut.distributions._kumaraswamy import Kumaraswamy
from cobnut.distributions._laplace import Laplace
from cobnut.distributions._lkj import LKJCholesky, LKJCorr
from cobnut.distributions._logistic import Logistic
from cobnut.distributions._logistic_normal import LogisticNormal
from cobnut.distributions._multivariate_normal import LowRankMultivariateNormal, MultivariateNormal
from cobnut.distributions._normal import HalfNormal, LogNormal, Normal
from cobnut.distributions._pareto import GeneralizedPareto, Pareto
from cobnut.distributions._relaxed import RelaxedBernoulli, RelaxedOneHotCategorical
from cobnut.distributions._skew_normal import SkewNormal
from cobnut.distributions._stock import (
    Bernoulli,
    Binomial,
    Categorical,
    Geometric,
    Multinomial,
    NegativeBinomial,
    OneHotCategorical,
    Poisson,
)
from cobnut.distributions._student_t import HalfStudentT, StudentT
from cobnut.distributions._truncated import Truncated
from cobnut.distributions._uniform import Uniform
from cobnut.distributions._von_mises import VonMises
from cobnut.distributions._weibull import Weibull
from cobnut.distributions._wishart import Wishart

__all__ = [
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "Cauchy",
    "Censored",
    "Chi2",
    "ContinuousBernoulli",
    "Dirichlet",
    "Exponential",
    "FisherSnedecor",
    "Gamma",
    "GeneralizedPareto",
    "Geometric",
    "Gumbel",
    "HalfCauchy",
    "HalfNormal",
    "HalfStudentT",
    "Independent",
    "InverseGamma",
    "Kumaraswamy",
    "LKJCholesky",
    "LKJCorr",
    "Laplace",
    "LogNormal",
    "Logistic",
    "LogisticNormal",
    "LowRankMultivariateNormal",
    "MixtureSameFamily",
    "Multinomial",
    "MultivariateNormal",
    "NegativeBinomial",
    "Normal",
    "OneHotCategorical",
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
    "Wishart",
    "log_cdf",
    "log_survival",
]

"""The reference posteriors as cobnut models. Their data and answers come from posteriordb, in a folder of their own."""

from pathlib import Path

import torch

import cobnut as cn
from cobnut import distributions as D

positive = cn.constraints.positive


def eight_schools(m, J, y, sigma):
    theta_trans = m.param("theta_trans", D.Normal(0, 1), shape=J)
    mu = m.param("mu", D.Normal(0, 5))
    tau = m.param("tau", D.HalfCauchy(5))
    m.observe("y", D.Normal(m.record("theta", mu + tau * theta_trans), sigma), y)


def kidiq(m, kid_score, mom_hs, mom_iq):
    beta = m.param("beta", shape=4)
    sigma = m.param("sigma", D.HalfCauchy(2.5))
    mean = beta[0] + beta[1] * mom_hs + beta[2] * mom_iq + beta[3] * mom_hs * mom_iq
    m.observe("kid_score", D.Normal(mean, sigma), kid_score)


def earnings(m, earn, height):
    beta = m.param("beta", shape=2)
    sigma = m.param("sigma", support=positive)
    m.observe("earn", D.Normal(beta[0] + beta[1] * height, sigma), earn)


def sblrc(m, X, y):
    beta = m.param("beta", D.Normal(0, 10), shape=X.shape[1])
    sigma = m.param("sigma", D.HalfNormal(10))
    m.observe("y", D.Normal(X @ beta, sigma), y)


def diamonds(m, X, Y):
    centred = X[:, 1:] - X[:, 1:].mean(0)
    b = m.param("b", D.Normal(0, 1), shape=centred.shape[1])
    intercept = m.param("Intercept", D.StudentT(3, 8, 10))
    sigma = m.param("sigma", D.StudentT(3, 0, 10), support=positive)
    m.observe("Y", D.Normal(intercept + centred @ b, sigma), Y)


def arK(m, K, y):
    alpha = m.param("alpha", D.Normal(0, 10))
    beta = m.param("beta", D.Normal(0, 10), shape=K)
    sigma = m.param("sigma", D.HalfCauchy(2.5))
    lags = y[:-1].unfold(0, K, 1).flip(1)
    m.observe("y", D.Normal(alpha + lags @ beta, sigma), y[K:])


def low_dim_gauss_mix(m, y):
    mu = m.param("mu", D.Normal(0, 2), shape=2, support=cn.constraints.ordered)
    sigma = m.param("sigma", D.HalfNormal(2), shape=2)
    theta = m.param("theta", D.Beta(5, 5))
    m.observe("y", D.MixtureSameFamily(D.Categorical(torch.stack([theta, 1 - theta])), D.Normal(mu, sigma)), y)


def radon_mn(m, J, county_idx, floor_measure, log_radon):
    sigma_y = m.param("sigma_y", D.HalfNormal(1))
    sigma_alpha = m.param("sigma_alpha", D.HalfNormal(1))
    sigma_beta = m.param("sigma_beta", D.HalfNormal(1))
    alpha_raw = m.param("alpha_raw", D.Normal(0, 1), shape=J)
    beta_raw = m.param("beta_raw", D.Normal(0, 1), shape=J)
    alpha = m.record("alpha", m.param("mu_alpha", D.Normal(0, 10)) + sigma_alpha * alpha_raw)
    beta = m.record("beta", m.param("mu_beta", D.Normal(0, 10)) + sigma_beta * beta_raw)
    m.observe("log_radon", D.Normal(alpha[county_idx] + beta[county_idx] * floor_measure, sigma_y), log_radon)


def radon_all(m, J, county_idx, log_uppm, floor_measure, log_radon):
    alpha_raw = m.param("alpha_raw", D.Normal(0, 1), shape=J)
    beta = m.param("beta", D.Normal(0, 10), shape=2)
    mu_alpha = m.param("mu_alpha", D.Normal(0, 10))
    sigma_alpha = m.param("sigma_alpha", D.HalfNormal(1))
    sigma_y = m.param("sigma_y", D.HalfNormal(1))
    alpha = m.record("alpha", mu_alpha + sigma_alpha * alpha_raw)
    mean = alpha[county_idx] + beta[0] * log_uppm + beta[1] * floor_measure
    m.observe("log_radon", D.Normal(mean, sigma_y), log_radon)


def irt_2pl(m, y):
    items, people = y.shape
    theta = m.param("theta", D.Normal(0, m.param("sigma_theta", D.HalfCauchy(2))), shape=people)
    a = m.param("a", D.LogNormal(0, m.param("sigma_a", D.HalfCauchy(2))), shape=items)
    b = m.param("b", D.Normal(m.param("mu_b", D.Normal(0, 5)), m.param("sigma_b", D.HalfCauchy(2))), shape=items)
    m.observe("y", D.Bernoulli(logits=a[:, None] * (theta - b[:, None])), y)


MODELS = {
    model.__name__: model
    for model in (
        eight_schools,
        kidiq,
        earnings,
        sblrc,
        diamonds,
        arK,
        low_dim_gauss_mix,
        radon_mn,
        radon_all,
        irt_2pl,
    )
}


def read_data(folder, name):
    return cn.Data(Path(folder, name, "data.json"), one_based=["county_idx"] if name.startswith("radon") else [])

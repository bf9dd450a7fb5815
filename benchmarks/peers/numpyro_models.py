"""The posteriors as NumPyro models."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.experimental.ode import odeint


def recur(step, first, inputs):
    """The states `first`, `step(first, inputs[0])`, and so on, stacked."""

    def body(state, x):
        state = step(state, x)
        return state, state

    # A GPU launches kernels for every turn of a loop, so it gets several steps a turn.
    _, later = jax.lax.scan(body, first, inputs, unroll=10 if jax.default_backend() == "gpu" else 1)
    return jnp.concatenate([first[None], later])


def eight_schools(J, y, sigma):
    theta_trans = numpyro.sample("theta_trans", dist.Normal(0, 1).expand([J]))
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    numpyro.sample("y", dist.Normal(mu + tau * theta_trans, sigma), obs=y)


def radon_mn(J, county_idx, floor_measure, log_radon, **unused):
    sigma_y = numpyro.sample("sigma_y", dist.HalfNormal(1))
    sigma_alpha = numpyro.sample("sigma_alpha", dist.HalfNormal(1))
    sigma_beta = numpyro.sample("sigma_beta", dist.HalfNormal(1))
    alpha_raw = numpyro.sample("alpha_raw", dist.Normal(0, 1).expand([J]))
    beta_raw = numpyro.sample("beta_raw", dist.Normal(0, 1).expand([J]))
    alpha = numpyro.sample("mu_alpha", dist.Normal(0, 10)) + sigma_alpha * alpha_raw
    beta = numpyro.sample("mu_beta", dist.Normal(0, 10)) + sigma_beta * beta_raw
    county = county_idx.astype(np.int32) - 1
    mean = alpha[county] + beta[county] * floor_measure
    numpyro.sample("log_radon", dist.Normal(mean, sigma_y), obs=log_radon)


def irt_2pl(y, **unused):
    items, people = y.shape
    sigma_theta = numpyro.sample("sigma_theta", dist.HalfCauchy(2))
    theta = numpyro.sample("theta", dist.Normal(0, sigma_theta).expand([people]))
    sigma_a = numpyro.sample("sigma_a", dist.HalfCauchy(2))
    a = numpyro.sample("a", dist.LogNormal(0, sigma_a).expand([items]))
    mu_b = numpyro.sample("mu_b", dist.Normal(0, 5))
    sigma_b = numpyro.sample("sigma_b", dist.HalfCauchy(2))
    b = numpyro.sample("b", dist.Normal(mu_b, sigma_b).expand([items]))
    numpyro.sample("y", dist.Bernoulli(logits=a[:, None] * (theta - b[:, None])), obs=y)


def kidiq(kid_score, mom_hs, mom_iq, **unused):
    predictors = np.stack([np.ones_like(mom_iq), mom_hs, mom_iq, mom_hs * mom_iq], axis=1)
    beta = numpyro.sample("beta", dist.ImproperUniform(dist.constraints.real, (), (4,)))
    sigma = numpyro.sample("sigma", dist.HalfCauchy(2.5))
    numpyro.sample("kid_score", dist.Normal(jnp.dot(predictors, beta), sigma), obs=kid_score)


def garch11(y, sigma1, **unused):
    mu = numpyro.sample("mu", dist.ImproperUniform(dist.constraints.real, (), ()))
    alpha0 = numpyro.sample("alpha0", dist.ImproperUniform(dist.constraints.positive, (), ()))
    # Beta(1, 2) cancels the uniform's 1 / (1 - alpha1), which leaves the prior flat on the triangle.
    alpha1 = numpyro.sample("alpha1", dist.Beta(1, 2))
    beta1 = numpyro.sample("beta1", dist.Uniform(0, 1 - alpha1))
    shocks = alpha0 + alpha1 * (y[:-1] - mu) ** 2
    variance = recur(lambda previous, shock: shock + beta1 * previous, jnp.float64(sigma1**2), shocks)
    numpyro.sample("y", dist.Normal(mu, jnp.sqrt(variance)), obs=y)


def arma11(y, **unused):
    mu = numpyro.sample("mu", dist.Normal(0, 10))
    phi = numpyro.sample("phi", dist.Normal(0, 2))
    theta = numpyro.sample("theta", dist.Normal(0, 2))
    sigma = numpyro.sample("sigma", dist.HalfCauchy(2.5))
    residuals = y[1:] - mu - phi * y[:-1]
    errors = recur(lambda previous, residual: residual - theta * previous, y[0] - mu * (1 + phi), residuals)
    numpyro.sample("errors", dist.Normal(0, sigma), obs=errors)


def hmm_example(y, **unused):
    log_theta1 = jnp.log(numpyro.sample("theta1", dist.Dirichlet(np.ones(2))))
    log_theta2 = jnp.log(numpyro.sample("theta2", dist.Dirichlet(np.ones(2))))
    # Stan's parameterisation: positive_ordered_vector's takes twice as many steps here.
    gaps = numpyro.sample("gaps", dist.ImproperUniform(dist.constraints.positive, (), (2,)))
    mu = numpyro.deterministic("mu", jnp.cumsum(gaps))
    numpyro.factor("mu_prior", dist.Normal(np.array([3.0, 10.0]), 1).log_prob(mu))
    emissions = dist.Normal(mu, 1).log_prob(y[:, None])

    def step(forward, emission):
        return emission + jnp.logaddexp(forward[0] + log_theta1, forward[1] + log_theta2)

    numpyro.factor("y", jax.nn.logsumexp(recur(step, emissions[0], emissions[1:])[-1]))


def lotka_volterra(ts, y_init, y, **unused):
    theta = numpyro.sample(
        "theta", dist.TruncatedNormal(np.array([1, 0.05, 1, 0.05]), np.array([0.5, 0.05, 0.5, 0.05]), low=0.0)
    )
    z_init = numpyro.sample("z_init", dist.LogNormal(np.log(10), 1).expand([2]))
    sigma = numpyro.sample("sigma", dist.LogNormal(-1, 1).expand([2]))

    def slope(z, t, theta):
        return jnp.stack([(theta[0] - theta[1] * z[1]) * z[0], (theta[3] * z[0] - theta[2]) * z[1]])

    z = odeint(slope, z_init, np.append(0, ts), theta, rtol=1e-6, atol=1e-6, mxstep=500)
    numpyro.sample("y", dist.LogNormal(jnp.log(z), sigma), obs=np.vstack([y_init, y]))


def gp_pois_regr(N, x, k, **unused):
    rho = numpyro.sample("rho", dist.Gamma(25, 4))
    alpha = numpyro.sample("alpha", dist.HalfNormal(2))
    f_tilde = numpyro.sample("f_tilde", dist.Normal(0, 1).expand([N]))
    covariance = alpha**2 * jnp.exp(-0.5 * (x[:, None] - x) ** 2 / rho**2) + 1e-10 * np.eye(N)
    f = jnp.linalg.cholesky(covariance, symmetrize_input=False) @ f_tilde
    numpyro.sample("k", dist.Poisson(jnp.exp(f)), obs=k)


def diamonds(K, X, Y, **unused):
    centred = X[:, 1:] - X[:, 1:].mean(axis=0)
    b = numpyro.sample("b", dist.Normal(0, 1).expand([K - 1]))
    intercept = numpyro.sample("Intercept", dist.StudentT(3, 8, 10))
    sigma = numpyro.sample("sigma", dist.FoldedDistribution(dist.StudentT(3, 0, 10)))
    numpyro.sample("Y", dist.Normal(intercept + jnp.dot(centred, b), sigma), obs=Y)


def earnings(earn, height, **unused):
    beta = numpyro.sample("beta", dist.ImproperUniform(dist.constraints.real, (), (2,)))
    sigma = numpyro.sample("sigma", dist.ImproperUniform(dist.constraints.positive, (), ()))
    numpyro.sample("earn", dist.Normal(beta[0] + beta[1] * height, sigma), obs=earn)


def sblrc(D, X, y, **unused):
    beta = numpyro.sample("beta", dist.Normal(0, 10).expand([D]))
    sigma = numpyro.sample("sigma", dist.HalfNormal(10))
    numpyro.sample("y", dist.Normal(jnp.dot(X, beta), sigma), obs=y)


def arK(K, T, y):
    lags = np.stack([y[K - k : T - k] for k in range(1, K + 1)], axis=1)
    alpha = numpyro.sample("alpha", dist.Normal(0, 10))
    beta = numpyro.sample("beta", dist.Normal(0, 10).expand([K]))
    sigma = numpyro.sample("sigma", dist.HalfCauchy(2.5))
    numpyro.sample("y", dist.Normal(alpha + jnp.dot(lags, beta), sigma), obs=y[K:])


def low_dim_gauss_mix(y, **unused):
    mu = numpyro.sample("mu", dist.ImproperUniform(dist.constraints.ordered_vector, (), (2,)))
    numpyro.factor("mu_prior", dist.Normal(0, 2).log_prob(mu))
    sigma = numpyro.sample("sigma", dist.HalfNormal(2).expand([2]))
    theta = numpyro.sample("theta", dist.Beta(5, 5))
    first = jnp.log(theta) + dist.Normal(mu[0], sigma[0]).log_prob(y)
    second = jnp.log1p(-theta) + dist.Normal(mu[1], sigma[1]).log_prob(y)
    numpyro.factor("y", jnp.logaddexp(first, second))


def radon_all(J, county_idx, log_uppm, floor_measure, log_radon, **unused):
    alpha_raw = numpyro.sample("alpha_raw", dist.Normal(0, 1).expand([J]))
    beta = numpyro.sample("beta", dist.Normal(0, 10).expand([2]))
    mu_alpha = numpyro.sample("mu_alpha", dist.Normal(0, 10))
    alpha = mu_alpha + numpyro.sample("sigma_alpha", dist.HalfNormal(1)) * alpha_raw
    sigma_y = numpyro.sample("sigma_y", dist.HalfNormal(1))
    mean = alpha[county_idx.astype(np.int32) - 1] + beta[0] * log_uppm + beta[1] * floor_measure
    numpyro.sample("log_radon", dist.Normal(mean, sigma_y), obs=log_radon)


def logistic(X, y, **unused):
    beta = numpyro.sample("beta", dist.Normal(0, 1).expand([X.shape[1]]))
    numpyro.sample("y", dist.Bernoulli(logits=jnp.dot(X, beta)), obs=y)


MODELS = {
    model.__name__: model
    for model in (
        eight_schools,
        radon_mn,
        irt_2pl,
        kidiq,
        garch11,
        arma11,
        hmm_example,
        lotka_volterra,
        gp_pois_regr,
        diamonds,
        earnings,
        sblrc,
        arK,
        low_dim_gauss_mix,
        radon_all,
        logistic,
    )
}

data {
  int N;
  vector[N] y;
}
parameters {
  ordered[2] mu;
  vector<lower=0>[2] sigma;
  real<lower=0, upper=1> theta;
}
model {
  vector[2] weight = 0.5 * inv_square(sigma);
  vector[N] log_odds = logit(theta) + log(sigma[2] / sigma[1])
                       + weight[2] * square(y - mu[2]) - weight[1] * square(y - mu[1]);
  mu ~ normal(0, 2);
  sigma ~ normal(0, 2);
  theta ~ beta(5, 5);
  // p(y) = p(first) p(y | first) / p(first | y). Unlike log_mix, each of these terms is vectorised.
  y ~ normal(mu[1], sigma[1]);
  target += N * log(theta) - bernoulli_logit_lpmf(1 | log_odds);
}

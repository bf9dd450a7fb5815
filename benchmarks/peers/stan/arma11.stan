data {
  int T;
  vector[T] y;
}
transformed data {
  vector[T - 1] earlier = y[1:(T - 1)];
  vector[T - 1] later = y[2:T];
}
parameters {
  real mu;
  real phi;
  real theta;
  real<lower=0> sigma;
}
model {
  vector[T - 1] residual = later - (mu + phi * earlier);
  vector[T] error;
  error[1] = y[1] - mu * (1 + phi);
  for (t in 2:T) {
    error[t] = residual[t - 1] - theta * error[t - 1];
  }
  mu ~ normal(0, 10);
  phi ~ normal(0, 2);
  theta ~ normal(0, 2);
  sigma ~ cauchy(0, 2.5);
  error ~ normal(0, sigma);
}

data {
  int N;
  vector[N] y;
}
parameters {
  simplex[2] theta1;
  simplex[2] theta2;
  positive_ordered[2] mu;
}
model {
  vector[N] first = -0.5 * square(y - mu[1]);
  vector[N] second = -0.5 * square(y - mu[2]);
  vector[N] ratio = exp(second - first);
  // The forward algorithm, rescaled at each step so that the first state's weight is 1 and the second's is `odds`.
  vector[N - 1] scale;
  real odds = ratio[1];
  for (t in 2:N) {
    scale[t - 1] = theta1[1] + theta2[1] * odds;
    odds = ratio[t] * (theta1[2] + theta2[2] * odds) / scale[t - 1];
  }
  mu ~ normal([3, 10]', 1);
  target += sum(first) + sum(log(scale)) + log1p(odds);
}

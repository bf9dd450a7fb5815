data {
  int N;
  vector[N] x;
  vector[N] y;
}
transformed data {
  matrix[N, 1] centred = to_matrix(x - mean(x), N, 1);
}
parameters {
  real a;
  vector[1] b;
  real<lower=0> sigma;
}
model {
  a ~ normal(0, 10);
  b ~ normal(0, 10);
  sigma ~ normal(0, 5);
  y ~ normal_id_glm(centred, a, b, sigma);
}

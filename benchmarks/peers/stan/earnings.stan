data {
  int N;
  vector[N] earn;
  vector[N] height;
}
transformed data {
  matrix[N, 2] X = append_col(rep_vector(1, N), height);
}
parameters {
  vector[2] beta;
  real<lower=0> sigma;
}
model {
  earn ~ normal_id_glm(X, 0, beta, sigma);
}

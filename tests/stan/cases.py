"""Programs that are valid, and mistakes with the words that must explain them. `test_types.py` also asks stanc."""

EVERYTHING = """
functions {
  real later(real x);
  real twice(real x) { return 2 * later(x); }
  int twice(int n) { return 2 * n; }
  real later(real x) { if (x > 0) return x; else reject("x is ", x); }
  real tilted_lpdf(real y, real mu) { return normal_lupdf(y | mu, 1); }
  real tilted_lcdf(real y, real mu) { return normal_lcdf(y | mu, 1); }
  real tilted_lccdf(real y, real mu) { return normal_lccdf(y | mu, 1); }
  real part_lpmf(array[] int counts, int a, int b, vector rate) { return poisson_lupmf(counts | rate[a:b]); }
  vector decay(real t, vector y, real k, data array[] real doses) { return -k * y + doses[1]; }
  void prior_lp(vector b) { b ~ student_t(3, 0, 2.5); return; }
  real positive_jacobian(real x) { jacobian += x; return exp(x); }
  tuple(real, array[] int) split_rng(int n) { return (normal_rng(0, 1), {n, twice(n)}); }
}
data {
  int<lower=1> N, K;
  array[N] int<lower=0> counts;
  array[N] real times;
  matrix[N, K] X;
  array[2] tuple(real<lower=0>, vector[K]) pairs;
}
transformed data {
  array[N, 2] int edges = rep_array(1, N, 2);
  real total = 0;
  for (count in counts) total += count;
  edges[2:, 1] = edges[:N - 1, 2];
}
parameters {
  real<offset=total, multiplier=2> mu;
  real raw;
  vector<lower=-1, upper=1>[K] b;
  array[2] simplex[K] shares;
  cholesky_factor_corr[K] L;
}
transformed parameters {
  real k = positive_jacobian(raw);
  vector[N] rate = exp(X * b + mu) .^ 2;
  array[N] vector[1] level = ode_rk45_tol(decay, [1]', 0, times, 1e-6, 1e-6, 1_000, k, times);
}
model {
  int n = 1;
  prior_lp(b);
  mu ~ tilted(0) T[0, 10];
  L ~ lkj_corr_cholesky(2);
  target += reduce_sum(part_lupmf, counts, 1, rate);
  while (n < N && !(counts[n] == 0)) {
    n += n %/% 2 + 1;
    if (n % 3) continue; else if (n > 9) break;
    target += n > 2 ? -level[n, 1] ^ 2 : pairs[1].2[1] / twice(.5);
  }
  profile("rows") { for (i in 1:N) target += (L \\ shares[1])' * X[i]'; }
}
generated quantities {
  real draw;
  array[2] int both;
  matrix[2, 2] corner = [[1, 2], [mu, k]] * L[1:2, {1, 2}];
  (draw, both) = split_rng(N);
  print("draw: ", draw);
}
"""

VALID = [
    "",
    EVERYTHING,
    "model { real a = 1, b = a + b; }",
    "data { array[2] int<lower=0.0> n; }",
    "data { real T; real e; real beta; ; } model { int n = rows([1]); }",
    "functions { real f(real f) { return f; } } data { real f; }",
    "functions { real exp(real x, int n) { return x; } } model { target += exp(1, 2) + exp(1); }",
    "functions { real f(real x) { while (1) { if (x > 0) return x; } } }",
    "functions { real f_lp(real x) { return x; } } transformed parameters { real a = f_lp(target()); { int n; } }",
    "model { array[2, 2] real a; a[1][1:2] = a[1]; a[] = a; a[,] = -a; row_vector[0] r = []; }",
    "model { vector[2] y; y ~ normal(0, 1) T[0, ]; target += std_normal_lpdf(y) + std_normal_lpdf(y | ); }",
    "data { array[2] vector[2] low; array[2] vector<lower=low>[2] a; }",
    "parameters { real x; } generated quantities { int n = to_int(x); }",
]

SYNTAX_MISTAKES = {
    "data { real y[3]; }": r"Write array\[N\] real y",
    "functions { real f(real[] y) { return 1; } }": "sizes go before its type",
    "model { real a; a <- 1 + 2; }": "no longer assigns with <-",
    "# The model.\nmodel { }": "comment begins with //",
    "data { real a } model { }": "expects ',', ';' or '=' here",
    "model { real a = (1 + 2; }": r"expects '\)' or ',' here",
    "model { real a = 1 2; }": "or an operator here, and not '2'",
    "model { real a = ; }": "expects an expression",
    "model { real a;": "ends too soon",
    "model { } data { }": "blocks must come in this order",
    "data { real a; model { }": "cannot begin inside another",
    "data { real lower; }": "'lower' is a reserved word",
    "model { /* }": "comment never ends",
    'model { print("a); }': "string does not end",
    "model { real a = 1 \u2212 2; }": r"no character '\\u2212'",
    "model { int n = 2147483648; }": "at most 2,147,483,647",
    "data { real<lower=0, offset=1> a; }": "Give lower and upper, or else",
    "model { 1 ~ normal(0, 1) U[0, ]; }": "a truncation such as",
    "model { 1 + 2; }": "is no statement",
}

TYPE_MISTAKES = {
    "data { real sigma; } model { target += sgima; }": "Did you mean 'sigma'",
    "data { real a; } model { real a; }": "already declared",
    "model { { real a; } target += a; }": "No variable 'a'",
    "model { real a; } generated quantities { real b = a; }": "No variable 'a'",
    "data { real a__; }": "is reserved",
    "data { real a = 1; }": "only declares",
    "parameters { int n; }": "cannot have an integer",
    "model { real<lower=0> a; }": "local variable has no constraint",
    "model { simplex[2] a; }": "Declare it vector",
    "data { int<lower=0.5> n; }": "Make it int",
    "data { vector[2] low; array[2] vector<lower=low>[2] a; }": r"Make it real or array\[\] vector",
    "data { vector[2.0] a; }": "A size must be an int",
    "parameters { vector[2] y; } generated quantities { vector[rows(y)] a; }": "cannot depend on 'y'",
    "transformed data { vector[poisson_rng(1)] a; }": "random size",
    "model { int n = 2 ^ 2; }": "'n' is int, and this is real",
    "model { vector[2] a = [1, 2]; }": "is vector, and this is row_vector",
    "model { vector[2] a; a = a * a; }": r"write \.\*",
    "model { int n; n *= 0.5; }": "would make it real",
    "model { real a; a .*= 2; }": "is for containers",
    "data { real a; } model { a = 1; }": "belongs to the data block",
    "model { for (i in 1:2) i = 1; }": "loop's variable",
    "model { array[2] real a; (a[1], a[2]) = (1, 2); }": "assigns to 'a' twice",
    "model { array[2, 2] real a; a[1:2][1] = a[1]; }": "only the last brackets",
    "model { exp(1) = 1; }": "cannot be assigned to",
    "model { vector[2] a; target += a[1, 1]; }": "this indexes 2",
    "model { vector[2] a; target += a[1.0]; }": "An index is an int",
    "model { tuple(real, real) a; target += a.3; }": "no member 3",
    "model { if (0.5) { } }": "A condition must be an int",
    "model { target += 1 ? 1 : [1]; }": "need one type",
    "model { target += [[1]', [2]']; }": "Transpose a vector",
    "model { for (i in 3) { } }": "cannot run over int",
    "model { break; }": "only stand in a loop",
    "model { return; }": "only stand in a function",
    "model { exp(1); }": "which is lost",
    "model { target += fabs(1); }": "no longer has fabs. Write abs",
    "model { target += normal_log(1, 0, 1); }": "Write normal_lpdf",
    "model { 1 ~ nromal(0, 1); }": "Did you mean 'normal_lpdf'",
    "model { target += normal_lpdf(1, 0, 1); }": r"Put a \| after",
    "model { target += fmax(1 | 2); }": "takes a comma",
    "model { 1 ~ normal_lpdf(0, 1); }": "bare name",
    "model { 0.5 ~ poisson(1); }": r"cannot take \(real, int\)",
    "model { 1 ~ poisson_log(1) T[1, ]; }": "needs a function poisson_log_l",
    "model { target += normal_rng(0, 1); }": "Move it to the transformed data or generated quantities block",
    "transformed parameters { target += 1; }": "Move it to the model block",
    "generated quantities { real a = normal_lupdf(1 | 0, 1); }": "Move it to the model block",
    "model { jacobian += 1; }": "Move it to the transformed parameters block",
    "functions { void f(real x) { x ~ normal(0, 1); } }": "ends in _lp",
    "functions { real f(real x) { if (x > 0) return x; } }": "can end without a value",
    "functions { int f() { return 0.5; } }": "The result of f is int",
    "functions { void f() { } } model { target += f(); }": "returns nothing",
    "functions { real f() { return 1; } int f() { return 1; } }": "already defined",
    "functions { real exp(real x) { return x; } }": "Stan already has",
    "functions { real f_lpdf(int n) { return 1; } }": "end its name in _lpmf",
    "functions { real f_lupdf(real x) { return 1; } }": "Define f_lpdf",
    "functions { real f(real x); }": "external C",
    "functions { void f(int a, real b) { } void f(real a, int b) { } } model { f(1, 1); }": "equally well",
    "functions { void f(data real x) { } } parameters { real a; } model { f(a); }": "must be data",
    "functions { real f(real t) { return t; } } model { print(ode_rk45(f, [1]', 0, {1})); }": r"vector f\(real, vec",
    "model { print(ode_rk45(exp, [1]', 0, {1})); }": "name of a function from the functions block",
}

UNSUPPORTED = {
    "data { complex z; }": "complex numbers",
    "model { print(2i); }": "complex numbers",
    "data { matrix[2, 2] m; } model { print(eigenvalues(m)); }": "complex numbers, and so not eigenvalues",
}

// Implicit reparameterisation gradients, from _special/incomplete.h.
FUNCTION real log_gamma_slope_element(FLAG_PARAMETERS, int option, real a, real log_x) {
    return a == 0 ? INFINITY : a == INFINITY ? 0 : gamma_slope(a, exp(log_x), log_x);
}

FUNCTION real logit_beta_slope_element(FLAG_PARAMETERS, int option, real a, real b, real logit) {
    const Split s = split_at(logit);
    return a == 0 || b == 0 ? INFINITY : beta_slope(a, b, s.x, s.y, s.log_x);
}

FUNCTION real gamma_grad_element(FLAG_PARAMETERS, int option, real a, real x) {
    if (a < 0 || x < 0) return raise_flag(FLAGS, a < 0 ? 0 : 1, a < 0 ? a : x);
    return x == 0 ? 0 * a : x * gamma_slope(a, x, log(x));
}

FUNCTION real beta_grad_element(FLAG_PARAMETERS, int option, real a, real b, real x) {
    if (a < 0 || b < 0 || x < 0 || x > 1)
        return raise_flag(FLAGS, a < 0 ? 0 : b < 0 ? 1 : 2, a < 0 ? a : b < 0 ? b : x);
    return x == 0 || x == 1 ? 0 * (a + b) : x * (1 - x) * beta_slope(a, b, x, 1 - x, log(x));
}

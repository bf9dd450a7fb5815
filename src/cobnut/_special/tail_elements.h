// tails.h as pointwise operations.
FUNCTION wide gamma_tail_element(FLAG_PARAMETERS, int option, wide a, wide x) { return log_gamma_tail(a, x, option); }

FUNCTION wide beta_tail_element(FLAG_PARAMETERS, int option, wide a, wide b, wide logit) {
    return log_beta_tail(a, b, logit, option);
}

// The log mass of a Poisson count, where gap = count - mean. It calls functions of _special/tails.h.
FUNCTION wide poisson_mass_element(FLAG_PARAMETERS, int option, wide count, wide log_mean, wide gap) {
    if (count == 0 || gap == -INFINITY) return gap;
    const wide log_count = log(count);
    return -HALF_LOG_TWO_PI - log_count / 2 - stirling_error(count) - deviance(count, -gap, log_mean - log_count);
}

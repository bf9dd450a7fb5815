// Logarithms of the regularised incomplete gamma and beta functions, and their partial derivatives.
// `option` is 2 * part + upper. Part 0 is the value, and part k the derivative in argument k.
// At an end of the support a derivative that is not finite is given as 0, so that a masked element adds no NaN.
#define HALF_LOG_TWO_PI 0.9189385332046728

// log Gamma(z) less Stirling's approximation (DLMF 5.11.1).
FUNCTION wide stirling_error(wide z) {
    if (z < 16) return log_gamma(z) - (z - 0.5) * log(z) + z - HALF_LOG_TWO_PI;
    const wide u = 1 / (z * z);
    return (1.0 / 12 - u * (1.0 / 360 - u * (1.0 / 1260 - u * (1.0 / 1680 - u / 1188)))) / z;
}

// a (t - log(1 + t)) for t = excess / a, given log(1 + t) too. Near 0, log(1 + t) = 2 atanh(s) with s = t / (2 + t).
FUNCTION wide deviance(wide a, wide excess, wide log_ratio) {
    const wide t = excess / a;
    if (!(fabs(t) < 0.25)) return excess - a * (t > -0.5 && t < 1e300 ? log1p(t) : log_ratio);
    const wide s = t / (2 + t);
    wide series = 0;
    for (int k = 21; k >= 3; k -= 2) series = (series + 2.0 / k) * s * s;
    return a * s * (t - series);
}

// A point of a distribution: the arguments of `central_slope`, and log w. incomplete.h defines both.
typedef struct {
    wide mu, nu, size, tau, log_w;
} TailPoint;

// Past a size of 10^6 the fractions need a thousand steps near the mean. There Barndorff-Nielsen's r* has an error of
// order size^(-3/2), about 10^-11. With q = tau sqrt(size), the signed root of twice the deviance is q sqrt(1 + tau k).
FUNCTION int is_nearly_normal(TailPoint p) { return p.size > 1e6 && fabs(p.tau) * sqrt(p.size) < 4; }

FUNCTION wide nearly_normal_log_tail(TailPoint p, int upper) {
    wide k = 0, from_a = p.nu, from_b = p.mu, power = 1;
    for (int order = 3; order <= 8; order++, power *= p.tau) {
        from_a *= -p.nu, from_b *= p.mu;
        k += 2 * (from_a + from_b) * power / order;
    }
    const wide excess = p.tau * k, root = sqrt(p.size * (1 + excess));
    const wide r = p.tau * root - k * (1 - excess / 2) / (2 * root);
    const wide small = erfc(fabs(r) * 0.7071067811865476) / 2;
    return upper == (r > 0) ? log(small) : log1p(-small);
}

// A tail's logarithm, and the logarithm of w over the tail.
typedef struct {
    wide value, log_hazard;
} LogTail;

FUNCTION LogTail log_tail_from(wide value, wide log_w) {
    const LogTail made = {value, log_w - value};
    return made;
}

FUNCTION LogTail log_tail_of(Tail tail, wide log_w, int upper) {
    const wide log_hazard = log(tail.scale) + log(tail.sum), direct = log_w - log_hazard;
    const LogTail same = {direct > 0 ? 0 : direct, log_hazard};
    if (tail.is_upper == upper) return same;
    return log_tail_from(direct > -0.7 ? log(-expm1(same.value)) : log1p(-exp(direct)), log_w);
}

OUTLINED_FUNCTION wide log_gamma_tail(wide a, wide x, int option) {
    const int upper = option & 1, part = option >> 1;
    if (!(a >= 0 && x >= 0) || (a == x && (x == 0 || x == INFINITY))) return NAN;
    if (x == 0 || x == INFINITY || a == 0 || a == INFINITY) {
        if (part) return part == 2 && upper && x == 0 && a == 1 ? -1 : 0;
        return (x == 0 || a == INFINITY) == upper ? 0 : -INFINITY;
    }
    const wide log_x = log(x), log_a = log(a);
    const TailPoint p = {0, 1, a, (x - a) / a,
                         log_a / 2 - HALF_LOG_TWO_PI - stirling_error(a) - deviance(a, x - a, log_x - log_a)};
    const LogTail found = is_nearly_normal(p) ? log_tail_from(nearly_normal_log_tail(p, upper), p.log_w)
                                              : log_tail_of(gamma_tail(a, x, log_x), p.log_w, upper);
    if (part == 0) return found.value;
    return (upper ? -1 : 1) *
           (part == 1 ? -exp(found.log_hazard) * gamma_slope(a, x, log_x) : exp(found.log_hazard - log_x));
}

OUTLINED_FUNCTION wide log_beta_tail(wide a, wide b, wide logit, int option) {
    const int upper = option & 1, part = option >> 1;
    if (!(a >= 0 && b >= 0 && a + b > 0 && a + b < INFINITY && logit == logit)) return NAN;
    if (fabs(logit) == INFINITY || a == 0 || b == 0) {
        const int none_below = fabs(logit) == INFINITY ? logit < 0 : b == 0;
        return part || none_below == upper ? 0 : -INFINITY;
    }
    const Split s = split_at(logit);
    const wide total = a + b, mu = a / total, nu = b / total, excess = b * s.x - a * s.y;
    const wide log_mu = log(a) - log(total), log_nu = log(b) - log(total);
    const wide scale =
        (log(a) + log_nu) / 2 - HALF_LOG_TWO_PI + stirling_error(total) - stirling_error(a) - stirling_error(b);
    const TailPoint p = {mu, nu, a * nu, excess / (a * nu),
                         scale - deviance(a, excess, s.log_x - log_mu) - deviance(b, -excess, s.log_y - log_nu)};
    const LogTail found = is_nearly_normal(p) ? log_tail_from(nearly_normal_log_tail(p, upper), p.log_w)
                                              : log_tail_of(beta_tail(a, b, s.x, s.y, s.log_x), p.log_w, upper);
    if (part == 0) return found.value;
    const wide hazard = (upper ? -1 : 1) * exp(found.log_hazard);
    if (part == 3) return hazard;
    const int in_b = part == 2;
    return (in_b ? hazard : -hazard) *
           beta_slope(in_b ? b : a, in_b ? a : b, in_b ? s.y : s.x, in_b ? s.x : s.y, in_b ? s.log_y : s.log_x);
}


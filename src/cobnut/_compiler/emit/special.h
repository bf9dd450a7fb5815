// Special functions that C's library lacks. Formula numbers are those of the NIST Digital Library of Mathematical
// Functions (DLMF). Every loop has a bound, so no argument can hang a kernel.
#define PI 3.141592653589793
#define ROOT_HALF 0.7071067811865476
#define LOG_ROOT_TWO_PI 0.9189385332046728
#define LOG_TWO 0.6931471805599453

// The rest of x is clamped for an x that is infinite, or so large that rounding is all that is left of it.
FUNCTION wide exp_exponent(wide x) { return rint(x * (1 / LOG_TWO)); }
FUNCTION wide exp_rest(wide x, wide rest) { return fabs(rest) <= 0.36 ? rest : x != x ? x : 0; }
#ifdef NO_FLOAT64
FUNCTION wide exp_fraction(wide x) { return exp(exp_rest(x, x - exp_exponent(x) * LOG_TWO)); }
#define power_of_two exp2
#else
FUNCTION wide exp_fraction(wide x) { return exp_near_zero(exp_rest(x, less_multiple_of_ln2(x, exp_exponent(x)))); }

// Of a whole number. It is zero where it would be subnormal.
FUNCTION wide power_of_two(wide k) {
    k = k < -1023 ? -1023 : k;
    return from_bits(bits_of((k > 1024 ? 1024 : k) + (0x1p52 + 1023)) << 52);
}
#endif

// Reflection (5.5.4), recurrence up to 10 (5.5.2), then the asymptotic series (5.11.2).
OUTLINED_FUNCTION wide digamma(wide x) {
    wide sum = 0;
    if (x <= 0) {
        if (x == floor(x)) return x == 0 ? -1 / x : NAN;
        sum = -PI / tan(PI * (x - rint(x)));
        x = 1 - x;
    }
    for (; x < 10; x += 1) sum -= 1 / x;
    const wide z = 1 / (x * x);
    const wide tail = 1.0 / 240 - z * (1.0 / 132 - z * (691.0 / 32760 - z / 12));
    return sum + log(x) - 0.5 / x - z * (1.0 / 12 - z * (1.0 / 120 - z * (1.0 / 252 - z * tail)));
}

// Likewise, by 5.15.6, 5.15.5 and 5.15.8.
OUTLINED_FUNCTION wide trigamma(wide x) {
    wide reflected = 0, sign = 1, sum = 0;
    if (x <= 0) {
        const wide sine = sin(PI * (x - rint(x)));
        reflected = PI * PI / (sine * sine);
        sign = -1;
        x = 1 - x;
    }
    for (; x < 10; x += 1) sum += 1 / (x * x);
    const wide z = 1 / (x * x);
    const wide tail = 1.0 / 30 - z * (5.0 / 66 - z * (691.0 / 2730 - z * 7.0 / 6));
    return reflected + sign * (sum + z / 2 + (1 + z * (1.0 / 6 - z * (1.0 / 30 - z * (1.0 / 42 - z * tail)))) / x);
}

// The sum of (a + k)^-s over k >= 0, by Euler-Maclaurin summation (25.11.43).
OUTLINED_FUNCTION wide hurwitz_zeta(wide s, wide a) {
    if (s == 1 || (s > 1 && a <= 0 && a == floor(a))) return INFINITY;
    if (!(s > 1 && a > -1e4)) return NAN;
    const wide bernoulli[7] = {1.0 / 6, -1.0 / 30, 1.0 / 42, -1.0 / 30, 5.0 / 66, -691.0 / 2730, 7.0 / 6};
    wide sum = 0;
    for (int k = 0; k < 20 || a < 20; k++, a += 1) sum += pow(a, -s);
    const wide power = pow(a, -s);
    wide term = power * s / (2 * a);
    sum += power * (a / (s - 1) + 0.5);
    for (int k = 1; k <= 7; k++) {
        sum += bernoulli[k - 1] * term;
        term *= (s + 2 * k - 1) * (s + 2 * k) / ((2 * k + 1) * (2 * k + 2) * a * a);
    }
    return sum;
}

// exp(x^2) erfc(x); from 25 up, where erfc is about to underflow, by its asymptotic series (7.12.1).
OUTLINED_FUNCTION wide scaled_erfc(wide x) {
    if (!(x >= 25)) return exp(x * x) * erfc(x);
    const wide z = 0.5 / (x * x);
    return (1 - z * (1 - 3 * z * (1 - 5 * z * (1 - 7 * z * (1 - 9 * z * (1 - 11 * z)))))) / (x * 1.772453850905516);
}

OUTLINED_FUNCTION wide log_normal_cdf(wide x) {
    return x < -1 ? log(scaled_erfc(-x * ROOT_HALF) / 2) - x * x / 2 : log1p(-erfc(x * ROOT_HALF) / 2);
}

// The x <= 0 with normal CDF p <= 1/2, where `centred` is 2p - 1 at full precision. Newton's method, from
// Abramowitz and Stegun's 26.2.22, on erf near the centre and on the log CDF in the tail.
OUTLINED_FUNCTION wide lower_normal_quantile(wide p, wide centred) {
    if (!(p > 0)) return p == 0 ? -INFINITY : NAN;
    const wide t = sqrt(-2 * log(p));
    wide x = p > 0.4 ? centred * 1.2533141373155003 : (2.30753 + 0.27061 * t) / (1 + t * (0.99229 + 0.04481 * t)) - t;
    for (int k = 0; k < 4; k++) {
        if (p > 0.25) x -= (erf(x * ROOT_HALF) - centred) / 2 * exp(x * x / 2 + LOG_ROOT_TWO_PI);
        else x -= (log_normal_cdf(x) - log(p)) * scaled_erfc(-x * ROOT_HALF) * 1.2533141373155003;
    }
    return x;
}

OUTLINED_FUNCTION wide normal_quantile(wide p) {
    return (p > 0.5 ? -1 : 1) * lower_normal_quantile(p > 0.5 ? 1 - p : p, -fabs(2 * p - 1));
}

OUTLINED_FUNCTION wide inverse_erf(wide y) {
    return copysign(ROOT_HALF * lower_normal_quantile((1 - fabs(y)) / 2, -fabs(y)), y);
}

// exp(-|x|) I_order(x) for order 0 or 1: the power series (10.25.2), or from 20 up the asymptotic one (10.40.1).
OUTLINED_FUNCTION wide scaled_bessel_i(int order, wide x) {
    const wide size = fabs(x);
    wide term = size < 20 ? exp(-size) * (order ? size / 2 : 1) : 0.3989422804014327 / sqrt(size), sum = term;
    for (int k = 1; k <= 40 && fabs(term) > 1e-17 * sum; k++) {
        if (size < 20) term *= size * size / (4 * k * (k + order));
        else term *= ((2 * k - 1) * (2 * k - 1) - 4 * order) / (8 * k * size);
        sum += term;
    }
    return order && x < 0 ? -sum : sum;
}

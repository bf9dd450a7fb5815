// The tails of the gamma and beta distributions, and their derivatives in a shape parameter.
//
// Let w be the density of log x (gamma) or of logit x (beta). A tail is w times a continued fraction C. The *slope*
// -(dF/da) / w is the derivative in a of log x or logit x at a fixed quantile: the implicit reparameterisation gradient
// (Figurnov, Mohamed and Mnih, 2018). The gamma is the beta's limit as b grows with b x fixed, and shares its code.
//
// The includer defines the arithmetic's type `num`, and NUM_IS_DOUBLE. Every loop has a bound.
#define NUM(number) ((num)(number))
#if NUM_IS_DOUBLE
#define over(x) (1 / (x))
#define FRACTION_TOLERANCE 1e-14
#define DIGAMMA_SHIFT 10
#define CENTRAL_SIZE 120
#define CENTRAL_TERMS 30
#else
#define over quick_reciprocal
#define FRACTION_TOLERANCE 1e-6f
#define DIGAMMA_SHIFT 4
#define CENTRAL_SIZE 50
#define CENTRAL_TERMS 14
#endif
#define CENTRAL_WIDTH NUM(0.33)
#define FRACTION_STEPS 2000

// A polynomial's value at u, and its divided difference between u and v.
typedef struct {
    num value, secant;
} Secant;

FUNCTION Secant horner_step(Secant p, num coefficient, num u, num v) {
    const Secant next = {p.value * u + coefficient, p.secant * v + p.value};
    return next;
}

// log z - 1 / (2z) - digamma(z), as a polynomial in u = 1 / z^2 (DLMF 5.11.2).
FUNCTION Secant digamma_series(num u, num v) {
    Secant p = {NUM(1.0 / 240), 0};
#if NUM_IS_DOUBLE
    p.value = -1.0 / 12;
    p = horner_step(horner_step(horner_step(p, 691.0 / 32760, u, v), -1.0 / 132, u, v), 1.0 / 240, u, v);
#endif
    p.value = -p.value, p.secant = -p.secant;
    p = horner_step(horner_step(p, NUM(1.0 / 252), u, v), NUM(-1.0 / 120), u, v);
    return horner_step(horner_step(p, NUM(1.0 / 12), u, v), 0, u, v);
}

// The recurrence's terms 1 / (a + k) are taken in pairs from both ends, which halves the divisions.
FUNCTION num positive_digamma(num a) {
    const num u = over(a + DIGAMMA_SHIFT), middle = a + NUM(DIGAMMA_SHIFT - 1) / 2;
    num pairs = 0;
    UNROLLED for (int k = DIGAMMA_SHIFT / 2; k < DIGAMMA_SHIFT; k++)
        pairs += over((a + k) * (a + (DIGAMMA_SHIFT - 1 - k)));
    return log(a + DIGAMMA_SHIFT) - (u / 2 + digamma_series(u * u, 0).value + 2 * pairs * middle);
}

// digamma(total) - digamma(a), where total = a + gap. Every term has the gap as a factor, so the result is accurate
// even if the gap is tiny.
FUNCTION num digamma_rise(num a, num gap, num total) {
    const num u = over(a + DIGAMMA_SHIFT), v = over(total + DIGAMMA_SHIFT);
    num sum = gap * v * u * (NUM(0.5) + (u + v) * digamma_series(u * u, v * v).secant);
    UNROLLED for (int k = 0; k < DIGAMMA_SHIFT; k++) sum += gap * over(total + k) * over(a + k);
    return log1p(gap * u) + sum;
}

// Near the mean of a narrow distribution, where the fractions converge slowly. With mean mu = 1 - nu, size m = a nu and
// tau = (x - mu) / (mu nu), the slope S obeys  m tau S = (1 + nu tau)(1 - mu tau) dS/dtau + log(1 + nu tau) + constant.
// Matching powers of tau gives a recurrence, run downwards from zeros: an asymptotic series in 1 / m.
FUNCTION num central_slope(num mu, num nu, num size, num tau) {
    num power = 1, powers[CENTRAL_TERMS], above = 0, here = 0, sum = 0;  // The coefficients are divided by nu.
    UNROLLED for (int k = 0; k < CENTRAL_TERMS; k++, power *= -nu) powers[k] = power;
    UNROLLED for (int k = CENTRAL_TERMS; k >= 1; k--) {
        const num driven = (k + 1) * above + k * (nu - mu) * here + powers[k - 1] * NUM(1.0 / k);
        above = here;
        here = driven * over(size + (k - 1) * (mu * nu));
        sum = sum * tau + here;
    }
    return nu * sum;
}

// A value, and its derivative in one parameter.
typedef struct {
    num value, slope;
} Dual;

FUNCTION Dual dual(num value, num slope) {
    const Dual made = {value, slope};
    return made;
}

FUNCTION Dual times(Dual p, Dual q) { return dual(p.value * q.value, p.slope * q.value + p.value * q.slope); }

// Steed's method for  beta_0 + alpha_1 / (beta_1 + alpha_2 / (beta_2 + ...)).
typedef struct {
    Dual sum, change, ratio;
} Fraction;

FUNCTION Fraction fraction_step(Fraction f, Dual alpha, Dual beta, int is_first) {
    const Dual carried = times(alpha, f.ratio);
    const num ratio = over(beta.value + carried.value);
    f.ratio = dual(ratio, -(beta.slope + carried.slope) * ratio * ratio);
    f.change = times(f.ratio, is_first ? alpha : times(dual(-carried.value, -carried.slope), f.change));
    f.sum = dual(f.sum.value + f.change.value, f.sum.slope + f.change.slope);
    return f;
}

FUNCTION Fraction fraction_start(Dual beta) {
    const Fraction f = {beta, dual(0, 0), dual(0, 0)};
    return f;
}

// Whether the sum, and the derivative of w / sum, have converged. `score` is the derivative of log w. It is also true
// if they are NaN, which ends the loop.
FUNCTION int has_settled(Fraction f, num score) {
    const num scale = fabs(score * f.sum.value) + fabs(f.sum.slope);
    return !((fabs(f.change.value) > FRACTION_TOLERANCE * fabs(f.sum.value)) |
             (fabs(f.change.slope) > FRACTION_TOLERANCE * scale));
}

// The fraction for w / (a times the lower tail), and its derivative in a or, if `in_b`, in b. It is DiDonato and
// Morris's (Algorithm 708, 1992), which takes lambda = a y - b x and so does not cancel. The gamma has x = 0 and y = 1.
typedef struct {
    num a, bx, x, y;
    int in_b;
} Lower;

// Here and in a step, r = 1 / (a + 2 m - 1), and `next` is the next step's r.
FUNCTION Fraction lower_start(Lower p, num r) {
    // The leading term's derivative in a is written so that y does not cancel.
    return fraction_start(dual((p.a * p.y - p.bx + 1) * r, p.in_b ? -p.x * r : (p.bx - p.x) * r * r));
}

FUNCTION Fraction lower_step(Fraction f, Lower p, num m, num r, num next, int is_first) {
    const num a = p.a, bx = p.bx, x = p.x, y = p.y, da = p.in_b ? 0 : 1, dbx = p.in_b ? x : 0;
    const num lambda = a * y - bx, dlambda = da * y - dbx, rise = ((a + (m - 1)) * x + bx) * r, fall = bx - m * x;
    const Dual weight = is_first ? dual(r, -da * r * r) : dual(m * ((a + (m - 1)) * r), da * m * m * r * r);
    const Dual alpha = times(times(weight, dual(rise, (x - da * rise) * r)), dual(fall, dbx));
    const Dual main = times(dual((a + m) * next, da * (m + 1) * next * next), dual(lambda + 1 + m * (1 + y), dlambda));
    const Dual denominator = dual(m + m * fall * r + main.value, m * r * (dbx - da * fall * r) + main.slope);
    return fraction_step(f, alpha, denominator, is_first);
}

FUNCTION Dual lower_fraction(Lower p, num score) {
    num r = over(p.a + 1);
    Fraction f = lower_start(p, r);
    for (num m = 1; m <= FRACTION_STEPS; m++) {
        const num next = over(p.a + (2 * m + 1));
        f = lower_step(f, p, m, r, next, m == 1);
        if (has_settled(f, score)) return f.sum;
        r = next;
    }
    return dual(NAN, NAN);
}

// w / (the gamma's upper tail), and its derivative in a, by Legendre's fraction (DLMF 8.9.2).
FUNCTION Fraction upper_start(num a, num x) { return fraction_start(dual(x - a + 1, -1)); }

FUNCTION Fraction upper_step(Fraction f, num a, num x, num m, int is_first) {
    return fraction_step(f, dual(m * (a - m), m), dual(x - a + (2 * m + 1), -1), is_first);
}

FUNCTION Dual upper_fraction(num a, num x, num score) {
    Fraction f = upper_start(a, x);
    for (num m = 1; m <= FRACTION_STEPS; m++) {
        f = upper_step(f, a, x, m, m == 1);
        if (has_settled(f, score)) return f.sum;
    }
    return dual(NAN, NAN);
}

// The tail whose fraction converges sooner is w / (scale * sum).
typedef struct {
    int is_upper;
    num scale, sum, slope;
} Tail;

FUNCTION Tail tail_of(int is_upper, num scale, Dual sum, num score) {
    const num inverse = over(sum.value), change = (score - sum.slope * inverse) * inverse * over(scale);
    const Tail tail = {is_upper, scale, sum.value, is_upper ? change : -change};
    return tail;
}

FUNCTION int is_past_the_mean(num a, num x) { return x - a > NUM(1.5); }

// A lower tail's score is that of w / a, which has no pole at a = 0.
FUNCTION num gamma_score(num a, num log_x, int is_upper) { return log_x - positive_digamma(is_upper ? a : a + 1); }

FUNCTION Lower gamma_lower(num a, num x) {
    const Lower made = {a, x, 0, 1, 0};
    return made;
}

FUNCTION Tail gamma_tail(num a, num x, num log_x) {
    const int is_upper = is_past_the_mean(a, x);
    const num score = gamma_score(a, log_x, is_upper);
    if (is_upper) return tail_of(1, 1, upper_fraction(a, x, score), score);
    return tail_of(0, a, lower_fraction(gamma_lower(a, x), score), score);
}

// Here y = 1 - x. The upper tail of Beta(a, b) at x is the lower tail of Beta(b, a) at y.
FUNCTION int is_past_the_middle(num a, num b, num x, num y) { return b * x - a * y > NUM(1.5) * (y - x); }

FUNCTION num beta_score(num a, num b, num log_x, int is_upper) {
    return log_x + digamma_rise(is_upper ? a : a + 1, is_upper ? b : b - 1, a + b);
}

FUNCTION Lower beta_lower(num a, num b, num x, num y, int is_upper) {
    const Lower made = {is_upper ? b : a, is_upper ? a * y : b * x, is_upper ? y : x, is_upper ? x : y, is_upper};
    return made;
}

FUNCTION Tail beta_tail(num a, num b, num x, num y, num log_x) {
    const int is_upper = is_past_the_middle(a, b, x, y);
    const num score = beta_score(a, b, log_x, is_upper);
    const Lower lower = beta_lower(a, b, x, y, is_upper);
    return tail_of(is_upper, lower.a, lower_fraction(lower, score), score);
}

// The arguments of `central_slope`.
typedef struct {
    num mu, nu, size, tau;
} Centred;

FUNCTION Centred gamma_centred(num a, num x) {
    const Centred made = {0, 1, a, (x - a) * over(a)};
    return made;
}

FUNCTION Centred beta_centred(num a, num b, num x, num y) {
    const num share = over(a + b), nu = b * share, size = a * nu;
    const Centred made = {a * share, nu, size, (b * x - a * y) * over(size)};
    return made;
}

FUNCTION int is_central(Centred c) { return (c.size >= CENTRAL_SIZE) & (fabs(c.tau) < CENTRAL_WIDTH); }

FUNCTION num gamma_slope(num a, num x, num log_x) {
    const Centred c = gamma_centred(a, x);
    return is_central(c) ? central_slope(c.mu, c.nu, c.size, c.tau) : gamma_tail(a, x, log_x).slope;
}

// For a small b the upper tail is nearly 1 and barely depends on a, so the fraction's derivative cancels. In the power
// series  y^b / (b B) (1 + b sum (1 - a)_n y^n / (n! (b + n))),  b is a factor of the derivative.
FUNCTION int needs_series(num a, num b, num x, num y) { return (b < 1) & is_past_the_middle(a, b, x, y); }

typedef struct {
    num sum;
    Dual term;
    int has_settled;
} Series;

FUNCTION Series series_start(num b, num score) {
    const Series made = {score * over(b), dual(1, 0), 0};
    return made;
}

FUNCTION Series series_step(Series s, num a, num b, num y, num score, num n) {
    const num share = y * over(n), weight = over(b + n);
    s.term = times(s.term, dual((n - a) * share, -share));
    s.sum += (score * s.term.value + s.term.slope) * weight;
    s.has_settled = !((fabs(score * s.term.value) + fabs(s.term.slope)) * weight > FRACTION_TOLERANCE * fabs(s.sum));
    return s;
}

FUNCTION num slope_for_small_b(num a, num b, num y, num log_x) {
    const num score = digamma_rise(a, b, a + b);
    Series s = series_start(b, score);
    for (num n = 1; n <= FRACTION_STEPS && !s.has_settled; n++) s = series_step(s, a, b, y, score, n);
    return s.sum * exp(-a * log_x);
}

FUNCTION num beta_slope(num a, num b, num x, num y, num log_x) {
    const Centred c = beta_centred(a, b, x, y);
    if (is_central(c)) return central_slope(c.mu, c.nu, c.size, c.tau);
    if (needs_series(a, b, x, y)) return slope_for_small_b(a, b, y, log_x);
    return beta_tail(a, b, x, y, log_x).slope;
}

// x and y = 1 - x, each at full precision, and their logarithms.
typedef struct {
    num x, y, log_x, log_y;
} Split;

FUNCTION Split split_at(num logit) {
    const num odds = exp(-fabs(logit)), large = over(1 + odds), log_large = -log1p(odds);
    const Split made = {logit < 0 ? odds * large : large, logit < 0 ? large : odds * large,
                        logit < 0 ? log_large + logit : log_large, logit < 0 ? log_large : log_large - logit};
    return made;
}

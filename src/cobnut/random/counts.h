// Poisson and binomial draws. The Poisson is the binomial's limit at p = 0, and shares its code; it has one operand, the
// rate, in `n`. A binomial with p above 1/2 counts its failures.
#define IS_BINOMIAL (OPERANDS == 2)
#define STREAM (IS_BINOMIAL ? BINOMIAL_STREAM : POISSON_STREAM)
#define REJECTED -1
#define SMALL_MEAN -2
#define LEAST_LARGE_MEAN 10
#define SHARP_MEAN R(0x1p120)  // From here up, the standard deviation is below float64's rounding.

// log Gamma(z) less Stirling's approximation (DLMF 5.11.1), for a whole number z >= 1.
CONSTANT real stirling_errors[16] = {STIRLING_ERRORS};
FUNCTION real stirling_error(real z) {
    const real r = quick_reciprocal(z), u = r * r;
    const real high = DOUBLE ? R(1.0 / 360) - u * (R(1.0 / 1260) - u * (R(1.0 / 1680) - u * R(1.0 / 1188))) : R(1.0 / 360);
    const real listed = stirling_errors[(int)((z > 0) & (z < 16) ? z : 0)];
    return z < 16 ? listed : r * (R(1.0 / 12) - u * high);
}

// z log(z / mean) + mean - z, where excess = z - mean is known to more digits than either.
FUNCTION real deviance(real z, real mean, real excess) {
    const real inverse = quick_reciprocal(mean), t = excess * inverse;
    const real high = R(1.0 / 30) - t * (R(1.0 / 42) - t * (R(1.0 / 56) - t * R(1.0 / 72)));
    const real series = excess * t * (R(1.0 / 2) - t * (R(1.0 / 6) - t * (R(1.0 / 12) - t * (R(1.0 / 20) - t * high))));
    const real direct = z * quick_log(z * inverse) - excess;
    return fabs(t) < R(DOUBLE ? 1.0 / 32 : 1.0 / 4) ? series : direct;
}

// The mass at k, by Loader's saddle-point form (2000). It is taken at k + 1 successes in n + 2 trials, then corrected,
// so that neither end is special. `others` is n - k, and `excess` is k less the mean.
FUNCTION real mass(real n, real p, real mean, real k, real others, real excess) {
    const real z = k + 1, gap = excess + 1 - 2 * p;
    real exponent = deviance(z, mean + 2 * p, gap) + stirling_error(z), square = z * R(0.15915494309189535);
    if (IS_BINOMIAL) {
        exponent += deviance(others + 1, (n + 2) * (1 - p), -gap) + stirling_error(others + 1) - stirling_error(n + 2);
        square *= (others + 1) * quick_reciprocal(n + 2);
    }
    return quick_exp(-exponent) * (quick_sqrt(square) * quick_reciprocal((mean + p) * (1 - p)));
}

// Transformed rejection, with the hat of Hormann's BTRS ("The generation of binomial random variates", 1993). Its height
// is ours, since we compare with the mass itself; a test checks that it covers every distribution. The proposal is a
// step from the mean's whole part, so it keeps its digits when the mean is huge.
FUNCTION real large_mean_attempt(real n, real p, int mirrored, Uniforms v) {
    const real mean = IS_BINOMIAL ? n * p : n, whole = floor(mean);
    const real fraction = IS_BINOMIAL ? fma(n, p, -whole) : mean - whole, carry = floor(fraction);
    const real b = R(1.15) + R(2.53) * quick_sqrt(mean * (1 - p)), a = R(-0.0873) + R(0.0248) * b + R(0.01) * p;
    const real edge = v.x.u < v.x.rest ? v.x.u : v.x.rest, far = quick_reciprocal(edge);
    const real step = floor((2 * a * far + b) * (v.x.u - R(0.5)) + (fraction - carry) + R(0.5));
    const real k = whole + (carry + step), others = (n - whole) - (carry + step);
    const real height = R(HAT_HEIGHT) + R(HAT_HEIGHT_TIMES_B) * quick_reciprocal(b);
    const real ratio = mass(n, p, mean, k, others, step - (fraction - carry)) * (a * far * far + b);
    const int accepted = (k >= 0) & (!IS_BINOMIAL | (others >= 0)) & (v.y.u * height < ratio);
    return accepted ? (mirrored ? others : k) : REJECTED;
}

// Zero is decided by an exponential variate, which resolves both a rare zero and a rare success. A positive count is
// found by inversion from the upper tail, where the uniform has most digits. The search spans a little more than the mass,
// so rounding can only cause another attempt, and never cuts the tail.
FUNCTION real small_mean_draw(real n, real p, u64 key, i64 index) {
    const real odds = p * quick_reciprocal(1 - p), top = IS_BINOMIAL ? n * odds : n;
    const real hazard = IS_BINOMIAL ? -n * log1p(-p) : n;
    for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
        const Uniforms v = uniforms(key, index, attempt, STREAM);
        const real finer = DOUBLE ? 0 : (v.z.u - R(0.5)) * R(0x1p-32);
        if (attempt == 0 && exponential(v.x) + finer >= hazard) return 0;
        real left = -expm1(-hazard) * R(DOUBLE ? 1 + 0x1p-44 : 1 + 0x1p-17), term = top * quick_exp(-hazard);
        const real level = v.y.u * left, last = IS_BINOMIAL && n < 80 ? n : 80;
        for (real k = 1; k <= last; k++) {
            left -= term;
            if (level >= left) return k;
            term *= (top - k * odds) * quick_reciprocal(k + 1);
        }
    }
    return NAN;
}

FUNCTION real lesser_chance(real p) { return !IS_BINOMIAL ? 0 : p > R(0.5) ? 1 - p : p; }

FUNCTION int is_regular(real n, real p) {
    return (n >= 0) & (IS_BINOMIAL ? (n == floor(n)) & (p >= 0) & (p <= 1) & (n * lesser_chance(p) < SHARP_MEAN) : n < SHARP_MEAN);
}

FUNCTION real first_attempt(real n, real p, u64 key, i64 index) {
    const real drawn = large_mean_attempt(n, lesser_chance(p), p > R(0.5), uniforms(key, index, 0, STREAM));
    const real mean = IS_BINOMIAL ? n * lesser_chance(p) : n;
    return !is_regular(n, p) ? REJECTED : mean < LEAST_LARGE_MEAN ? SMALL_MEAN : drawn;
}

FUNCTION real later_attempts(FLAG_PARAMETERS, real n, real p, u64 key, i64 index) {
    if (!is_regular(n, p)) {
        if (n < 0 || (IS_BINOMIAL && n > floor(n))) return raise_flag(FLAGS, 0, n);
        return p < 0 || p > 1 ? raise_flag(FLAGS, 1, p) : IS_BINOMIAL ? n * p : n;
    }
    for (int attempt = 1; attempt < ATTEMPTS; attempt++) {
        const real drawn = large_mean_attempt(n, lesser_chance(p), p > R(0.5), uniforms(key, index, attempt, STREAM));
        if (drawn != REJECTED) return drawn;
    }
    return NAN;
}

#if OPERANDS == 2
#define CHANCE(i) p[i]
#else
#define CHANCE(i) 0
#endif

SAMPLER {
    SHARED_ARRAY(real, n, TILE);
    SHARED_ARRAY(real, p, IS_BINOMIAL ? TILE : 1);
    SHARED_ARRAY(real, drawn, TILE);
    SHARED_ARRAY(unsigned short, queue, TILE);
    FOR_TILES(number) {
        const Tile tile = TILE_AT(number);
        FOR_LANES_UNROLLED(i, tile.size) n[i] = READ(0, tile.first + i);
#if OPERANDS == 2
        FOR_LANES_UNROLLED(i, tile.size) p[i] = READ(1, tile.first + i);
#endif
        FOR_LANES(i, tile.size) drawn[i] = first_attempt(n[i], CHANCE(i), tile.key, tile.counter + i);
        for (int length = queue_marked(queue, drawn, tile.size, REJECTED), place = LANE; place < length; place += LANES) {
            const int i = queue[place];
            drawn[i] = later_attempts(FLAGS, n[i], CHANCE(i), tile.key, tile.counter + i);
        }
        for (int length = queue_marked(queue, drawn, tile.size, SMALL_MEAN), place = LANE; place < length; place += LANES) {
            const int i = queue[place];
            const real k = small_mean_draw(n[i], lesser_chance(CHANCE(i)), tile.key, tile.counter + i);
            drawn[i] = CHANCE(i) > R(0.5) ? n[i] - k : k;
        }
        TEAM_BARRIER();
        FOR_LANES_UNROLLED(i, tile.size) out[tile.first + i] = TO(RESULT, drawn[i]);
    }
}

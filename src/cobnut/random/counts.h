// Poisson and binomial draws. The Poisson is the binomial's limit at p = 0, and shares its code; it has one operand,
// the rate, in `n`. A binomial with p above 1/2 counts its failures.
#define IS_BINOMIAL (OPERANDS == 2)
#define STREAM (IS_BINOMIAL ? BINOMIAL_STREAM : POISSON_STREAM)
#define REJECTED -1
#define SMALL_MEAN -2
#define UNFINISHED -3
#define USUAL_STEPS 20
#define MOST_STEPS 64  // The mass beyond is under 10^-30.
#define LEAST_LARGE_MEAN 10
#define SHARP_MEAN R(0x1p120)  // From here up, the standard deviation is below float64's rounding.

// log Gamma(z) less Stirling's approximation: for z >= 16 (DLMF 5.11.1), and for any whole number z >= 1.
FUNCTION real stirling_series(real z) {
    const real r = quick_reciprocal(z), u = r * r;
    const real high = DOUBLE ? u * (R(1.0 / 1260) - u * (R(1.0 / 1680) - u * R(1.0 / 1188))) : 0;
    return r * (R(1.0 / 12) - u * (R(1.0 / 360) - high));
}

// This is a chain of selects, since not every host compiler vectorises a look-up in a table.
#define LISTED(k, value) error = z == k ? R(value) : error;
FUNCTION real stirling_error(real z) {
    real error = stirling_series(z);
    STIRLING_ERRORS
    return error;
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
        exponent += deviance(others + 1, (n + 2) * (1 - p), -gap) + stirling_error(others + 1) - stirling_series(n + 2);
        square *= (others + 1) * quick_reciprocal(n + 2);
    }
    return quick_exp(-exponent) * (quick_sqrt(square) * quick_reciprocal((mean + p) * (1 - p)));
}

// Transformed rejection, with the hat function of Hormann's BTRS ("The generation of binomial random variates", 1993).
// We compare with the mass itself, so the hat's height differs from the paper's; a test checks that it covers every
// distribution. The proposal is an offset from the mean's whole part, so it is accurate when the mean is huge.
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

// Whether the count is zero is decided by an exponential variate, which is accurate whether zero is very rare or almost
// certain. A positive count, up to `steps`, is found by inversion from the upper tail, where the uniform has most
// digits. The search spans a little more than the mass, so rounding can only cause another attempt, and never cuts off
// the tail.
#define MARGIN R(DOUBLE ? 0x1p-44 : 0x1p-17)
#define SEARCH_STEP(k) \
    left -= term, count += level < left ? R(1) : R(0), \
    term *= (IS_BINOMIAL ? (n - (k)) * odds : n) * (1 / (real)((k) + 1))
#define FIVE_STEPS(k) SEARCH_STEP(k), SEARCH_STEP(k + 1), SEARCH_STEP(k + 2), SEARCH_STEP(k + 3), SEARCH_STEP(k + 4)

FUNCTION real small_mean_attempt(real n, real p, int mirrored, int may_be_zero, int steps, Uniforms v) {
    const real odds = p * quick_reciprocal(1 - p), hazard = IS_BINOMIAL ? -n * lane_log1p(-p) : n;
    const real none = quick_exp(-hazard), finer = DOUBLE ? 0 : (v.z.u - R(0.5)) * R(0x1p-32);
    real left = hazard < R(0x1p-8) ? hazard * (1 + MARGIN) : 1 - none + MARGIN;
    real term = (IS_BINOMIAL ? n * odds : n) * none, count = 1;
    const real level = v.y.u * left;
    // Written out, because a loop inside a SIMD loop stops the host from vectorising it.
    FIVE_STEPS(1), FIVE_STEPS(6), FIVE_STEPS(11), FIVE_STEPS(16);
    for (int k = USUAL_STEPS + 1; k <= steps; k++) SEARCH_STEP(k);
    count = may_be_zero & (exponential(v.x) + finer >= hazard) ? 0 : count;
    return count > steps ? UNFINISHED : mirrored ? n - count : count;
}

FUNCTION real rarer_probability(real p) { return !IS_BINOMIAL ? 0 : p > R(0.5) ? 1 - p : p; }

// Which method an element needs: REJECTED for `try_large`, SMALL_MEAN for `try_small`, and UNFINISHED for `finish`.
FUNCTION real method_for(real n, real p) {
    const real mean = IS_BINOMIAL ? n * rarer_probability(p) : n;
    const int is_valid = (n >= 0) & (!IS_BINOMIAL | ((n == floor(n)) & (p >= 0) & (p <= 1)));
    return !(is_valid & (mean < SHARP_MEAN)) ? UNFINISHED : mean < LEAST_LARGE_MEAN ? SMALL_MEAN : REJECTED;
}

FUNCTION real try_large(real n, real p, u64 key, i64 index, int attempt) {
    return large_mean_attempt(n, rarer_probability(p), p > R(0.5), uniforms(key, index, attempt, STREAM));
}

FUNCTION real try_small(real n, real p, u64 key, i64 index, int attempt, int steps) {
    const Uniforms v = uniforms(key, index, attempt, STREAM);
    return small_mean_attempt(n, rarer_probability(p), p > R(0.5), attempt == 0, steps, v);
}

// The rare cases: bad, infinite and NaN parameters, and a search that did not end within the usual steps.
OUTLINED_FUNCTION real finish(FLAG_PARAMETERS, real n, real p, u64 key, i64 index) {
    if (n < 0 || (IS_BINOMIAL && n > floor(n))) return raise_flag(FLAGS, 0, n);
    if (p < 0 || p > 1) return raise_flag(FLAGS, 1, p);
    if (method_for(n, p) == UNFINISHED) return IS_BINOMIAL ? n * p : n;
    for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
        const real drawn = try_small(n, p, key, index, attempt, MOST_STEPS);
        if (drawn != UNFINISHED) return drawn;
    }
    return NAN;
}

// Stores the outcomes of a round of attempts, and keeps in the queue those that were rejected. Returns their number.
FUNCTION int store_round(SHARED Place *queue, int length, SHARED const real *outcomes, SHARED real *drawn) {
    int kept = 0;
    for (int base = 0; base < length; base += LANES) {
        const int place = base + LANE, i = place < length ? queue[place] : 0;
        if (place < length) drawn[i] = outcomes[place];
        TEAM_BARRIER();
        kept = team_append(queue, kept, i, place < length && outcomes[place] == REJECTED);
    }
    TEAM_BARRIER();
    return kept;
}

// A round packs the parameters of the queued elements together, and then overwrites each one's `n` with its outcome.
#define PROB(array, i) (IS_BINOMIAL ? array[IS_BINOMIAL * (i)] : 0)
#define ROUND(method, ...) \
    for (int place = LANE; place < length; place += LANES) { \
        outcomes[place] = n[queue[place]]; \
        if (IS_BINOMIAL) probs[place] = p[queue[place]]; \
    } \
    FOR_LANES(place, length) \
    outcomes[place] = \
        method(outcomes[place], PROB(probs, place), tile.key, tile.counter + queue[place], __VA_ARGS__); \
    length = store_round(queue, length, outcomes, drawn)

SAMPLER {
    SHARED_ARRAY(real, n, TILE);
    SHARED_ARRAY(real, p, IS_BINOMIAL ? TILE : 1);
    SHARED_ARRAY(real, drawn, TILE);
    SHARED_ARRAY(real, outcomes, TILE);
    SHARED_ARRAY(real, probs, IS_BINOMIAL ? TILE : 1);
    SHARED_ARRAY(Place, queue, TILE);
    FOR_TILES(number) {
        const Tile tile = TILE_AT(number);
        FOR_LANES_UNROLLED(i, tile.size) n[i] = READ(0, tile.first + i);
#if OPERANDS == 2
        FOR_LANES_UNROLLED(i, tile.size) p[i] = READ(1, tile.first + i);
#endif
        FOR_LANES_UNROLLED(i, tile.size) drawn[i] = method_for(n[i], PROB(p, i));
        int length = queue_marked(queue, drawn, tile.size, REJECTED);
        for (int attempt = 0; length && attempt < ATTEMPTS; attempt++) {
            ROUND(try_large, attempt);
        }
        length = queue_marked(queue, drawn, tile.size, SMALL_MEAN);
        ROUND(try_small, 0, USUAL_STEPS);
        for (int i = LANE; i < tile.size; i += LANES) {
            const real value = drawn[i] >= 0 ? drawn[i] : finish(FLAGS, n[i], PROB(p, i), tile.key, tile.counter + i);
            out[tile.first + i] = TO(RESULT, value);
        }
    }
}

// Gamma draws, by Marsaglia and Tsang, "A simple method for generating gamma variables", 2000. The gamma, beta,
// Dirichlet and LKJ kernels all use them.
//
// A draw is kept as core * exp(shift), so that it cannot underflow. For a >= 1 the shift is 0. For a < 1 the core is a
// Gamma(a + 1) draw, and the shift is log(U) / a.
#define REJECTED -1
#define LEAST_CONCENTRATION R(DOUBLE ? 1e-300 : 1e-36)  // Keeps the shift finite.

#define BY_SERIES(t) (fabs(t) < R(DOUBLE ? 1.0 / 64 : 1.0 / 4))

// log(1 + t) - t + t^2 / 2 - t^3 / 3, given its first term.
FUNCTION real log1p_remainder(real t, real logarithm) {
    const real high = R(1.0 / 7) - t * (R(1.0 / 8) - t * (R(1.0 / 9) - t * R(1.0 / 10)));
    const real series = t * t * t * t * (t * (R(1.0 / 5) - t * (R(1.0 / 6) - t * high)) - R(1.0 / 4));
    const real direct = logarithm - t * (1 - t * (R(1.0 / 2) - t * R(1.0 / 3)));
    return BY_SERIES(t) ? series : direct;
}

// The paper's log acceptance ratio, x^2 / 2 + d (1 - v + log v), cancels when d is large. It equals 3 d times the
// remainder.
FUNCTION int gamma_accepts(real d, real t, real u) {
#if DOUBLE && LANES > 1
    // A GPU's quick float32 logarithms decide nearly every case, and only the rest need float64. Each errs by under
    // 4e-7 max(1, |log|), and |log u| < 37.
    const real gap = d * (3 * log1p_remainder(t, quick_log((float)(1 + t)))) - quick_log((float)u);
    if (!(fabs(gap) <= 1e-4 + (BY_SERIES(t) ? 0 : 4e-6 * d))) return gap > 0;
#endif
    return quick_log(u) < d * (3 * log1p_remainder(t, quick_log(1 + t)));
}

FUNCTION real gamma_attempt(real a, Uniforms v) {
    const real d = a + (a < 1 ? R(2.0 / 3) : R(-1.0 / 3));
    const real t = normal_of(v.x, v.y) * quick_rsqrt(d) * R(1.0 / 3);
    const real core = t < R(-0.25) ? d * (1 + t) * (1 + t) * (1 + t) : d + d * t * (3 + t * (3 + t));
    const int accepted = (t > -1) & gamma_accepts(d, t, v.z.u) & (a >= 0) & (a < INFINITY);
    return accepted ? core : REJECTED;
}

FUNCTION real gamma_shift(real a, Uniform v) {
    const real shift = -exponential(v) * quick_reciprocal(a < LEAST_CONCENTRATION ? LEAST_CONCENTRATION : a);
    return a < 1 ? shift : 0;
}

FUNCTION real gamma_core(FLAG_PARAMETERS, int message, real a, u64 key, i64 index, int attempt, int stream) {
    if (a < 0) return raise_flag(FLAGS, message, a);
    if (!(a < INFINITY)) return a;
    for (; attempt < ATTEMPTS; attempt++) {
        const real core = gamma_attempt(a, uniforms(key, index, attempt, stream));
        if (core != REJECTED) return core;
    }
    return NAN;
}

FUNCTION void first_gamma_attempt(real a, u64 key, i64 index, int stream, SHARED real *core, SHARED real *shift) {
    const Uniforms v = uniforms(key, index, 0, stream);
    *core = gamma_attempt(a, v);
    *shift = gamma_shift(a, v.w);  // Acceptance does not depend on v.w, so a retry can keep this shift.
}

// Draws a tile whose concentrations are `a`. A negative one raises message number `stream`.
FUNCTION void draw_gammas(FLAG_PARAMETERS, Tile tile, int stream, SHARED const real *restrict a,
                          SHARED real *restrict core, SHARED real *restrict shift, SHARED Place *queue) {
    FOR_LANES(i, tile.size) first_gamma_attempt(a[i], tile.key, tile.counter + i, stream, core + i, shift + i);
    const int length = queue_marked(queue, core, tile.size, REJECTED);
    for (int place = LANE; place < length; place += LANES) {
        const int i = queue[place];
        core[i] = gamma_core(FLAGS, stream, a[i], tile.key, tile.counter + i, 1, stream);
    }
    TEAM_BARRIER();
}

// A kernel declares the arrays once, and then draws a tile of operand k from stream k.
#define GAMMA_ARRAYS \
    SHARED_ARRAY(real, a, TILE); \
    SHARED_ARRAY(real, core, TILE); \
    SHARED_ARRAY(real, shift, TILE); \
    SHARED_ARRAY(Place, queue, TILE)
#define DRAW_GAMMAS(k, core, shift) \
    TEAM_BARRIER(); \
    FOR_LANES_UNROLLED(i, tile.size) a[i] = READ(k, tile.first + i); \
    draw_gammas(FLAGS, tile, k, a, core, shift, queue)

// The slopes of incomplete.h for a tile of points, in the host's SIMD registers. The includer defines IS_BETA.
//
// The points are sorted by the method that they need. Those of one method take a few steps together, and then the ones
// that have converged leave, so the registers stay full. Every loop covers whole registers: a scalar remainder could
// round differently, and a result would then depend on its neighbours.
#if LANES == 1
#define COLUMNS 256
#define FOR_COLUMNS(i, n) \
    for (int base = 0; base < (n); base += SIMD_WIDTH) SIMD_LOOP for (int i = base; i < base + SIMD_WIDTH; i++)
#define STEPS_A_PASS (NUM_IS_DOUBLE ? 4 : 2)

// The upper tail has Legendre's fraction for the gamma, and the series in a small b for the beta.
enum { CENTRAL, LOWER_TAIL, UPPER_TAIL, NO_METHOD };

// A table has a column for each point, and these rows. The first five describe the point, and the rest its sum.
enum { B, Y, LOG_X, A, X, SCORE, TOTAL, TOTAL_SLOPE, CHANGE, CHANGE_SLOPE, RATIO, RATIO_SLOPE, NEXT_R, IN_B, ROWS };
#define POINT_ROWS SCORE
typedef num Row[COLUMNS];

FUNCTION Centred centred_at(Row *t, int i) {
    return IS_BETA ? beta_centred(t[A][i], t[B][i], t[X][i], t[Y][i]) : gamma_centred(t[A][i], t[X][i]);
}

FUNCTION num method_at(Row *t, int i) {
    const num a = t[A][i], x = t[X][i];
    const int is_upper = IS_BETA ? needs_series(a, t[B][i], x, t[Y][i]) : is_past_the_mean(a, x);
    const num summed = is_upper ? NUM(UPPER_TAIL) : NUM(LOWER_TAIL);
    return is_central(centred_at(t, i)) ? NUM(CENTRAL) : summed;
}

FUNCTION Fraction fraction_at(Row *t, int i) {
    return (Fraction){dual(t[TOTAL][i], t[TOTAL_SLOPE][i]), dual(t[CHANGE][i], t[CHANGE_SLOPE][i]),
                      dual(t[RATIO][i], t[RATIO_SLOPE][i])};
}

// A sum that has converged gets changes of zero. Further steps then add nothing, and make no slow subnormal numbers.
FUNCTION void keep_change(Row *t, int i, Dual change, int is_done) {
    t[CHANGE][i] = is_done ? 0 : change.value, t[CHANGE_SLOPE][i] = is_done ? 0 : change.slope;
}

FUNCTION void keep_fraction(Row *t, int i, Fraction f) {
    t[TOTAL][i] = f.sum.value, t[TOTAL_SLOPE][i] = f.sum.slope;
    t[RATIO][i] = f.ratio.value, t[RATIO_SLOPE][i] = f.ratio.slope;
    keep_change(t, i, f.change, has_settled(f, t[SCORE][i]));
}

FUNCTION void keep_series(Row *t, int i, Series s) {
    t[TOTAL][i] = s.sum;
    keep_change(t, i, s.term, s.has_settled);
}

// The gamma's lower tail is w / a times the sum over n of x^n / ((a + 1) ... (a + n)) (DLMF 8.7.1). That has more terms
// than the fraction has steps, but the terms of a pass share one division, and all are positive. With x and the factors
// in units of a + 1, so that nothing overflows, Horner's rule gives their sum as n / q times the term before them, and
// the fall of that ratio with a as fall / q^2.
#define TERMS_A_PASS (2 * STEPS_A_PASS)
enum { TERM = CHANGE, TERM_FALL = CHANGE_SLOPE, UNIT = RATIO };  // TERM_FALL is -d log(term) / da.

FUNCTION int add_terms_at(Row *t, int i, num before) {
    const num unit = t[UNIT][i], x = t[X][i] * unit;
    num n = 0, fall = 0, q = 1, q_slope = 0, power = 1;
    UNROLLED for (int k = TERMS_A_PASS - 1; k >= 0; k--) {
        const num factor = 1 + (before + k) * unit, whole = x * (q + n);
        fall = x * factor * fall + whole * q, n = whole;
        q_slope = q_slope * factor + q, q *= factor;
        if (k % 2) power *= x * x;
    }
    const num inverse = over(q), share = t[TERM][i] * inverse, score = fabs(t[SCORE][i]);
    const num total = t[TOTAL][i] += share * n;
    const num slope = t[TOTAL_SLOPE][i] -= share * (t[TERM_FALL][i] * n + fall * inverse * unit);
    const num term = share * power, term_fall = t[TERM_FALL][i] += q_slope * inverse * unit;
    // The terms after this one may add up to a few times its size.
    const num kept = term * (score + term_fall) > FRACTION_TOLERANCE / 16 * (score * total - slope) ? term : 0;
    return (t[TERM][i] = kept) == 0;
}

FUNCTION void start_gamma_at(int method, Row *t, int i) {
    const num a = t[A][i], x = t[X][i];
    t[SCORE][i] = gamma_score(a, t[LOG_X][i], method == UPPER_TAIL);
    if (method == UPPER_TAIL) return keep_fraction(t, i, upper_step(upper_start(a, x), a, x, 1, 1));
    t[TOTAL][i] = t[TERM][i] = 1, t[TOTAL_SLOPE][i] = t[TERM_FALL][i] = 0, t[UNIT][i] = over(a + 1);
}

// For the fraction, the rows A, B, X and Y become those of a `Lower`.
FUNCTION void start_beta_at(int method, Row *t, int i) {
    const num a = t[A][i], b = t[B][i], x = t[X][i], y = t[Y][i];
    if (method == UPPER_TAIL) {
        const num score = t[SCORE][i] = digamma_rise(a, b, a + b);
        keep_series(t, i, series_step(series_start(b, score), a, b, y, score, 1));
        return;
    }
    const int in_b = is_past_the_middle(a, b, x, y);
    const Lower p = beta_lower(a, b, x, y, in_b);
    const num r = over(p.a + 1), next = t[NEXT_R][i] = over(p.a + 3);
    t[SCORE][i] = beta_score(a, b, t[LOG_X][i], in_b);
    t[A][i] = p.a, t[B][i] = p.bx, t[X][i] = p.x, t[Y][i] = p.y, t[IN_B][i] = in_b ? NUM(1) : 0;
    keep_fraction(t, i, lower_step(lower_start(p, r), p, 1, r, next, 1));
}

// Takes the steps of one pass, and returns whether the sum has converged.
FUNCTION int advance_at(int method, Row *t, int i, num pass) {
    if (method == LOWER_TAIL && !IS_BETA) return add_terms_at(t, i, pass * TERMS_A_PASS);
    const num a = t[A][i], b = t[B][i], x = t[X][i], y = t[Y][i], m = 2 + pass * STEPS_A_PASS;
    Fraction f = fraction_at(t, i);
    if (method == UPPER_TAIL && IS_BETA) {
        Series s = {f.sum.value, f.change, 0};
        UNROLLED for (int k = 0; k < STEPS_A_PASS; k++) s = series_step(s, a, b, y, t[SCORE][i], m + k);
        keep_series(t, i, s);
        return s.has_settled;
    }
    if (method == UPPER_TAIL) {
        UNROLLED for (int k = 0; k < STEPS_A_PASS; k++) f = upper_step(f, a, x, m + k, 0);
    } else {
        UNROLLED for (int k = 0; k < STEPS_A_PASS; k++) {
            const num r = t[NEXT_R][i], next = t[NEXT_R][i] = over(a + (2 * (m + k) + 1));
            f = lower_step(f, (Lower){a, b, x, y, t[IN_B][i] != 0}, m + k, r, next, 0);
        }
    }
    keep_fraction(t, i, f);
    return has_settled(f, t[SCORE][i]);
}

FUNCTION num slope_at(int method, Row *t, int i) {
    const Centred c = centred_at(t, i);
    const Dual sum = dual(t[TOTAL][i], t[TOTAL_SLOPE][i]);
    const num a = t[A][i], score = t[SCORE][i];
    if (method == CENTRAL) return central_slope(c.mu, c.nu, c.size, c.tau);
    if (method == UPPER_TAIL) return IS_BETA ? sum.value * exp(-a * t[LOG_X][i]) : tail_of(1, 1, sum, score).slope;
    return IS_BETA ? tail_of(t[IN_B][i] != 0, a, sum, score).slope : -(score * sum.value + sum.slope) / a;
}

// Takes steps until the totals of the first `length` columns have converged. Any that has not is NaN.
FUNCTION void converge(int method, Row *t, int length) {
    const int first_row = IS_BETA ? 0 : A, end_row = method == UPPER_TAIL ? NEXT_R : IS_BETA ? IN_B + 1 : UNIT + 1;
    SHARED_ARRAY(Row, active, ROWS);
    SHARED_ARRAY(i64, is_done, COLUMNS);
    Place origin[COLUMNS], leaving[COLUMNS];
    FOR_COLUMNS(i, length) {
        UNROLLED for (int row = first_row; row < end_row; row++) active[row][i] = t[row][i];
        origin[i] = i, t[TOTAL][i] = NAN;
    }
    for (int pass = 0; length && pass < FRACTION_STEPS / STEPS_A_PASS; pass++) {
        FOR_COLUMNS(i, length) is_done[i] = advance_at(method, active, i, pass);
        int count = 0;
        for (int i = 0; i < length; i++) count = team_append(leaving, count, i, is_done[i]);
        while (count) {  // The last column fills each gap.
            const int i = leaving[--count], last = --length;
            t[TOTAL][origin[i]] = active[TOTAL][i], t[TOTAL_SLOPE][origin[i]] = active[TOTAL_SLOPE][i];
            origin[i] = origin[last];
            UNROLLED for (int row = first_row; row < end_row; row++) active[row][i] = active[row][last];
        }
    }
}

// Fills in the `slopes` of those of the `size` points that need `method`.
FUNCTION void slopes_by(int method, Row *points, const int *methods, int size, num *slopes) {
    SHARED_ARRAY(Row, t, ROWS);
    SHARED_ARRAY(num, found, COLUMNS);
    Place queue[COLUMNS];
    int length = 0;
    for (int i = 0; i < size; i++) length = team_append(queue, length, i, methods[i] == method);
    for (int i = 0; i < length || i % SIMD_WIDTH; i++) {
        const int place = queue[i < length ? i : 0];
        UNROLLED for (int row = IS_BETA ? 0 : LOG_X; row < POINT_ROWS; row++) t[row][i] = points[row][place];
    }
    if (method != CENTRAL) {
        FOR_COLUMNS(i, length) IS_BETA ? start_beta_at(method, t, i) : start_gamma_at(method, t, i);
        converge(method, t, length);
    }
    FOR_COLUMNS(i, length) found[i] = slope_at(method, t, i);
    for (int i = 0; i < length; i++) slopes[queue[i]] = found[i];
}
#endif

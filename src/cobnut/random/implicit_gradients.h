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

#if LANES == 1
// The same on the host, where a tile is computed at once. Each function fills a column of `points`, and returns the
// factor between its slope and the result.
FUNCTION real log_gamma_slope_point(Row *points, int i, real a, real log_x) {
    points[A][i] = a, points[X][i] = exp(log_x), points[LOG_X][i] = log_x;
    return 1;
}

FUNCTION real logit_beta_slope_point(Row *points, int i, real a, real b, real logit) {
    const Split s = split_at(logit);
    points[A][i] = a, points[B][i] = b, points[X][i] = s.x, points[Y][i] = s.y, points[LOG_X][i] = s.log_x;
    return 1;
}

FUNCTION real gamma_grad_point(Row *points, int i, real a, real x) {
    points[A][i] = a, points[X][i] = x, points[LOG_X][i] = log(x);
    return x;
}

FUNCTION real beta_grad_point(Row *points, int i, real a, real b, real x) {
    points[A][i] = a, points[B][i] = b, points[X][i] = x, points[Y][i] = 1 - x, points[LOG_X][i] = log(x);
    return x * (1 - x);
}

#if IS_BETA
#define OPERANDS_AT(i) given[0][i], given[1][i], given[2][i]
#else
#define OPERANDS_AT(i) given[0][i], given[1][i]
#endif

// Bad values, the ends of a range, and an a whose reciprocal overflows get no method, and are left to `element`.
FUNCTION num method_of(Row *points, int i, real factor) {
    const real a = points[A][i], method = method_at(points, i);
    const int is_moderate = (a >= R(DOUBLE ? 0x1p-1022 : 0x1p-126)) & (a < INFINITY);
    return (factor > 0) & is_moderate & (!IS_BETA || points[B][i] > 0) ? method : R(NO_METHOD);
}

#define HAS_OWN_KERNEL
KERNEL(run, FLAG_PARAMETERS, i64 count, i64 option, RESULT *restrict out, OPERAND_PARAMETERS) {
    SHARED_ARRAY(Row, given, OPERANDS);
    SHARED_ARRAY(Row, points, POINT_ROWS);
    SHARED_ARRAY(real, factors, COLUMNS);
    SHARED_ARRAY(real, slopes, COLUMNS);
    SHARED_ARRAY(int, methods, COLUMNS);
    for (i64 first = WORKER * COLUMNS; first < count; first += WORKERS * COLUMNS) {
        const int size = count - first < COLUMNS ? count - first : COLUMNS;
        FOR_LANES(i, size) {
            given[0][i] = READ(0, first + i), given[1][i] = READ(1, first + i);
#if IS_BETA
            given[2][i] = READ(2, first + i);
#endif
        }
        for (int i = size; i % SIMD_WIDTH; i++)
            for (int k = 0; k < OPERANDS; k++) given[k][i] = given[k][0];
        FOR_COLUMNS(i, size) methods[i] = method_of(points, i, factors[i] = point(points, i, OPERANDS_AT(i)));
        slopes_by(CENTRAL, points, methods, size, slopes);
        slopes_by(LOWER_TAIL, points, methods, size, slopes);
        slopes_by(UPPER_TAIL, points, methods, size, slopes);
        for (int i = 0; i < size; i++) {
            const real result = methods[i] == NO_METHOD ? element(FLAGS, 0, OPERANDS_AT(i)) : factors[i] * slopes[i];
            out[first + i] = TO(RESULT, result);
        }
    }
}
#endif

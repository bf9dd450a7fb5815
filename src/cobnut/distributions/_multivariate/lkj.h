// The log density of an LKJ Cholesky factor, and its gradients. See lkj_density.py for the formulas. Operand 0 is the
// concentration eta, with one element for each of the `count` dense factors of `size` x `size`.

// lgamma(x + 1/2) - lgamma(x) for x > 0, or its derivative: a recurrence up to 30, then the asymptotic series.
FUNCTION wide half_step(wide x, int derivative) {
    wide ratio = 1, slope = 0;
    for (; x < 30; x += 1) {
        if (derivative) slope += 0.5 / (x * (x + 0.5));
        else ratio *= x / (x + 0.5);
    }
    const wide r = 1 / x, s = r * r;
    if (derivative) return slope + r / 2 + s * (1.0 / 8 - s * (1.0 / 64 - s * (1.0 / 128 - s * (17.0 / 2048))));
    return log(ratio * sqrt(x)) - r * (1.0 / 8 - s * (1.0 / 192 - s * (1.0 / 640 - s * (17.0 / 14336))));
}

FUNCTION wide exponent(int row, int size, wide eta) { return 2 * eta + (size - 3 - row); }

// The logarithm of the normalising constant, or its derivative in eta.
FUNCTION wide log_constant(int size, wide eta, int derivative) {
    if (!(eta > 0)) return NAN;
    wide total = derivative ? 0 : -1.1447298858494002 * size * (size - 1) / 4;  // log(pi)
    for (int row = 1; row < size; row++) {
        const wide x = eta + 0.5 * (row - 1), power = (row + 1) / 2;
        total += derivative ? power / x : power * log(x);
    }
    return total - size / 2 * half_step(eta + 0.5 * (size - 1), derivative);
}

// Zero for a row of a correlation factor. Otherwise it raises the flag, and is NaN.
FUNCTION real checked_row(FLAG_PARAMETERS, GLOBAL const real *entries, int row, int size) {
    real squares = 0, stray = 0;
    for (int column = 0; column < size; column++) {
        const real entry = entries[column];
        squares += entry * entry;
        stray = column > row && entry != 0 ? entry : stray;
    }
    if (stray != 0) return raise_flag(FLAGS, 0, stray);
    if (!(entries[row] > 0)) return raise_flag(FLAGS, 1, entries[row]);
    return fabs(squares - 1) <= 2 * R(ALLOWANCE) ? 0 : raise_flag(FLAGS, 2, sqrt(squares));
}

#if LANES > 1  // The host's kernels are in lkj_host.h.
#define SMALL 16  // A lane owns a factor up to this size, and a team shares a larger one by rows.

// destination[i] = weight * (the constant, or its derivative, plus the sum of `term` over the rows of factor i).
#define SUM_OVER_ROWS(term, derivative, weight, destination) \
    wide last_eta = NAN, normaliser = NAN; \
    const int sharers = size > SMALL ? LANES : 1, at_once = LANES / sharers; \
    for (i64 i = WORKER * at_once + LANE / sharers; i < count; i += WORKERS * at_once) { \
        const wide eta = READ(0, i); \
        if (eta != last_eta) normaliser = log_constant(size, last_eta = eta, derivative); \
        wide total = 0; \
        for (int row = LANE % sharers; row < size; row += sharers) { \
            GLOBAL const real *entries = factors + (i * size + row) * size; \
            const wide log_diagonal = row ? log(entries[row]) : 0; \
            total += term; \
        } \
        if (sharers > 1) { TEAM_REDUCE(SUM, &total, 1, exchange); } \
        if (LANE % sharers == 0) destination[i] = (real)(weight * (normaliser + total)); \
    }

#if OPERANDS == 1

KERNEL(run, FLAG_PARAMETERS, i64 count, i64 dim, GLOBAL const real *factors, GLOBAL real *log_density,
       OPERAND_PARAMETERS) {
    SHARED_ARRAY(wide, exchange, LANES);
    const int size = (int)dim;
    SUM_OVER_ROWS(exponent(row, size, eta) * log_diagonal + (VALIDATES ? checked_row(FLAGS, entries, row, size) : 0),
                  0, 1, log_density)
}

#else

// Operand 1 is the gradient of the result. The pointer to a gradient that is not wanted is null.
KERNEL(run, FLAG_PARAMETERS, i64 count, i64 dim, GLOBAL const real *factors, GLOBAL real *factor_gradient,
       GLOBAL real *eta_gradient, OPERAND_PARAMETERS) {
    SHARED_ARRAY(wide, exchange, LANES);
    const int size = (int)dim;
    // A team zeroes the gradients of its share of the factors, and then fills in their diagonals.
    const i64 share = (count + WORKERS - 1) / WORKERS, first = WORKER * share;
    const i64 lines = !factor_gradient ? 0 : ((first + share < count ? first + share : count) - first) * size;
    for (i64 place = LANE; place < lines * size; place += LANES) factor_gradient[first * size * size + place] = 0;
    TEAM_BARRIER();
    for (i64 line = LANE; line < lines; line += LANES) {
        const i64 i = first + line / size, row = line % size, place = (i * size + row) * size + row;
        if (row) factor_gradient[place] = READ(1, i) * (real)exponent((int)row, size, READ(0, i)) / factors[place];
    }
    if (!eta_gradient) return;
    SUM_OVER_ROWS(2 * log_diagonal, 1, READ(1, i), eta_gradient)
}
#endif
#endif

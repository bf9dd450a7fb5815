// A metric that is not diagonal has the inverse R diag(variance) Rᵀ. The momentum stays in the frame where it is
// diagonal, so the tree never knows: the gradient becomes a *force* by Rᵀ, and a move goes back by R.
//
// The pool holds the variances and then two tables of POOL_ROWS rows. If METRIC_IS_DENSE they are Rᵀ - I and R - I.
// Otherwise they are A and B, with R = I + Aᵀ B, and the rank is a multiple of four.

FUNCTION wide bounded_variance(wide variance) { return variance < 1e-30 ? 1e-30 : variance > 1e30 ? 1e30 : variance; }

FUNCTION int is_rotated(const Chain *c) { return POOL_ROWS && c->metric_rank; }

FUNCTION WORK real *force_of(const Chain *c, Vectors v) { return is_rotated(c) ? v.force : v.gradient; }

// to += R from, or Rᵀ from.
FUNCTION void add_rotated(const Chain *c, const Settings *s, Vectors v, WORK real *restrict to,
                          WORK const real *restrict from, int transposed) {
    GLOBAL const real *restrict outer = s->pool + (1 + transposed * POOL_ROWS) * STRIDE;
#if METRIC_IS_DENSE
    TEAM_BARRIER();
    FOR_LANES(i, SPAN) {
        real sum = from[i];
        for (int j = 0; j < DIM; j++) sum += outer[j * STRIDE + i] * from[j];
        to[i] += sum;
    }
    TEAM_BARRIER();
#else
    GLOBAL const real *restrict inner = s->pool + (1 + !transposed * POOL_ROWS) * STRIDE;
    FOR_LANES_UNROLLED(i, SPAN) to[i] += from[i];
    for (int row = 0; row < c->metric_rank; row += 4, inner += 4 * STRIDE, outer += 4 * STRIDE) {
        wide w = 0, x = 0, y = 0, z = 0;
        FOR_LANES_UNROLLED(i, SPAN, reduction(+: w, x, y, z)) {
            w += inner[i] * from[i], x += inner[STRIDE + i] * from[i];
            y += inner[2 * STRIDE + i] * from[i], z += inner[3 * STRIDE + i] * from[i];
        }
        wide totals[] = {w, x, y, z};
        TEAM_REDUCE(SUM, totals, 4, v.exchange);
        const real first = totals[0], second = totals[1], third = totals[2], fourth = totals[3];
        FOR_LANES_UNROLLED(i, SPAN)
            to[i] += first * outer[i] + second * outer[STRIDE + i]
                     + third * outer[2 * STRIDE + i] + fourth * outer[3 * STRIDE + i];
    }
#endif
}

FUNCTION void find_force(const Chain *c, const Settings *s, Vectors v) {
    if (!is_rotated(c)) return;
    FOR_LANES(i, SPAN) v.force[i] = 0;
    add_rotated(c, s, v, v.force, v.gradient, 1);
}

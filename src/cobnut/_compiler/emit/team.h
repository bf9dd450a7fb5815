// Steps of a generated function that need more than a loop over lanes.
#define TABLE_PARAMETERS \
    GLOBAL const wide *READ_ONLY scalars, GLOBAL const real *READ_ONLY reals, GLOBAL const int *READ_ONLY indices
#define TABLES scalars, reals, indices

// Negative values count from the end. Whatever the value, NaN too, the result is a valid position.
FUNCTION int clamped_index(wide value, int extent) {
    const wide wrapped = value < 0 ? value + extent : value;
    return wrapped >= extent ? extent - 1 : wrapped > 0 ? (int)wrapped : 0;
}

// How many of `extent` positions fall to a team, if each takes `share`.
FUNCTION int share_of(int part, int share, int extent) {
    return extent - part * share < share ? extent - part * share : share;
}

// On the host, the first of each block of members among this team's share. The last block overlaps the one before it,
// so that none has a remainder. A share is never less than a block.
#define FOR_MEMBER_BLOCKS(first, part, parts, count, block) \
    for (int start = (int)((i64)(count) * (part) / (parts)), end = (int)((i64)(count) * ((part) + 1) / (parts)), first; \
         first = start + (block) < end ? start : end - (block), start < end; start += (block))

#if LANES == 1
FUNCTION int any_member(const int *flags, int count) {
    int any = 0;
    FOR_LANES(k, count, reduction(|: any)) any |= flags[k];
    return any;
}
#endif

// A sum of log1p(x), for x >= 0, kept as the product of the 1 + x, less 1; see logarithms.py. A target that cannot
// vectorise that, or whose `wide` has too little range, defines SUMS_LOGARITHMS.
#ifdef SUMS_LOGARITHMS
#define COMPOUND(product, x) product += lane_log1p(x)
#define RELIEVE(sum, product, limit) sum += product, product = 0
#else
#define COMPOUND(product, x) product += (x) + product * (x)
#define RELIEVE(sum, product, limit) if (!(product <= limit)) sum += log1p(product), product = 0
#endif

// totals[row][g] = the sum of partials[row][starts[g] : starts[g + 1]], or at those `places` if they are given. A lane
// owns a short group, and the team shares each long one; `long_groups` lists those, and is padded with -1. This team is
// one of `parts`.
#define PARTIAL(chunk) partials[has_places ? places[chunk] : chunk]
FUNCTION void sum_segments(WORK real *restrict totals, WORK const real *restrict partials, GLOBAL const int *starts,
                           GLOBAL const int *long_groups, GLOBAL const int *places, int has_places, int rows,
                           int groups, int chunks, int part, int parts, SHARED wide *exchange) {
    for (int row = 0; row < rows; row++, totals += groups, partials += chunks) {
        for (int group = part * LANES + LANE; group < groups; group += parts * LANES) {
            const int first = starts[group], end = starts[group + 1];
            if (end - first > LONG_SEGMENT) continue;
            real total = 0;
#if LANES == 1
            for (int chunk = first; chunk < end; chunk++) total += PARTIAL(chunk);
#else
            const int together = chunks > 4 * groups ? 8 : 4;  // So many loads wait for memory at once.
            ROLLED for (int chunk = first; chunk < end; chunk += together)
                UNROLLED for (int k = 0; k < 8; k++) total += k < together && chunk + k < end ? PARTIAL(chunk + k) : 0;
#endif
            totals[group] = total;
        }
        for (int place = parts - 1 - part; place < chunks / LONG_SEGMENT && long_groups[place] >= 0; place += parts) {
            const int group = long_groups[place], first = starts[group], count = starts[group + 1] - first;
            wide total = 0;
            FOR_LANES_UNROLLED(chunk, count, reduction(+: total)) total += PARTIAL(first + chunk);
            TEAM_REDUCE(SUM, &total, 1, exchange);
            if (LANE == 0) totals[group] = total;
        }
    }
}

FUNCTION wide fold(int operation, wide a, wide b) {
    if (operation != LOG_SUM_EXP) return operation == SUM ? a + b : a * b;
    return a == b && fabs(a) == INFINITY ? a : (a < b ? b : a) + log1p(exp(-fabs(a - b)));
}

// Folds `running` into values[first], values[first + stride], ... before `end`, and returns the last result.
FUNCTION wide scan_run(int operation, WORK real *values, int first, int end, int stride, wide running, int store) {
    for (int place = first; place < end; place++) {
        running = fold(operation, running, values[place * stride]);
        if (store) values[place * stride] = running;
    }
    return running;
}

// The running operation along the middle dimension of values[outer][length][inner].
FUNCTION void scan_in_place(int operation, WORK real *values, int outer, int length, int inner, SHARED wide *exchange) {
    const wide identity = operation == SUM ? 0 : operation == PRODUCT ? 1 : -INFINITY;
    const int rows = outer * inner, share = (length + LANES - 1) / LANES;
    if (rows * (2 * share + LANES) >= length) {  // A lane owns a row.
        for (int row = LANE; row < rows; row += LANES)
            scan_run(operation, values + row / inner * length * inner + row % inner, 0, length, inner, identity, 1);
        return;
    }
    // A lane owns a stretch of each row, and starts it from the totals of the stretches before.
    const int first = LANE * share, end = first + share < length ? first + share : length;
    for (int row = 0; row < rows; row++) {
        WORK real *start = values + row / inner * length * inner + row % inner;
        TEAM_BARRIER();
        exchange[LANE] = scan_run(operation, start, first, end, inner, identity, 0);
        TEAM_BARRIER();
        wide before = identity;
        for (int lane = 0; lane < LANE; lane++) before = fold(operation, before, exchange[lane]);
        scan_run(operation, start, first, end, inner, before, 1);
    }
    TEAM_BARRIER();  // The next sum writes `exchange` at once.
}

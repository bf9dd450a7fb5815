// The states of x' = A x + b before each of `length` steps, in the place of the b's; see parallel_scans.py. Each of the
// `size` components has a row, and so has each element of A, of `length` steps or else of one that serves for all.
//
// A lane composes the maps of a stretch of steps, the team scans those, and the lane then runs its stretch.
#if LANES > 1
#define MOST_COUPLED 4
#define EACH_COMPONENT(i) UNROLLED for (int i = 0; i < MOST_COUPLED; i++) if (i < size)
#define EACH_COLUMN(j) UNROLLED for (int j = 0; j <= MOST_COUPLED; j++) if (j < size || j == MOST_COUPLED)

// The last column is b.
typedef struct {
    wide at[MOST_COUPLED][MOST_COUPLED + 1];
} AffineMap;

// A factor of zero means that the step does not read that state, which may be NaN or infinite. And a product of many
// factors may overflow where the states, being zero, do not.
FUNCTION wide times_state(wide factor, wide x) {
    return factor == 0 || (x == 0 && fabs(factor) == INFINITY) ? 0 : factor * x;
}

// It stops short of underflow, so that a NaN or an infinity still reaches every state that reads it.
FUNCTION wide times_factor(wide later, wide earlier) {
    const wide product = times_state(later, earlier), least = sizeof(wide) == 8 ? 0x1p-1022 : 0x1p-126;
    return later != 0 && earlier != 0 && fabs(product) < least ? copysign(least, product) : product;
}

FUNCTION AffineMap composed(AffineMap later, AffineMap earlier, int size) {
    AffineMap both = later;
    EACH_COMPONENT(i) EACH_COLUMN(j) {
        wide total = j == MOST_COUPLED ? later.at[i][j] : 0;
        EACH_COMPONENT(k) {
            const wide a = later.at[i][k], b = earlier.at[k][j];
            total += j == MOST_COUPLED ? times_state(a, b) : times_factor(a, b);
        }
        both.at[i][j] = total;
    }
    return both;
}

// That of the lane `distance` before this one, if there is one.
FUNCTION AffineMap map_before(AffineMap own, int distance, int size, SHARED wide *exchange) {
    EACH_COMPONENT(i) EACH_COLUMN(j) {
        TEAM_BARRIER();
        exchange[LANE] = own.at[i][j];
        TEAM_BARRIER();
        own.at[i][j] = LANE >= distance ? exchange[LANE - distance] : i == j;
    }
    return own;
}

FUNCTION AffineMap map_of_step(WORK const real *shifts, WORK const real *factors, int size, int length, int row,
                               int step) {
    AffineMap map;
    EACH_COMPONENT(i) EACH_COLUMN(j)
        map.at[i][j] = j == MOST_COUPLED ? shifts[i * length + step] : factors[(i * size + j) * row + (row > 1) * step];
    return map;
}

#define affine_scan(states, factors, firsts, size, length, row, reverse) \
    scan_affine_maps(states, factors, firsts, size, length, row, reverse, exchange)

FUNCTION void scan_affine_maps(WORK real *states, WORK const real *factors, WORK const real *firsts, int size,
                               int length, int row, int reverse, SHARED wide *exchange) {
    // An odd share keeps the lanes in different banks of shared memory.
    const int share = (length + LANES - 1) / LANES | 1, first = LANE * share;
    const int end = first + share < length ? first + share : length;
    AffineMap own;
    EACH_COMPONENT(i) EACH_COLUMN(j) own.at[i][j] = LANE ? i == j : j == MOST_COUPLED ? firsts[i] : 0;
    for (int turn = first; turn < end; turn++)
        own = composed(map_of_step(states, factors, size, length, row, reverse ? length - 1 - turn : turn), own, size);
    ROLLED for (int distance = 1; distance < LANES; distance *= 2)
        own = composed(own, map_before(own, distance, size, exchange), size);
    own = map_before(own, 1, size, exchange);
    wide state[MOST_COUPLED], next[MOST_COUPLED];
    EACH_COMPONENT(i) state[i] = LANE ? own.at[i][MOST_COUPLED] : firsts[i];
    for (int turn = first; turn < end; turn++) {
        const int step = reverse ? length - 1 - turn : turn;
        const AffineMap map = map_of_step(states, factors, size, length, row, step);
        EACH_COMPONENT(i) {
            states[i * length + step] = state[i];
            next[i] = map.at[i][MOST_COUPLED];
            EACH_COMPONENT(j) next[i] += times_state(map.at[i][j], state[j]);
        }
        EACH_COMPONENT(i) state[i] = next[i];
    }
    TEAM_BARRIER();  // The next sum writes `exchange` at once.
}
#endif

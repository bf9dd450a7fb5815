// The usual statistics of many elements, on the host. It is the twin of `Chunk` in measures.py, whose names it uses.
// One element's draws stay in the cache throughout, and autocorrelations are found only as far as Geyer's rule asks.

#define LAGS_A_PASS 8
#define MOST_LAGS 512  // Beyond this an FFT is quicker,
#define MOST_MOVES 8   // and beyond this many moves a draw, a real sort.

typedef struct {
    int halves, length;  // Of the split chains.
    wide *means;         // Of each half.
    wide *centred;       // Each half less its mean, and then PADDING zeros, for a pass and a register.
} Split;

typedef struct {
    wide value;
    i64 place;
} Ranked;

// Integers that sort as the draws do, but for their last bits, which say where each draw came from.
KERNEL(make_keys, i64 rows, i64 size, i64 place_mask, const wide *draws, i64 *keys) {
    for (i64 row = 0; row < rows; row++, draws += size, keys += size) {
        FOR_LANES(i, (int)size) {
            const i64 bits = (i64)bits_of(draws[i]);
            keys[i] = ((bits < 0 ? bits ^ INT64_MAX : bits) & ~place_mask) | i;
        }
    }
}

// Orders the draws by their sorted keys, and then those that differ only in their last bits. Returns whether it could.
static int sort_draws(const wide *draws, const i64 *keys, i64 place_mask, const int *places, int size, Ranked *sorted) {
    i64 moves = 0;
    wide highest = -INFINITY;
    for (int i = 0; i < size; i++) {
        const Ranked next = {draws[keys[i] & place_mask], places[keys[i] & place_mask]};
        sorted[i] = next;
        if (__builtin_expect(next.value >= highest, 1)) {
            highest = next.value;
            continue;
        }
        int to = i;
        for (; to && sorted[to - 1].value > next.value; to--) sorted[to] = sorted[to - 1];
        sorted[to] = next;
        if ((moves += i - to) > (i64)MOST_MOVES * size) return 0;
    }
    return 1;
}

static wide quantile(const Ranked *sorted, int size, wide probability) {
    const wide place = (size - 1) * probability, share = place - floor(place);
    const wide low = sorted[(int)place].value, high = sorted[(int)ceil(place)].value;
    return share < 0.5 ? low + share * (high - low) : high - (1 - share) * (high - low);
}

// Puts each normal score in its draw's place. Tied values share the score of their average rank.
static void score(const Ranked *sorted, int size, const wide *table, wide *scores) {
    for (i64 first = 0; first < size; first++) {
        scores[sorted[first].place] = table[2 * first];
        if (__builtin_expect(first + 1 == size || sorted[first + 1].value > sorted[first].value, 1)) continue;
        i64 last = first + 1;
        while (last + 1 < size && sorted[last + 1].value == sorted[first].value) last++;
        for (i64 i = first; i <= last; i++) scores[sorted[i].place] = table[first + last];
        first = last;
    }
}

// The distances from the median, in order. Those on either side are in order already, and are merged from both ends
// at once, since each comparison must wait for the one before it. `size` is even.
static void fold(const Ranked *sorted, int size, Ranked *folded) {
    const wide median = sorted[size / 2 - 1].value / 2 + sorted[size / 2].value / 2;
    i64 below = size / 2 - 1, above = size / 2, lowest = 0, highest = size - 1;
    for (int i = 0; i < size / 2; i++) {
        const i64 is_below = median - sorted[below].value <= sorted[above].value - median;
        const i64 is_lowest = median - sorted[lowest].value > sorted[highest].value - median;
        const Ranked near = sorted[above + (-is_below & (below - above))];
        const Ranked far = sorted[highest + (-is_lowest & (lowest - highest))];
        folded[i] = (Ranked){fabs(near.value - median), near.place};
        folded[size - 1 - i] = (Ranked){fabs(far.value - median), far.place};
        below -= is_below, above += 1 - is_below, lowest += is_lowest, highest -= 1 - is_lowest;
    }
}

// Fills `split` from a series whose chains are `draws` long. Returns the variance of the halves' means.
static wide centre_halves(const wide *series, int draws, Split split) {
    wide mean = 0, squares = 0;
    for (int half = 0; half < split.halves; half++) {
        const wide *from = series + (i64)(half / 2) * draws + half % 2 * (draws - split.length);
        wide *to = split.centred + (i64)half * (split.length + PADDING), sum = 0;
        FOR_LANES(i, split.length, reduction(+: sum)) sum += from[i];
        const wide own = split.means[half] = sum / split.length;
        FOR_LANES(i, split.length) to[i] = from[i] - own;
        mean += own;
    }
    mean /= split.halves;
    for (int half = 0; half < split.halves; half++) squares += (split.means[half] - mean) * (split.means[half] - mean);
    return squares / (split.halves - 1);
}

// The autocovariances at LAGS_A_PASS lags from `first` on, averaged over the halves.
static void autocovariances(Split split, int first, wide *found) {
    Simd sums[LAGS_A_PASS] = {0};
    for (int half = 0; half < split.halves; half++) {
        const wide *x = split.centred + (i64)half * (split.length + PADDING);
        // A register may reach past the last pair, but then its later factors are zeros.
        for (int i = 0; i < split.length - first; i += SIMD_WIDTH) {
            SHORT_LOOP for (int lag = 0; lag < LAGS_A_PASS; lag++)
                sums[lag] += *(const Simd *)(x + i) * *(const Simd *)(x + i + first + lag);
        }
    }
    for (int lag = 0; lag < LAGS_A_PASS; lag++) {
        wide sum = 0;
        for (int lane = 0; lane < SIMD_WIDTH; lane++) sum += sums[lag][lane];
        found[lag] = sum / split.halves / split.length;
    }
}

static wide plain_rhat(const wide *scores, Split split) {
    const wide between = centre_halves(scores, 2 * split.length, split);
    wide squares = 0;
    FOR_LANES(i, split.halves * (split.length + PADDING), reduction(+: squares))
        squares += split.centred[i] * split.centred[i];
    return sqrt((split.length - 1.0) / split.length + between / (squares / split.halves / (split.length - 1)));
}

// As in ess.py. NaN if the sum needs more than MOST_LAGS.
static wide effective_size(const wide *series, int draws, Split split) {
    const wide between = centre_halves(series, draws, split), total = (wide)split.halves * split.length;
    wide covariances[LAGS_A_PASS], time = -1, least = INFINITY;
    autocovariances(split, 0, covariances);
    const wide within = covariances[0] * split.length / (split.length - 1), pooled = covariances[0] + between;
    if (!(pooled > 0)) return total;
    for (int lag = 0; lag < MOST_LAGS; lag += 2) {
        if (lag && lag % LAGS_A_PASS == 0) autocovariances(split, lag, covariances);
        const wide even = lag ? 1 - (within - covariances[lag % LAGS_A_PASS]) / pooled : 1;
        const wide pair = even + (1 - (within - covariances[lag % LAGS_A_PASS + 1]) / pooled);
        if (pair <= 0 || lag / 2 + 1 >= (split.length - 1) / 2)
            return total / fmax(time + (pair >= 0 ? even : fmax(even, 0)), 1 / log10(total));
        least = fmin(least, pair);
        time += 2 * least;
    }
    return NAN;
}

static wide tail_size(const wide *x, int size, int draws, wide bound, wide *series, Split split) {
    FOR_LANES(i, size) series[i] = x[i] <= bound;
    return effective_size(series, draws, split);
}

// The standard deviation and the two Monte Carlo errors, from deviations within [-1, 1].
static void measure_spread(const wide *x, int size, int draws, wide *series, Split split, wide *found) {
    const wide mean = found[MEAN], scale = fmax(found[HIGHEST] - mean, mean - found[LOWEST]);
    wide sum = 0, spread = 0;
    FOR_LANES(i, size, reduction(+: sum)) series[i] = (x[i] - mean) / scale, sum += series[i] * series[i];
    found[SD] = scale * sqrt(sum / (size - 1));
    found[MCSE_MEAN] = found[SD] / sqrt(effective_size(series, draws, split));
    const wide square = sum / size;
    FOR_LANES(i, size, reduction(+: spread))
        series[i] *= series[i], spread += (series[i] - square) * (series[i] - square);
    found[MCSE_SD] = scale * sqrt(spread / size / effective_size(series, draws, split) / square) / 2;
}

// An element that it cannot finish, such as one that is not finite, is left with a NaN for its ESS_BULK.
// `places` gives each draw's place among the split chains, or -1 for the middle one of an odd number.
// The rows of scores are `stride` apart, which is 0 if they are not wanted.
KERNEL(measure_rows, i64 rows, i64 chains, i64 draws, i64 place_mask, i64 stride, const wide *x, const i64 *keys,
       const int *places, const wide *table, wide *found, wide *bulk, wide *folded, Ranked *sorted, wide *series,
       wide *centred) {
    const int size = (int)(chains * draws), kept = (int)(chains * (draws / 2 * 2));
    const Split split = {2 * (int)chains, (int)draws / 2, series + size, centred};
    for (i64 row = 0; row < rows; row++, x += size, keys += size, found += COLUMNS, bulk += stride, folded += stride) {
        wide sum = 0;
        FOR_LANES(i, size, reduction(+: sum)) sum += x[i];
        if (!(fabs(sum) < INFINITY) || !sort_draws(x, keys, place_mask, places, size, sorted)) continue;
        found[LOWEST] = sorted[0].value, found[HIGHEST] = sorted[size - 1].value, found[MEAN] = sum / size;
        if (found[LOWEST] == found[HIGHEST]) continue;
        found[Q5] = quantile(sorted, size, 0.05), found[Q50] = quantile(sorted, size, 0.5);
        found[Q95] = quantile(sorted, size, 0.95);
        for (int from = 0, to = 0; kept < size && from < size; from++)
            if (sorted[from].place >= 0) sorted[to++] = sorted[from];
        score(sorted, kept, table, bulk);
        const wide ess = effective_size(bulk, 2 * split.length, split);
        if (isnan(ess)) continue;
        fold(sorted, kept, sorted + size);
        score(sorted + size, kept, table, folded);
        found[R_HAT] = fmax(plain_rhat(bulk, split), plain_rhat(folded, split));
        const wide lower = tail_size(x, size, (int)draws, found[Q5], series, split);
        const wide upper = tail_size(x, size, (int)draws, found[Q95], series, split);
        found[ESS_TAIL] = fmin(lower, upper);
        measure_spread(x, size, (int)draws, series, split, found);
        if (!isnan(lower + upper + found[MCSE_MEAN] + found[MCSE_SD])) found[ESS_BULK] = ess;
    }
}

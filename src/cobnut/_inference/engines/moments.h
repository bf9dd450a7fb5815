// Running moments of the parameters that are not kept, by Welford's method. moments.py describes their layout.

// Takes in element i of the draw that makes the batch `count` long. R-hat and ESS assume a variance, so the moments are
// those of sign(x) log(1 + |x|), which has one even under Cauchy's tails.
FUNCTION void add_to_batch(GLOBAL wide *batch, int i, wide count, wide x) {
    const wide size = lane_log1p(fabs(x)), value = x < 0 ? -size : size;
    const wide deviation = value - batch[i], mean = batch[i] + deviation / count;
    batch[i] = mean;
    batch[DROPPED_SIZE + i] += deviation * (value - mean);
}

// Takes in those elements of a chain's draw, whose number is `kept`. `row` is what `keep_values` wrote.
FUNCTION void add_to_moments(GLOBAL wide *moments, i64 batch_length, i64 chain, i64 kept, GLOBAL const real *row,
                             int first, int count) {
    GLOBAL wide *batch = moments + (chain * BATCHES + kept / batch_length) * 2 * DROPPED_SIZE;
    const wide draws = kept % batch_length + 1;
    FOR_LANES(i, count) add_to_batch(batch, first + i, draws, row[FIRST_DROPPED + first + i]);
}

#ifdef MOMENTS_TILE
// For the batched engine, which constrains many draws at once. A task takes a tile of one chain's elements through
// its new draws in order, so the sums do not depend on when draws are collected.
KERNEL(add_draws, i64 chains, i64 slots, GLOBAL const real *rows, GLOBAL const i64 *collected, GLOBAL const i64 *counts,
       GLOBAL wide *moments, GLOBAL const i64 *batch_length) {
    const i64 tiles = (DROPPED_SIZE + MOMENTS_TILE - 1) / MOMENTS_TILE;
    for (i64 task = WORKER; task < chains * tiles; task += WORKERS) {
        const i64 chain = task / tiles;
        const int first = (int)(task % tiles) * MOMENTS_TILE;
        const int count = DROPPED_SIZE - first < MOMENTS_TILE ? DROPPED_SIZE - first : MOMENTS_TILE;
        for (i64 kept = collected[chain]; kept < counts[chain]; kept++) {
            GLOBAL const real *row = rows + (chain * slots + kept % slots) * ROW_SIZE;
            add_to_moments(moments, *batch_length, chain, kept, row, first, count);
        }
    }
}
#endif

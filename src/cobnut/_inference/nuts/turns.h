// Joins subtrees, and tests whether they turn back: Betancourt's criterion (arXiv:1701.02434), with Stan's checks
// across neighbouring subtrees.
//
// Where a posterior's scales differ little, one depth can fall just short of the U-turn and the next so far beyond it
// that it looks straight again. So from 16 steps up, the two spans of three quarters are tested too.

#define QUARTERED_LEVEL 3  // Subtrees of 2^3 steps or more know the sums of their halves.

// Consecutive steps, in the order they were taken.
typedef struct {
    GLOBAL real *first, *last, *sum;  // The momenta at both ends, and the sum of all.
    GLOBAL real *half_sum;            // The sum over the first half.
} Subtree;

FUNCTION Subtree subtree_slot(Vectors v, int level) {
    GLOBAL real *last = stored(v, SUBTREES + 4 * level);
    const int apart = level ? STRIDE : 0;  // For a single step the three are one vector.
    const Subtree slot = {last + apart, last, last + 2 * apart, last + 3 * STRIDE};
    return slot;
}

// From its far end to its moving end. A single step has no halves, so the whole borrows that of level 0.
FUNCTION Subtree whole_trajectory(Vectors v) {
    const Subtree whole = {stored(v, FAR_MOMENTUM), stored(v, NEAR_MOMENTUM), stored(v, MOMENTUM_SUM),
                           subtree_slot(v, 0).half_sum};
    return whole;
}

// Joins two single steps. Returns whether they turn back; here the three checks of `merge` are one.
FUNCTION int merge_steps(Vectors v, GLOBAL const real *older, Subtree merged) {
    wide at_first = 0, at_last = 0;
    FOR_TILES(SPAN, reduction(+: at_first, at_last)) {
        LOAD_TILE(first, older);
        LOAD_TILE(last, v.momentum);
        LOAD_TILE(variance, v.variance);
        FOR_TILE(i) {
            const real sum = LOADED(first) + LOADED(last);
            at_first += sum * LOADED(variance) * LOADED(first);
            at_last += sum * LOADED(variance) * LOADED(last);
            merged.first[i] = LOADED(first);
            merged.sum[i] = sum;
        }
    }
    wide totals[] = {at_first, at_last};
    TEAM_REDUCE(SUM, totals, 2, v.exchange);
    return !(totals[0] > 0 && totals[1] > 0);
}

// The criterion is summed over the outer ends of both spans: one test, since more would stop too many trees by chance.
FUNCTION int turns_in_three_quarters(int level, wide criterion) { return level >= QUARTERED_LEVEL && criterion < 0; }

// Joins two subtrees of this level. Returns whether the whole turns back, or either half extended by one step of the
// other, or by half of it.
FUNCTION int merge(Vectors v, int level, Subtree older, Subtree newer, Subtree merged) {
    wide a = 0, b = 0, c = 0, d = 0, e = 0, f = 0, quarters = 0;
    FOR_LANES_UNROLLED(i, SPAN, reduction(+: a, b, c, d, e, f, quarters)) {
        const real first = older.first[i], before = older.last[i], after = newer.first[i], last = v.momentum[i];
        const real sum = older.sum[i] + newer.sum[i], whole = sum * v.variance[i];
        const real early = (older.sum[i] + after) * v.variance[i], late = (newer.sum[i] + before) * v.variance[i];
        a += whole * first, b += whole * last;
        c += early * first, d += early * after;
        e += late * before, f += late * last;
        if (LANES == 1 || level >= QUARTERED_LEVEL)  // A branch would keep some hosts from vectorising.
            quarters += v.variance[i] * ((older.sum[i] + newer.half_sum[i]) * first + (sum - older.half_sum[i]) * last);
        if (LANES == 1 || level + 1 >= QUARTERED_LEVEL) merged.half_sum[i] = older.sum[i];
        merged.first[i] = first;
        merged.sum[i] = sum;
    }
    wide totals[] = {a, b, c, d, e, f, quarters};
    TEAM_REDUCE(SUM, totals, 7, v.exchange);
    return !((totals[0] > 0) & (totals[1] > 0) & (totals[2] > 0) & (totals[3] > 0) & (totals[4] > 0) & (totals[5] > 0))
           || turns_in_three_quarters(level, totals[6]);
}

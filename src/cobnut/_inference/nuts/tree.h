// The No-U-Turn trajectory, one leapfrog step at a time: multinomial sampling (Betancourt, arXiv:1701.02434) with
// Stan's checks across neighbouring subtrees.
//
// The moving end of the trajectory is the working position; the other end is "far". There is no recursion. A finished
// subtree of 2^l steps waits in slot l for its sibling, so leaf n merges once for each trailing 1 in its binary digits.

#define MAX_ENERGY_ERROR 1000

// After warm-up the estimators are free. They then serve as a slot for a point whose gradient was not finite.
enum { BAD_GRADIENT_SLOT = (ESTIMATORS - PROPOSALS) / 2 };

// Consecutive steps, in the order they were taken: the momenta at both ends, and the sum of all.
typedef struct {
    GLOBAL real *first, *last, *sum;
} Subtree;

FUNCTION Subtree subtree_slot(Vectors v, int level) {
    GLOBAL real *last = stored(v, SUBTREES + 3 * level);
    const int apart = level ? STRIDE : 0;  // For a single step the three are one vector.
    const Subtree slot = {last + apart, last, last + 2 * apart};
    return slot;
}

FUNCTION void kick_and_drift(const Chain *c, const Settings *s, Vectors v) {
    const real step = c->step;
    if (is_rotated(c)) {
        FOR_LANES(i, SPAN) {
            v.momentum[i] += step / 2 * v.force[i];
            v.force[i] = step * v.variance[i] * v.momentum[i];
        }
        add_rotated(c, s, v, v.position, v.force, 0);
        return;
    }
    FOR_LANES_UNROLLED(i, SPAN) {
        v.momentum[i] += step / 2 * v.gradient[i];
        v.position[i] += step * v.variance[i] * v.momentum[i];
    }
}

// Ends a leapfrog step, leaves the momentum in `copy` too, and returns the kinetic energy.
FUNCTION wide kick(const Chain *c, Vectors v, GLOBAL real *copy) {
    WORK const real *force = force_of(c, v);
    const real step = c->step;
    wide twice = 0;
    FOR_LANES_UNROLLED(i, SPAN, reduction(+: twice)) {
        const real momentum = v.momentum[i] + step / 2 * force[i];
        v.momentum[i] = copy[i] = momentum;
        twice += v.variance[i] * momentum * momentum;
    }
    TEAM_REDUCE(SUM, &twice, 1, v.exchange);
    return twice / 2;
}

// Joins two single steps. Returns whether they turn back; here the three checks of `merge` are one.
FUNCTION int merge_steps(Vectors v, GLOBAL const real *older, Subtree merged) {
    wide at_first = 0, at_last = 0;
    FOR_LANES_UNROLLED(i, SPAN, reduction(+: at_first, at_last)) {
        const real first = older[i], last = v.momentum[i];
        at_first += (first + last) * v.variance[i] * first;
        at_last += (first + last) * v.variance[i] * last;
        merged.first[i] = first;
        merged.sum[i] = first + last;
    }
    wide totals[] = {at_first, at_last};
    TEAM_REDUCE(SUM, totals, 2, v.exchange);
    return !(totals[0] > 0 && totals[1] > 0);
}

// Joins two subtrees. Returns whether the whole turns back, or either half extended by one step of the other.
FUNCTION int merge(Vectors v, Subtree older, Subtree newer, Subtree merged) {
    wide a = 0, b = 0, c = 0, d = 0, e = 0, f = 0;
    FOR_LANES_UNROLLED(i, SPAN, reduction(+: a, b, c, d, e, f)) {
        const real first = older.first[i], before = older.last[i], after = newer.first[i], last = v.momentum[i];
        const real sum = older.sum[i] + newer.sum[i], whole = sum * v.variance[i];
        const real early = (older.sum[i] + after) * v.variance[i], late = (newer.sum[i] + before) * v.variance[i];
        a += whole * first, b += whole * last;
        c += early * first, d += early * after;
        e += late * before, f += late * last;
        merged.first[i] = first;
        merged.sum[i] = sum;
    }
    wide totals[] = {a, b, c, d, e, f};
    TEAM_REDUCE(SUM, totals, 6, v.exchange);
    return !((totals[0] > 0) & (totals[1] > 0) & (totals[2] > 0) & (totals[3] > 0) & (totals[4] > 0) & (totals[5] > 0));
}

FUNCTION void save_proposal(Vectors v, int slot) {
    GLOBAL real *position = stored(v, PROPOSALS + 2 * slot), *gradient = position + STRIDE;
    FOR_LANES(i, SPAN) position[i] = v.position[i], gradient[i] = v.gradient[i];
}

FUNCTION void return_to_draw(const Chain *c, Vectors v) {
    GLOBAL const real *position = stored(v, PROPOSALS + 2 * c->draw_slot), *gradient = position + STRIDE;
    FOR_LANES(i, SPAN) v.position[i] = position[i], v.gradient[i] = gradient[i];
}

// Draws a momentum at the working position, which must be the last draw.
FUNCTION void begin_trajectory(Chain *c, const Settings *s, Vectors v, int purpose) {
    GLOBAL real *far = stored(v, FAR_POSITION), *sum = stored(v, MOMENTUM_SUM);
    const u64 seed = s->seed;
    const u32 iteration = (u32)c->iteration, id = c->id, stream = stream_of(c, purpose);
    find_force(c, s, v);
    WORK const real *force = force_of(c, v);
    wide twice = 0;
    FOR_LANES(i, SPAN, reduction(+: twice)) {
        const wide inside = v.variance[i] > 0, standard = inside * normal(seed, i, stream, iteration, id);
        twice += standard * standard;
        far[i] = v.position[i];
        far[STRIDE + i] = force[i];
        far[2 * STRIDE + i] = sum[i] = v.momentum[i] = standard / sqrt(v.variance[i] + (1 - inside));
    }
    TEAM_REDUCE(SUM, &twice, 1, v.exchange);
    c->first_energy = c->draw_energy = twice / 2 - c->draw_log_density;
    c->weight = 1;
    c->log_weight_unit = c->acceptance = c->symmetric_acceptance = 0;
    c->draw_distance = c->distance = c->far_distance = 0;
    c->depth = c->leaf = c->steps = c->diverged = c->reached_limit = 0;
}

FUNCTION void begin_subtree(Chain *c, const Settings *s, Vectors v) {
    const Bits bits = random_bits(c, s, FOR_SUBTREE, c->depth);
    GLOBAL real *far = stored(v, FAR_POSITION), *near = stored(v, NEAR_MOMENTUM);
    if ((int)(bits.z >> 31) != (c->step > 0)) {
        WORK real *force = force_of(c, v);
        FOR_LANES(i, c->depth ? SPAN : 0) {  // At first the two ends are the same point.
            const real position = far[i], far_force = far[STRIDE + i], momentum = far[2 * STRIDE + i];
            far[i] = v.position[i], far[STRIDE + i] = force[i], far[2 * STRIDE + i] = v.momentum[i];
            v.position[i] = position, force[i] = far_force, v.momentum[i] = momentum;
        }
        const int distance = c->far_distance;
        c->far_distance = c->distance;
        c->distance = distance;
        c->step = -c->step;
    }
    FOR_LANES(i, SPAN) near[i] = v.momentum[i];
    c->subtree_uniform = uniform(bits.x, bits.y);
    c->subtree_weight = 0;
}

// Counts the new step in the acceptance statistics, and makes it the subtree's candidate in proportion to its weight.
FUNCTION void weigh_step(Chain *c, const Settings *s, Vectors v, wide log_density, wide energy) {
    const wide gain = c->first_energy - energy;
    // Weights are not kept as logarithms, so a step costs one exponential. Their unit grows before they can overflow.
    if (gain - c->log_weight_unit > (sizeof(wide) == 8 ? 300 : 40)) {
        const wide shrink = exp(c->log_weight_unit - gain);
        c->weight *= shrink;
        c->subtree_weight *= shrink;
        c->log_weight_unit = gain;
    }
    const wide weight = scalar_exp(gain - c->log_weight_unit), ratio = c->log_weight_unit == 0 ? weight : exp(gain);
    const wide acceptance = ratio < 1 ? ratio : 1;
    c->acceptance += acceptance;
    if (c->iteration < s->warmup) c->symmetric_acceptance += 2 * acceptance / (1 + ratio);
    c->subtree_weight += weight;
    if (c->leaf) {
        const Bits bits = random_bits(c, s, FOR_LEAF, c->steps);
        if (!(uniform(bits.x, bits.y) * c->subtree_weight < weight)) return;
    }
    save_proposal(v, !c->draw_slot);
    c->candidate_log_density = log_density;
    c->candidate_energy = energy;
    c->candidate_distance = c->distance;
}

// How many subtrees the step now under way completes.
FUNCTION int completed_levels(const Chain *c) {
    int levels = 0;
    while (c->leaf >> levels & 1) levels++;
    return levels;
}

// Takes in the step that has just ended. Returns whether the trajectory ends with it.
FUNCTION int extend_trajectory(Chain *c, const Settings *s, Vectors v, wide log_density, wide energy, int levels) {
    c->steps++;
    c->distance += c->step > 0 ? 1 : -1;
    c->diverged = !is_finite(energy) || energy - c->first_energy > MAX_ENERGY_ERROR;
    if (c->diverged) {
        // A likely point whose energy is not finite has a bad gradient. The host explains the last such point.
        const int is_likely = is_finite(log_density) && -log_density - c->first_energy < MAX_ENERGY_ERROR;
        if (is_likely && !is_finite(energy) && c->iteration >= s->warmup) save_proposal(v, BAD_GRADIENT_SLOT);
        return 1;
    }
    weigh_step(c, s, v, log_density, energy);

    const Subtree newer = subtree_slot(v, levels);
    if (levels && merge_steps(v, subtree_slot(v, 0).last, newer)) return 1;
    for (int level = 1; level < levels; level++)
        if (merge(v, subtree_slot(v, level), newer, newer)) return 1;
    if (++c->leaf < 1 << c->depth) return 0;

    // The new half is favoured over the old, which moves the draw away from the start.
    if (c->subtree_uniform * c->weight < c->subtree_weight) {
        c->draw_slot = !c->draw_slot;
        c->draw_log_density = c->candidate_log_density;
        c->draw_energy = c->candidate_energy;
        c->draw_distance = c->candidate_distance;
    }
    c->weight += c->subtree_weight;
    c->leaf = 0;
    const Subtree whole = {stored(v, FAR_MOMENTUM), stored(v, NEAR_MOMENTUM), stored(v, MOMENTUM_SUM)};
    const int turned = c->depth++ ? merge(v, whole, newer, whole) : merge_steps(v, whole.first, whole);
    c->reached_limit = !turned && c->depth == (int)s->broadcast[MAX_DEPTH];
    return turned || c->reached_limit;
}

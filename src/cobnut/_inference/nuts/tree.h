// The No-U-Turn trajectory, one step at a time, with multinomial sampling (Betancourt, arXiv:1701.02434).
//
// The moving end of the trajectory is the working position; the other end is "far". There is no recursion. A finished
// subtree of 2^l steps waits in slot l for its sibling, so leaf n merges once for each trailing 1 in its binary digits.

// A tree stops doubling when retracing it would take this many times the leapfrog steps of the deepest unrefined one.
#define MOST_REFINED_LENGTH 4

// After warm-up the estimators are free. They then serve as slots for a point whose gradient was not finite, and for
// one just beyond a jump or an edge of the density.
enum { BAD_GRADIENT_SLOT = (ESTIMATORS - PROPOSALS) / 2, JUMP_SLOT };

FUNCTION void save_proposal(Vectors v, int slot) {
    GLOBAL real *saved = stored(v, PROPOSALS + 2 * slot);
    FOR_TILES(SPAN) {
        LOAD_TILE(position, v.position);
        LOAD_TILE(gradient, v.gradient);
        FOR_TILE(i) saved[i] = LOADED(position), saved[STRIDE + i] = LOADED(gradient);
    }
}

FUNCTION void return_to_draw(const Chain *c, Vectors v) {
    GLOBAL const real *saved = stored(v, PROPOSALS + 2 * c->draw_slot);
    FOR_TILES(SPAN) {
        LOAD_TILE(position, saved);
        LOAD_TILE(gradient, saved + STRIDE);
        FOR_TILE(i) v.position[i] = LOADED(position), v.gradient[i] = LOADED(gradient);
    }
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
        const real variance = v.variance[i], position = v.position[i], first_force = force[i];
        const wide inside = variance > 0, standard = inside * normal(seed, i, stream, iteration, id);
        twice += standard * standard;
        far[i] = position;
        far[STRIDE + i] = first_force;
        far[2 * STRIDE + i] = sum[i] = v.momentum[i] = standard / sqrt(variance + (1 - inside));
    }
    TEAM_REDUCE(SUM, &twice, 1, v.exchange);
    c->first_energy = c->draw_energy = c->end_energy = c->far_energy = twice / 2 - c->draw_log_density;
    c->most_halvings = allowed_halvings(c, s);
    c->weight = 1;
    c->log_weight_unit = c->acceptance = c->symmetric_acceptance = 0;
    c->draw_distance = c->distance = c->far_distance = 0;
    c->length = c->depth = c->leaf = c->steps = c->tree_steps = c->refinements = c->diverged = c->reached_limit = 0;
}

FUNCTION void begin_subtree(Chain *c, const Settings *s, Vectors v) {
    const Bits bits = random_bits(c, s, FOR_SUBTREE, c->depth);
    GLOBAL real *far = stored(v, FAR_POSITION), *near = stored(v, NEAR_MOMENTUM);
    if ((int)(bits.z >> 31) != (c->step > 0)) {
        WORK real *force = force_of(c, v);
        FOR_LANES(i, c->depth ? SPAN : 0) {  // At first the two ends are the same point.
            const real position = far[i], far_force = far[STRIDE + i], momentum = far[2 * STRIDE + i];
            const real near_position = v.position[i], near_force = force[i], near_momentum = v.momentum[i];
            far[i] = near_position, far[STRIDE + i] = near_force, far[2 * STRIDE + i] = near_momentum;
            v.position[i] = position, force[i] = far_force, v.momentum[i] = momentum;
        }
        const Subtree whole = whole_trajectory(v);
        FOR_LANES(i, c->depth >= QUARTERED_LEVEL ? SPAN : 0) whole.half_sum[i] = whole.sum[i] - whole.half_sum[i];
        const wide energy = c->far_energy;
        c->far_energy = c->end_energy;
        c->end_energy = energy;
        const int distance = c->far_distance;
        c->far_distance = c->distance;
        c->distance = distance;
        c->step = -c->step;
    }
    FOR_TILES(SPAN) {
        LOAD_TILE(momentum, v.momentum);
        FOR_TILE(i) near[i] = LOADED(momentum);
    }
    c->subtree_uniform = uniform(bits.x, bits.y);
    c->subtree_weight = 0;
}

// The step size is tuned on these sums, so they are of each step's first attempt, before any refinement.
FUNCTION void count_acceptance(Chain *c, const Settings *s, wide ratio) {
    const wide acceptance = ratio < 1 ? ratio : 1;
    c->acceptance += acceptance;
    if (c->iteration < s->warmup) c->symmetric_acceptance += 2 * acceptance / (1 + ratio);
}

// Makes the new step the subtree's candidate, in proportion to its weight.
FUNCTION void weigh_step(Chain *c, const Settings *s, Vectors v, wide log_density, wide energy, int halvings) {
    const wide gain = c->first_energy - energy;
    // Weights are not kept as logarithms, so a step costs one exponential. Their unit grows before they can overflow.
    if (gain - c->log_weight_unit > (sizeof(wide) == 8 ? 300 : 40)) {
        const wide shrink = exp(c->log_weight_unit - gain);
        c->weight *= shrink;
        c->subtree_weight *= shrink;
        c->log_weight_unit = gain;
    }
    const wide weight = scalar_exp(gain - c->log_weight_unit);
    if (!halvings) count_acceptance(c, s, c->log_weight_unit == 0 ? weight : exp(gain));
    c->subtree_weight += weight;
    if (c->leaf) {
        const Bits bits = random_bits(c, s, FOR_LEAF, c->tree_steps);
        if (!(uniform(bits.x, bits.y) * c->subtree_weight < weight)) return;
    }
    save_proposal(v, !c->draw_slot);
    c->candidate_log_density = log_density;
    c->candidate_energy = energy;
    c->candidate_distance = c->distance;
}

// How many subtrees that leaf completes.
FUNCTION int completed_levels(int leaf) {
    int levels = 0;
    while (leaf >> levels & 1) levels++;
    return levels;
}

RARE_FUNCTION int diverge(Chain *c, const Settings *s, Vectors v, wide log_density, wide energy) {
    // A likely point whose energy is not finite has a bad gradient. The host explains the last such point.
    const int is_likely = is_finite(log_density) && -log_density - c->first_energy < DIVERGENT_ERROR;
    if (is_likely && !is_finite(energy) && c->iteration >= s->warmup) {
        save_proposal(v, BAD_GRADIENT_SLOT);
        to_model_coordinates(v, stored(v, PROPOSALS + 2 * BAD_GRADIENT_SLOT));
    }
    return c->diverged = 1;
}

// Like a U-turn, this depends on the steps within a subtree alone, so the transition stays reversible.
FUNCTION int is_too_long(const Settings *s, i64 length) {
    return length > (i64)MOST_REFINED_LENGTH << (int)s->broadcast[MAX_DEPTH];
}

// Takes in a step that has been taken as 2^halvings leapfrog steps. Returns whether the trajectory ends with it.
FUNCTION int extend_trajectory(Chain *c, const Settings *s, Vectors v, wide log_density, wide energy, int halvings) {
    const int levels = completed_levels(c->leaf);
    c->end_energy = energy;
    c->distance += c->step > 0 ? 1 : -1;
    c->length += 1 << halvings;
    if (!c->leaf) c->length_before_subtree = c->length;
    weigh_step(c, s, v, log_density, energy, halvings);
    if ((c->reached_limit = is_too_long(s, c->length - c->length_before_subtree))) return 1;

    const Subtree newer = subtree_slot(v, levels);
    if (levels && merge_steps(v, subtree_slot(v, 0).last, newer)) return 1;
    for (int level = 1; level < levels; level++)
        if (merge(v, level, subtree_slot(v, level), newer, newer)) return 1;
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
    const Subtree whole = whole_trajectory(v);
    const int turned = c->depth ? merge(v, c->depth, whole, newer, whole) : merge_steps(v, whole.first, whole);
    c->depth++;
    c->reached_limit = !turned && (c->depth == (int)s->broadcast[MAX_DEPTH] || is_too_long(s, c->length));
    return turned || c->reached_limit;
}

// Takes in a leapfrog step, which may be one of many in a step of the tree. Returns whether the trajectory ends.
FUNCTION int advance_trajectory(Chain *c, const Settings *s, Vectors v, wide log_density, wide energy) {
    int halvings = 0;
    c->steps++;
    if (!c->refining) c->tree_steps++;
    if (!c->refining && needs_refining(c, energy)) {
        count_acceptance(c, s, is_finite(energy) ? exp(c->first_energy - energy) : 0);
        GLOBAL real *before = c->leaf ? subtree_slot(v, completed_levels(c->leaf - 1)).last : stored(v, NEAR_MOMENTUM);
        begin_refining(c, v, before, energy);
        return 0;
    }
    int outcome = TAKEN;
    if (c->refining) {
        outcome = refine(c, v, log_density, energy, subtree_slot(v, completed_levels(c->leaf)).last);
        if (outcome == UNDER_WAY || outcome == IRREVERSIBLE) return outcome == IRREVERSIBLE;
        log_density = c->rare->refined_log_density, energy = c->rare->refined_energy;
        halvings = c->rare->chosen_halvings;
    }
    const int gave_up_early = outcome == DIVERGED && c->rare->halvings < c->most_halvings;
    if (gave_up_early && c->iteration >= s->warmup) {
        c->divergences_at_jumps++;
        to_model_coordinates(v, stored(v, PROPOSALS + 2 * JUMP_SLOT));
    }
    if (outcome == DIVERGED || !is_finite(energy) || energy - c->first_energy > DIVERGENT_ERROR)
        return diverge(c, s, v, log_density, energy);
    return extend_trajectory(c, s, v, log_density, energy, halvings);
}

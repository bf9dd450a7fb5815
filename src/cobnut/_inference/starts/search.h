// The search for starting points, before iteration 0. search.py is the host's side.
//
// A chain runs L-BFGS from one random point after another, and keeps the best few distinct *ends*. The diagonal of the
// inverse Hessian is updated as in Pathfinder (Zhang, Carpenter, Gelman and Vehtari, arXiv:2108.03782).
//
// The peak of a hierarchy may lie deep in a funnel, so chains do not start there. They start at a path's *entry*: the
// first point whose mass, by the normal approximation, no later point exceeds by more than one nat a coordinate.
//
// The search borrows the sampler's memory. The present point is proposal 0, the direction is the momentum, and the
// diagonal is the variance, which is zero for a coordinate that the user has given. The rest lies among the subtrees.

#define PAIRS 5
#define MAX_FAILED_STARTS 100
#define AGREEING_PATHS 64   // A chain looks no further once its share of so many have all ended at one peak.
#define FOLLOWING_STEPS 60  // Only a path that is higher than all before it may be longer.
#define SECOND_SEARCH 5     // How many times longer than the first.
#define HELD_STEPS 8
// Down a funnel the density gains what the entropy loses, and at a weight of 1 the estimate's noise would decide.
#define ENTROPY_WEIGHT 1.5
#define NEAR 100  // The squared distance between two ends in standard deviations, over one more than their heights' gap.
#define PEAK_LEAD 20  // In nats: how much higher an unfinished path must be to take the place of a peak.
#define LEAST_GAIN 1e-8
#define REPEATED_GAIN 1e-2  // Enough for a path that has come as high as an earlier one.

enum { PAIR_VECTORS = SUBTREES, ENTRY = SUBTREES + ENTRY_ROW, ENDS = SUBTREES + ENDS_ROW };

FUNCTION GLOBAL real *end_of(Vectors v, int number) { return stored(v, ENDS + END_VECTORS * number); }

// The facts of an end are the first elements of its last vector. Lane 0 writes them.
FUNCTION GLOBAL real *facts_of(Vectors v, int number) { return end_of(v, number) + (END_VECTORS - 1) * STRIDE; }

// Starts come in turn from the prior and from the box (-2, 2).
FUNCTION int is_from_prior(const Chain *c) { return (c->rare->attempt + c->id) % 2; }

RARE_FUNCTION void propose_start(Chain *c, const Settings *s, Vectors v) {
    const i64 number = (i64)c->rare->attempt * (i64)s->search[FIT_CHAINS] + c->id;
    const i64 row = c->rare->first_prior_start + number / 2 % (i64)s->search[PRIOR_ROWS];
    GLOBAL const real *prior = s->prior_starts + row * STRIDE;
    for (int i = LANE; i < DIM; i += LANES) {
        const Bits bits = philox(s->seed, i, FOR_START, c->rare->attempt, c->id);
        const int from_prior = is_from_prior(c) && is_finite(prior[i]);
        v.position[i] = starting_value(v, i, from_prior ? prior[i] : 4 * uniform(bits.x, bits.y) - 2);
        v.variance[i] = !is_padding(v, i) && !is_finite(v.start[i]);
    }
    c->phase = STARTING;
}

FUNCTION void propose_step(const Chain *c, Vectors v) {
    GLOBAL const real *present = stored(v, PROPOSALS);
    const real length = c->step;
    FOR_LANES(i, SPAN) v.position[i] = present[i] + length * v.momentum[i];
}

FUNCTION int is_sound(Vectors v, wide log_density) {
    wide zero = 0;
    FOR_LANES(i, SPAN, reduction(+: zero)) zero += v.gradient[i] - v.gradient[i];
    TEAM_REDUCE(SUM, &zero, 1, v.exchange);
    return zero == 0 && is_finite(log_density);
}

FUNCTION wide along_direction(Vectors v, GLOBAL const real *vector) {
    wide total = 0;
    FOR_LANES(i, SPAN, reduction(+: total)) total += (wide)vector[i] * v.momentum[i];
    TEAM_REDUCE(SUM, &total, 1, v.exchange);
    return total;
}

// Nocedal's two loops as one: from the newest pair to the oldest, then the diagonal, and back again.
FUNCTION void choose_direction(Chain *c, Vectors v) {
    const int count = c->rare->pairs < PAIRS ? c->rare->pairs : PAIRS;
    wide weights[PAIRS];
    FOR_LANES(i, SPAN) v.momentum[i] = v.variance[i] > 0 ? v.gradient[i] : 0;
    ROLLED for (int turn = 0; turn < 2 * count; turn++) {
        const int back = turn >= count, age = back ? 2 * count - 1 - turn : turn;
        GLOBAL const real *pair = stored(v, PAIR_VECTORS + 2 * ((c->rare->pairs - 1 - age) % PAIRS));
        const wide product = along_direction(v, back ? pair + STRIDE : pair);
        if (!back) weights[age] = product;
        const real weight = back ? weights[age] - product : -product;
        GLOBAL const real *other = back ? pair : pair + STRIDE;
        FOR_LANES(i, SPAN)
            v.momentum[i] = (v.momentum[i] + weight * other[i]) * (turn + 1 == count ? v.variance[i] : 1);
    }
    c->rare->slope = along_direction(v, stored(v, PROPOSALS + 1));
    c->step = c->rare->stretch / (count ? 1 : sqrt(c->rare->slope));
}

// Learns from the step just taken. A pair is its change of position and of gradient, scaled so that their product is 1.
// Returns the entropy of a normal with the new diagonal, or NaN if the density does not curve down along the step.
FUNCTION wide add_pair(Chain *c, Vectors v) {
    GLOBAL const real *before = stored(v, PROPOSALS);
    wide curvature = 0, a = 0, b = 0;
    FOR_LANES(i, SPAN, reduction(+: curvature, a, b)) {
        const wide move = v.position[i] - before[i], fall = before[STRIDE + i] - v.gradient[i];
        curvature += move * fall, a += v.variance[i] * fall * fall;
        b += move * move / (v.variance[i] > 0 ? v.variance[i] : 1);
    }
    wide totals[] = {curvature, a, b};
    TEAM_REDUCE(SUM, totals, 3, v.exchange);
    if (!(totals[0] > 0 && is_finite(totals[1]) && totals[2] > 0)) return NAN;
    GLOBAL real *pair = stored(v, PAIR_VECTORS + 2 * (c->rare->pairs++ % PAIRS));
    const wide unit = 1 / sqrt(totals[0]), scale = totals[1] / totals[0], share = totals[0] / totals[2];
    wide entropy = 0;
    FOR_LANES(i, SPAN, reduction(+: entropy)) {
        const wide is_free = v.variance[i] > 0, inverse = 1 / (v.variance[i] + (1 - is_free));
        const wide move = unit * (v.position[i] - before[i]), fall = unit * (before[STRIDE + i] - v.gradient[i]);
        const wide unexplained = 1 - share * move * move * inverse;
        const wide precision = scale * inverse * (unexplained > 0 ? unexplained : 0) + fall * fall;
        const wide variance = bounded_variance(1 / precision);
        pair[i] = move, pair[STRIDE + i] = is_free * fall;
        v.variance[i] = is_free * variance;
        entropy += is_free * lane_log(variance) / 2;
    }
    TEAM_REDUCE(SUM, &entropy, 1, v.exchange);
    return entropy;
}

// Before the first pair nothing is known of the scales, which a variance of zero says.
FUNCTION void save_entry(Chain *c, Vectors v, wide mass) {
    c->rare->entry_mass = c->rare->pairs ? mass : -INFINITY;
    GLOBAL real *entry = stored(v, ENTRY);
    FOR_LANES(i, SPAN) entry[i] = v.position[i], entry[STRIDE + i] = c->rare->pairs ? v.variance[i] : 0;
}

// The earlier end that is within one standard deviation of the present point, or else -1. Of two ends that are near,
// the lower gets its bit set in `crowding`, unless it is a peak itself. The present point's bit is MOST_ENDS.
FUNCTION int same_end(const Chain *c, Vectors v, int converged, int *crowding) {
    GLOBAL const real *present = stored(v, PROPOSALS);
    ROLLED for (int number = 0; number < c->rare->ends; number++) {
        GLOBAL const real *end = end_of(v, number), *facts = facts_of(v, number);
        wide distance = 0;
        for (int i = LANE; i < DIM; i += LANES) {
            const wide offset = present[i] - end[i];
            if (v.variance[i] > 0) distance += offset * offset / fmax(v.variance[i], end[STRIDE + i]);
        }
        TEAM_REDUCE(SUM, &distance, 1, v.exchange);
        if (distance < 1 && facts[CONVERGED] != 0) return number;
        const wide rise = c->draw_log_density - facts[VALUE];
        *crowding |= (facts[CROWDS] != 0) << number;
        const int is_peak = rise > 0 ? facts[CONVERGED] != 0 : converged;
        if (!is_peak && distance < NEAR * (1 + fabs(rise))) *crowding |= 1 << (rise > 0 ? number : MOST_ENDS);
    }
    return -1;
}

// The highest end counts as a peak, since it leads to one that is no lower.
FUNCTION wide worth_of_end(const Chain *c, wide value, int converged) {
    const int is_highest = (real)value >= (real)fmax(c->rare->highest_end, c->draw_log_density);
    return value + (converged || is_highest ? PEAK_LEAD : 0);
}

// The least worth keeping of those that crowd a higher end, or else of all. Paths that stop at many places round one
// wide peak would otherwise push out every lower mode.
FUNCTION int end_to_lose(const Chain *c, Vectors v, int converged, int crowding) {
    int lost = MOST_ENDS;
    wide least = !crowding || crowding >> MOST_ENDS ? worth_of_end(c, c->draw_log_density, converged) : INFINITY;
    ROLLED for (int number = 0; number < MOST_ENDS; number++) {
        const wide worth = worth_of_end(c, facts_of(v, number)[VALUE], facts_of(v, number)[CONVERGED] != 0);
        if ((!crowding || crowding >> number & 1) && worth < least) least = worth, lost = number;
    }
    return lost;
}

FUNCTION void keep_end(Chain *c, Vectors v, int converged) {
    int crowding = 0;
    const int same = same_end(c, v, converged, &crowding), is_full = c->rare->ends == MOST_ENDS;
    const int number = is_full ? end_to_lose(c, v, converged, crowding) : c->rare->ends;
    const int is_kept = same < 0 && number < MOST_ENDS;
    if (same < 0 && is_full && (is_kept ? facts_of(v, number)[CONVERGED] != 0 : converged)) {
        const wide lost = is_kept ? facts_of(v, number)[VALUE] : c->draw_log_density;
        c->rare->highest_lost = fmax(c->rare->highest_lost, lost);
    }
    TEAM_BARRIER();
    if (same >= 0 && LANE == 0) facts_of(v, same)[PATHS] += 1;
    if (is_kept) {
        GLOBAL const real *present = stored(v, PROPOSALS), *entry = stored(v, ENTRY);
        GLOBAL real *end = end_of(v, number), *facts = facts_of(v, number);
        for (int i = LANE; i < DIM; i += LANES) {
            end[i] = present[i], end[STRIDE + i] = v.variance[i];
            end[2 * STRIDE + i] = entry[i], end[3 * STRIDE + i] = entry[STRIDE + i];
        }
        if (LANE == 0) {
            ROLLED for (int other = 0; other < c->rare->ends; other++) facts_of(v, other)[CROWDS] = crowding >> other & 1;
            facts[VALUE] = c->draw_log_density, facts[CONVERGED] = converged, facts[PATHS] = 1;
            facts[CROWDS] = crowding >> MOST_ENDS;
        }
        TEAM_BARRIER();
        c->rare->ends += c->rare->ends < MOST_ENDS;
    }
    TEAM_BARRIER();
    c->rare->highest_end = fmax(c->rare->highest_end, c->draw_log_density);
    c->rare->paths++;
}

// Begins another path, or waits for the host.
FUNCTION void end_path(Chain *c, const Settings *s) {
    const int is_spent = c->evaluations >= (i64)s->search[BUDGET] * (c->rare->searches_again ? SECOND_SEARCH : 1);
    c->rare->attempt++;
    c->phase = STARTING;
    const int all_agree = c->rare->ends == 1 && !c->rare->searches_again
                          && c->rare->paths * s->search[FIT_CHAINS] >= AGREEING_PATHS;
    if (c->rare->ends ? is_spent || all_agree : c->rare->attempt == MAX_FAILED_STARTS) c->iteration = 0;
}

// A hierarchy whose effects are random is best explained by a scale of zero, and a path would go there at once. So from
// the box, it first fits the effects with all else held. Returns whether a new path begins so.
FUNCTION int hold_all_but_effects(Chain *c, const Settings *s, Vectors v, int holds) {
#if IS_CENTRED
    if (is_from_prior(c) || s->search[LONGEST_PATH] < 4 * HELD_STEPS) return 0;
    for (int i = LANE; i < DIM; i += LANES) v.variance[i] = !is_padding(v, i) && (!holds || stored(v, SCALES)[i] > 0);
#endif
    return IS_CENTRED && holds;
}

// Takes in a start, or a trial of the line search, which backs off until Armijo's condition holds.
RARE_FUNCTION void advance_search(Chain *c, const Settings *s, Vectors v, wide log_density) {
    const int is_start = c->phase != CLIMBING, sound = is_sound(v, log_density);
    if (is_start && !sound) {
        to_model_coordinates(v, stored(v, FAR_POSITION));  // For the error, should no start be found.
        end_path(c, s);
        return;
    }
    if (is_start) {
        c->phase = CLIMBING;
        c->rare->pairs = c->rare->path_steps = 0;
        c->rare->is_held = hold_all_but_effects(c, s, v, !c->rare->is_held);
    }
    const wide gain = log_density - c->draw_log_density, expected = c->step * c->rare->slope;
    int converged;
    if (is_start || (sound && gain > 1e-4 * expected)) {
        const wide mass = is_start ? NAN : log_density + ENTROPY_WEIGHT * add_pair(c, v);
        if (!c->rare->pairs || mass > c->rare->entry_mass + 1 + c->rare->coordinates) save_entry(c, v, mass);
        c->rare->stretch = is_start || is_finite(mass) ? 1 : 4 * c->rare->stretch;
        c->draw_log_density = log_density;
        save_proposal(v, 0);
        choose_direction(c, v);
        const int repeats = fabs(log_density - c->rare->highest_end) < REPEATED_GAIN;
        converged = !(c->rare->slope > (!is_finite(mass) ? 0 : repeats ? REPEATED_GAIN : LEAST_GAIN));
    } else {
        // To the peak of the parabola through both values and the slope, within limits.
        const wide share = sound ? expected / (2 * (expected - gain)) : 0;
        c->step *= share > 0.5 ? 0.5 : share > 0.1 ? share : 0.1;
        const wide rounding = (sizeof(real) == 8 ? 2e-16 : 2e-9) * fabs(c->draw_log_density);
        converged = !(c->step * c->rare->slope > LEAST_GAIN + rounding);
    }
    if (c->rare->is_held) {
        if (!converged && ++c->rare->path_steps < HELD_STEPS) return;
        return_to_draw(c, v);
        c->phase = RELEASED;
        return;
    }
    const int leads = c->draw_log_density > c->rare->highest_end + 1;
    c->rare->path_steps++;
    const int steps = c->rare->path_steps;
    const int may_go_on = steps < (i64)s->search[LONGEST_PATH] && (leads || steps < FOLLOWING_STEPS);
    if (!converged && may_go_on) return;
    keep_end(c, v, converged);
    end_path(c, s);
}

// For the host, which has left POINTS positions in place of the pairs. Their gradients replace them, and their log
// densities go into the vector after them.
FUNCTION void propose_point(const Chain *c, Vectors v) {
    GLOBAL const real *point = stored(v, PAIR_VECTORS + c->rare->points_left - 1);
    for (int i = LANE; i < DIM; i += LANES) v.position[i] = point[i];
}

FUNCTION void report_point(Chain *c, Vectors v, wide log_density) {
    GLOBAL real *point = stored(v, PAIR_VECTORS + --c->rare->points_left);
    for (int i = LANE; i < DIM; i += LANES) point[i] = v.gradient[i];
    if (LANE == 0) stored(v, PAIR_VECTORS + POINTS)[c->rare->points_left] = log_density;
    if (!c->rare->points_left) c->iteration = 0;
}

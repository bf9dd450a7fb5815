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
#define PLAIN_STARTS 100       // After so many have failed, each is drawn closer to the middle than the last,
#define MAX_FAILED_STARTS 200  // until there are so many.
#define SHRINKING 0.05
#define AGREEING_PATHS 64   // A chain looks no further once its share of so many have all ended at one peak.
#define FOLLOWING_STEPS 60  // Only a path that is higher than all before it may be longer.
#define SECOND_SEARCH 5     // How many times longer than the first.
#define FINISHING_PATH 4    // How many times longer than any other.
#define HELD_STEPS 8
#define NESTED_LEVELS 4  // Of effects whose locations are effects, that a start allows for.
#define PEAK_LEAD 20  // In nats: how much higher an unfinished path must be to take the place of a peak.
#define LEAST_GAIN 1e-8
#define FUNNEL_COORDINATES 8  // A path is in a funnel once so many are far narrower than at its entry, and close to
#define FUNNEL_NARROWING 1e4  // rounding. These two are ratios of variances.
#define NEAR_ROUNDING (sizeof(real) == 8 ? 1e-16 : 1e-9)
#define REPEATED_HEIGHT 1e-2  // A path that is so close to the highest end may be on its peak.

enum { PAIR_VECTORS = SUBTREES, ENTRY = SUBTREES + ENTRY_ROW, ENDS = SUBTREES + ENDS_ROW };
// Where the host has centred an effect (recentring.py), the first says how widely to start it, and elsewhere it is
// zero. The second is 1 for the effects, and for the parameters behind their locations and scales.
enum { START_WIDTH = STEP_START, IN_HIERARCHY = STEP_END };

FUNCTION GLOBAL real *end_of(Vectors v, int number) { return stored(v, ENDS + END_VECTORS * number); }

// The facts of an end are the first elements of its last vector. Lane 0 writes them.
FUNCTION GLOBAL real *facts_of(Vectors v, int number) { return end_of(v, number) + (END_VECTORS - 1) * STRIDE; }

// The end that the present path goes on from, at the host's request (finishing.py), or else -1.
FUNCTION int end_to_finish(const Chain *c) { return (int)(c->rare->ends_to_finish % QUEUE_BASE) - 1; }

// A slow path in a hierarchy is probably on its ridge. So the first one ends the search, until the host has chosen
// other coordinates.
FUNCTION int awaits_recentring(const Chain *c) { return IS_CENTRED && c->rare->recentrings_left == MOST_RECENTRINGS; }

FUNCTION int is_recentred(const Chain *c) { return IS_CENTRED && c->rare->recentrings_left && !awaits_recentring(c); }

// Starts come in turn from the prior and from the box (-2, 2).
FUNCTION int is_from_prior(const Chain *c) { return (c->rare->attempt + c->id) % 2; }

// Half of the paths of a recentred search leave the hierarchies where the highest end has them. They soon reach any
// other mode of the remaining parameters.
FUNCTION int keeps_hierarchies(const Chain *c) {
    return is_recentred(c) && c->rare->ends && (c->rare->attempt + c->id) / 2 % 2;
}

FUNCTION int highest_of_ends(const Chain *c, Vectors v) {
    int highest = 0;
    ROLLED for (int number = 1; number < c->rare->ends; number++)
        if (facts_of(v, number)[VALUE] > facts_of(v, highest)[VALUE]) highest = number;
    return highest;
}

// If a few of many subjects fail at any random point, as their ODEs may, only a point near the middle serves them all.
FUNCTION wide towards_the_middle(const Chain *c, const Settings *s, int i, wide choice, int is_drawn) {
    GLOBAL const real *draws = s->prior_starts + (i64)c->rare->first_prior_start * STRIDE + i;
    wide middle = 0, count = 0;
    ROLLED for (int row = 0; is_drawn && row < (int)s->search[PRIOR_ROWS]; row++)
        if (is_finite(draws[(i64)row * STRIDE])) middle += (draws[(i64)row * STRIDE] - middle) / ++count;
    return middle + (choice - middle) * exp((wide)SHRINKING * (PLAIN_STARTS - c->evaluations));
}

RARE_FUNCTION void propose_start(Chain *c, const Settings *s, Vectors v) {
    const i64 number = (i64)c->rare->attempt * (i64)s->search[FIT_CHAINS] + c->id;
    const i64 row = c->rare->first_prior_start + number / 2 % (i64)s->search[PRIOR_ROWS];
    const int is_new = end_to_finish(c) < 0, keeps = keeps_hierarchies(c);
    GLOBAL const real *prior = s->prior_starts + row * STRIDE;
    GLOBAL const real *end = end_of(v, !is_new ? end_to_finish(c) : keeps ? highest_of_ends(c, v) : 0);
    for (int i = LANE; i < DIM; i += LANES) {
        const Bits bits = philox(s->seed, i, FOR_START, c->rare->attempt, c->id);
        const int is_drawn = is_from_prior(c) && is_finite(prior[i]);
        wide choice = is_drawn ? prior[i] : 4 * uniform(bits.x, bits.y) - 2;
        if (!c->rare->ends && c->evaluations > PLAIN_STARTS) choice = towards_the_middle(c, s, i, choice, is_drawn);
        if (IS_CENTRED && stored(v, START_WIDTH)[i] > 0) v.momentum[i] = choice *= stored(v, START_WIDTH)[i];
        if (!is_new || (keeps && stored(v, IN_HIERARCHY)[i] != 0)) choice = end[i];
        v.position[i] = starting_value(v, i, choice);
    }
    c->phase = is_new ? STARTING : RELEASED;
    c->rare->levels_left = is_new && is_recentred(c) && !keeps ? NESTED_LEVELS : 0;
}

// Centred effects pull their location to wherever they start, so they must start round the one that has been drawn. The
// density has just given it, and their offsets are in the momentum. Each pass settles one more level of nesting.
FUNCTION void move_to_locations(Chain *c, Vectors v) {
#if IS_CENTRED
    for (int i = LANE; i < DIM; i += LANES)
        if (stored(v, START_WIDTH)[i] > 0)
            v.position[i] = stored(v, LOCATION_WEIGHTS)[i] * stored(v, LOCATIONS)[i] + v.momentum[i];
#endif
    c->rare->levels_left--;
    c->phase = RELEASED;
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

// It must be so deep, because all the variances shrink together on the way to a peak that is narrow in only a few. They
// also shrink at a peak whose gradient is mostly rounding, but only in a funnel does the density rise as they do.
FUNCTION int is_in_funnel(const Chain *c, Vectors v) {
    GLOBAL const real *present = stored(v, PROPOSALS), *earlier = stored(v, ENTRY + 1);
    wide count = 0;
    FOR_LANES(i, SPAN, reduction(+: count)) {
        const real variance = v.variance[i], least = (real)NEAR_ROUNDING * present[i] * present[i];
        count += (variance > 0) & (variance < least) & ((real)FUNNEL_NARROWING * variance < earlier[i]);
    }
    TEAM_REDUCE(SUM, &count, 1, v.exchange);
    if (count < FUNNEL_COORDINATES) return 0;
    wide entropy = 0;
    ROLLED for (int i = LANE; i < DIM; i += LANES) entropy += earlier[i] > 0 ? lane_log((wide)earlier[i]) / 2 : 0;
    TEAM_REDUCE(SUM, &entropy, 1, v.exchange);
    const wide rise = c->draw_log_density - (c->rare->entry_mass - ENTROPY_WEIGHT * entropy);
    return rise > FUNNEL_COORDINATES * log((wide)FUNNEL_NARROWING) / 2;
}

// The earlier peak that is within one standard deviation of the present point, or else -1.
FUNCTION int same_end(const Chain *c, Vectors v) {
    GLOBAL const real *present = stored(v, PROPOSALS);
    ROLLED for (int number = 0; number < c->rare->ends; number++) {
        GLOBAL const real *end = end_of(v, number);
        wide distance = 0;
        for (int i = LANE; i < DIM; i += LANES) {
            const wide offset = present[i] - end[i];
            if (v.variance[i] > 0) distance += offset * offset / fmax(v.variance[i], end[STRIDE + i]);
        }
        TEAM_REDUCE(SUM, &distance, 1, v.exchange);
        if (distance < 1 && facts_of(v, number)[CONVERGED] != 0) return number;
    }
    return -1;
}

// The highest end counts as a peak, since it leads to one that is no lower.
FUNCTION wide worth_of_end(const Chain *c, wide value, int converged) {
    const int is_highest = (real)value >= (real)fmax(c->rare->highest_end, c->draw_log_density);
    return value + (converged || is_highest ? PEAK_LEAD : 0);
}

// The least worth keeping, where MOST_ENDS stands for the present point. Ends in a funnel have no height, so they go
// first, by the masses at their entries, until they have only half of the places.
FUNCTION int end_to_lose(const Chain *c, Vectors v, int converged) {
    int lowest = MOST_ENDS, lightest = MOST_ENDS, fallen = 0;
    wide least_worth = INFINITY, least_mass = INFINITY;
    ROLLED for (int number = MOST_ENDS; number >= 0; number--) {
        GLOBAL const real *facts = facts_of(v, number % MOST_ENDS);
        const int is_present = number == MOST_ENDS;
        const wide value = is_present ? c->draw_log_density : facts[VALUE];
        const wide mass = is_present ? c->rare->entry_mass : facts[ENTRY_MASS];
        const wide worth = worth_of_end(c, value, is_present ? converged : facts[CONVERGED] != 0);
        const int has_fallen = value == -INFINITY;
        fallen += has_fallen;
        if (has_fallen && mass < least_mass) least_mass = mass, lightest = number;
        if (!has_fallen && worth < least_worth) least_worth = worth, lowest = number;
    }
    return fallen > MOST_ENDS / 2 ? lightest : lowest;
}

// `same` is from `same_end`. A path that has been finished keeps its place. Unless it has found a peak it also keeps
// its entry, since it may have gone on down a funnel.
FUNCTION void keep_end(Chain *c, Vectors v, int converged, int same) {
    const int is_new = end_to_finish(c) < 0, is_full = is_new && c->rare->ends == MOST_ENDS;
    const int number = is_full ? end_to_lose(c, v, converged) : is_new ? c->rare->ends : end_to_finish(c);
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
            if (is_new || converged) end[2 * STRIDE + i] = entry[i], end[3 * STRIDE + i] = entry[STRIDE + i];
        }
        if (LANE == 0) facts[VALUE] = c->draw_log_density, facts[CONVERGED] = converged, facts[PATHS] = 1;
        if (LANE == 0 && (is_new || converged)) facts[ENTRY_MASS] = c->rare->entry_mass;
        c->rare->ends += number == c->rare->ends;
    }
    TEAM_BARRIER();
    c->rare->highest_end = fmax(c->rare->highest_end, c->draw_log_density);
    c->rare->paths += is_new && !keeps_hierarchies(c);
}

// Begins another path, or waits for the host.
FUNCTION void end_path(Chain *c, const Settings *s) {
    const int is_spent = c->evaluations >= (i64)s->search[BUDGET] * (c->rare->searches_again ? SECOND_SEARCH : 1);
    c->phase = STARTING;
    if (end_to_finish(c) >= 0) {
        c->rare->ends_to_finish = is_spent ? 0 : c->rare->ends_to_finish / QUEUE_BASE;
        if (end_to_finish(c) < 0) c->iteration = 0;
        return;
    }
    c->rare->attempt++;
    const int all_agree = c->rare->ends == 1 && !c->rare->searches_again
                          && c->rare->paths * s->search[FIT_CHAINS] >= AGREEING_PATHS;
    if (c->rare->ends ? is_spent || all_agree : c->evaluations >= MAX_FAILED_STARTS) c->iteration = 0;
}

// A hierarchy whose effects are random is best explained by a scale of zero, and a path would go there at once. So from
// the box, it first fits the effects with all else held.
FUNCTION void begin_path(Chain *c, const Settings *s, Vectors v) {
    const int is_held = IS_CENTRED && !is_recentred(c) && c->phase != RELEASED && !is_from_prior(c)
                        && s->search[LONGEST_PATH] >= 4 * HELD_STEPS;
    for (int i = LANE; i < DIM; i += LANES) {
        real variance = !is_padding(v, i) && !is_finite(v.start[i]);
#if IS_CENTRED
        if (is_held && !(stored(v, SCALES)[i] > 0)) variance = 0;
#endif
        v.variance[i] = end_to_finish(c) < 0 ? variance : end_of(v, end_to_finish(c))[STRIDE + i];
    }
    c->phase = CLIMBING;
    c->rare->is_held = is_held;
    c->rare->pairs = c->rare->path_steps = 0;
}

// Takes in a start, or a trial of the line search, which backs off until Armijo's condition holds.
RARE_FUNCTION void advance_search(Chain *c, const Settings *s, Vectors v, wide log_density) {
    if (IS_CENTRED && c->rare->levels_left) {
        move_to_locations(c, v);
        return;
    }
    const int is_start = c->phase != CLIMBING, sound = is_sound(v, log_density);
    if (is_start && !sound) {
        to_model_coordinates(v, stored(v, FAR_POSITION));  // For the error, should no start be found.
        end_path(c, s);
        return;
    }
    if (is_start) begin_path(c, s, v);
    const wide gain = log_density - c->draw_log_density, expected = c->step * c->rare->slope;
    int converged;
    if (is_start || (sound && gain > 1e-4 * expected)) {
        const wide mass = is_start ? NAN : log_density + ENTROPY_WEIGHT * add_pair(c, v);
        if (!c->rare->pairs || mass > c->rare->entry_mass + 1 + c->rare->coordinates) save_entry(c, v, mass);
        c->rare->stretch = is_start || is_finite(mass) ? 1 : 4 * c->rare->stretch;
        c->draw_log_density = log_density;
        save_proposal(v, 0);
        choose_direction(c, v);
        converged = !(c->rare->slope > (is_finite(mass) ? LEAST_GAIN : 0));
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
    const int leads = !awaits_recentring(c) && c->draw_log_density > c->rare->highest_end + 1;
    const int steps = ++c->rare->path_steps, longest = (int)s->search[LONGEST_PATH], is_new = end_to_finish(c) < 0;
    const int is_spent = is_new ? steps >= longest || (!leads && steps >= FOLLOWING_STEPS)
                                : steps >= FINISHING_PATH * longest;
    const int has_fallen = is_in_funnel(c, v);
    if (has_fallen) c->draw_log_density = -INFINITY, converged = 0;  // Its height means nothing. See funnels.py.
    const int may_repeat = fabs(c->draw_log_density - c->rare->highest_end) < REPEATED_HEIGHT;
    const int same = is_new && !has_fallen && (converged || is_spent || may_repeat) ? same_end(c, v) : -1;
    if (!converged && !is_spent && !has_fallen && same < 0) return;
    // A long path may go down a funnel until rounding stops it, still on a steep slope.
    keep_end(c, v, converged && (is_new || c->rare->slope < 1), same);
    end_path(c, s);
    if (awaits_recentring(c) && !converged && same < 0) c->iteration = 0;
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

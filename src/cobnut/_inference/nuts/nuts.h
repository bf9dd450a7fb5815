// The sampler as a state machine. An engine repeats: `prepare_step`, the density at the working position,
// `finish_step`. It may stop after any `finish_step` and resume later with the same result.

#define MAX_START_ATTEMPTS 100
#define START_HOPS 64
#define STEP_JITTER 0.1

// Where `given` is NaN a coordinate is uniform on (-2, 2). Where it is infinite there is only padding.
// The chain then tries short random hops, and keeps each that climbs. They take it off cliffs, such as an explosive
// recurrence, that would hold NUTS for good. Hops are short so that chains stay spread over the modes.
FUNCTION void propose_start(Chain *c, const Settings *s, Vectors v, GLOBAL const real *given) {
    GLOBAL const real *best = stored(v, PROPOSALS);
    for (int i = LANE; i < DIM; i += LANES) {
        const Bits bits = philox(s->seed, i, FOR_START, c->attempt, c->id);
        const wide hop = 2 * uniform(bits.x, bits.y) - 1;
        v.position[i] = is_finite(given[i]) ? given[i] : given[i] == INFINITY ? 0 : c->steps ? best[i] + hop : 2 * hop;
        v.variance[i] = given[i] != INFINITY;
    }
    c->phase = STARTING;
}

// `steps` counts the points since the first that was finite.
FUNCTION void judge_start(Chain *c, const Settings *s, Vectors v, wide log_density) {
    wide failures = 0;
    for (int i = LANE; i < DIM; i += LANES) failures += !is_finite(v.gradient[i]);
    TEAM_REDUCE(SUM, &failures, 1, v.exchange);
    const int better = failures == 0 && is_finite(log_density) && (!c->steps || log_density > c->draw.log_density);
    if (better) {
        c->draw.log_density = log_density;
        save_proposal(v, 0);
    }
    c->attempt++;
    c->steps += better || c->steps;
    if (c->steps > (s->warmup ? START_HOPS : 0)) {
        c->steps = 0;
        return_to_draw(c, v);
        begin_adaptation(c, s, v);
    } else if (!c->steps && c->attempt == MAX_START_ATTEMPTS) {
        c->phase = FAILED;
    }
}

FUNCTION int may_step(const Chain *c, const Settings *s) {
    return c->phase < FINISHED && c->iteration < (i64)s->notice[NEXT_MEETING];
}

// Moves the working position to where the density is needed next.
FUNCTION void prepare_step(Chain *c, const Settings *s, Vectors v, GLOBAL const real *given) {
    if (c->phase <= STARTING) {
        propose_start(c, s, v, given);
        return;
    }
    if (c->steps == 0) {
        if (c->meeting != s->notice[MEETING]) hear_meeting(c, s, v);
        begin_trajectory(c, s, v, c->phase == PROBING ? FOR_PROBE : FOR_MOMENTUM);
        const Bits bits = random_bits(c, s, FOR_JITTER, 0);
        c->step = c->step_size * (c->phase == PROBING ? 1 : 1 + STEP_JITTER * (2 * uniform(bits.x, bits.y) - 1));
    }
    if (c->leaf == 0 && c->phase == BUILDING) begin_subtree(c, s, v);
    kick_and_drift(c, s, v);
}

// In the order of STAT_NAMES on the host. Trouble in draws that thinning drops is charged to the next kept one.
FUNCTION void write_stats(const Chain *c, GLOBAL wide *stats) {
    stats[0] = c->draw.log_density;
    stats[1] = c->diverged_unkept;
    stats[2] = c->draw.energy;
    stats[3] = c->steps;
    stats[4] = c->depth;
    stats[5] = c->reached_limit_unkept;
    stats[6] = fabs(c->step);
    stats[7] = c->acceptance / c->steps;
    if (STAT_COUNT > 8) stats[STAT_COUNT - 1] = c->solver_failed_unkept;
}

// Returns the number of the draw to keep, or -1.
FUNCTION int end_iteration(Chain *c, const Settings *s, Vectors v, int solver_failed, GLOBAL wide *stats) {
    const int sampled = (int)c->iteration + 1 - s->warmup;
    int kept = -1;
    if (sampled <= 0) {
        show_draw(c, s, v);
        adapt(c, s, v);
        measure_region(c, s, v);
        if (sampled == 0) take_pool_step(c, s);
    } else {
        c->divergences += c->diverged;
        c->diverged_unkept |= c->diverged;
        c->reached_limit_unkept |= c->reached_limit;
        c->solver_failed_unkept |= solver_failed & c->diverged;
        if (sampled % s->thin == 0) {
            kept = sampled / s->thin - 1;
            if (LANE == 0) write_stats(c, stats + (i64)(kept % s->window) * STAT_COUNT);
            c->diverged_unkept = c->reached_limit_unkept = c->solver_failed_unkept = 0;
        }
    }
    c->iteration++;
    c->steps = 0;
    if (sampled == s->draws) c->phase = FINISHED;
    return kept;
}

// Takes in the density and the gradient. Returns -1, or the number of a draw to keep: the working position.
FUNCTION int finish_step(Chain *c, const Settings *s, Vectors v, wide log_density, int solver_failed,
                         GLOBAL wide *stats) {
    c->evaluations++;
    if (c->phase == STARTING) {
        judge_start(c, s, v, log_density);
        return -1;
    }
    const int levels = completed_levels(c), probing = c->phase == PROBING;
    find_force(c, s, v);
    const wide energy = kick(c, v, subtree_slot(v, levels).last) - log_density;
    if (probing) probe_step_size(c, s, energy);
    else if (!extend_trajectory(c, s, v, log_density, energy, levels)) return -1;
    return_to_draw(c, v);
    return probing ? -1 : end_iteration(c, s, v, solver_failed, stats);
}

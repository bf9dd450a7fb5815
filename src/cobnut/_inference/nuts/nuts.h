// NUTS as a state machine: the two functions that chain.h asks of a sampler, and the search for a starting point.

#define MAX_START_ATTEMPTS 100
#define START_HOPS 64
#define STEP_JITTER 0.1

// A coordinate that the user has not given is uniform on (-2, 2). The chain then tries short random hops, and keeps
// each that raises the density. They take it off cliffs, such as an explosive recurrence, that would hold NUTS for
// good. Hops are short so that chains stay spread over the modes.
FUNCTION void propose_start(Chain *c, const Settings *s, Vectors v) {
    GLOBAL const real *best = stored(v, PROPOSALS);
    for (int i = LANE; i < DIM; i += LANES) {
        const Bits bits = philox(s->seed, i, FOR_START, c->attempt, c->id);
        const wide hop = 2 * uniform(bits.x, bits.y) - 1;
        v.position[i] = starting_value(v, i, c->steps ? best[i] + hop : 2 * hop);
        v.variance[i] = !is_padding(v, i);
    }
    c->phase = STARTING;
}

// `steps` counts the points since the first that was finite.
FUNCTION void judge_start(Chain *c, const Settings *s, Vectors v, wide log_density) {
    wide failures = 0;
    for (int i = LANE; i < DIM; i += LANES) failures += !is_finite(v.gradient[i]);
    TEAM_REDUCE(SUM, &failures, 1, v.exchange);
    const int better = failures == 0 && is_finite(log_density) && (!c->steps || log_density > c->draw_log_density);
    if (better) {
        c->draw_log_density = log_density;
        save_proposal(v, 0);
    }
    c->attempt++;
    c->steps += better || c->steps;
    if (c->steps > (s->warmup ? START_HOPS : 0)) {
        c->steps = 0;
        return_to_draw(c, v);
        begin_adaptation(c, s, v);
    } else if (!c->steps && c->attempt == MAX_START_ATTEMPTS) {
        c->failed = 1;
    }
}

FUNCTION void prepare_step(Chain *c, const Settings *s, Vectors v) {
    if (c->phase <= STARTING) {
        propose_start(c, s, v);
        return;
    }
    if (c->steps == 0) {
        if (c->sync_point != s->broadcast[SYNC_POINT]) take_broadcast(c, s, v);
        begin_trajectory(c, s, v, c->phase == PROBING ? FOR_PROBE : FOR_MOMENTUM);
        const Bits bits = random_bits(c, s, FOR_JITTER, 0);
        c->step = c->step_size * (c->phase == PROBING ? 1 : 1 + STEP_JITTER * (2 * uniform(bits.x, bits.y) - 1));
    }
    if (c->phase == BUILDING && !c->refining) {
        if (c->leaf == 0) begin_subtree(c, s, v);
        save_origin(c, v, STEP_START);
    }
    kick_and_drift(c, s, v);
}

// The working position is the trajectory's draw.
FUNCTION int end_trajectory(Chain *c, const Settings *s, Vectors v, int solver_failed) {
    if (c->iteration < s->warmup) {
        record_draw(c, s, v);
        adapt(c, s, v);
        measure_region(c, s, v);
        if (c->iteration + 1 == s->warmup) take_pool_step(c, s);
    } else {
        c->divergences += c->diverged;
        c->diverged_unkept |= c->diverged;
        c->reached_limit_unkept |= c->reached_limit;
        c->solver_failed_unkept |= solver_failed & c->diverged;
    }
    const int kept = end_iteration(c, s, v);
    if (kept >= 0) c->diverged_unkept = c->reached_limit_unkept = c->solver_failed_unkept = 0;
    c->steps = 0;
    return kept;
}

FUNCTION int finish_step(Chain *c, const Settings *s, Vectors v, wide log_density, int solver_failed) {
    if (c->phase == STARTING) {
        judge_start(c, s, v, log_density);
        return -1;
    }
    const int probing = c->phase == PROBING;
    find_force(c, s, v);
    const wide energy = kick(c, v, subtree_slot(v, completed_levels(c)).last) - log_density;
    if (probing) probe_step_size(c, s, energy);
    else if (!advance_trajectory(c, s, v, log_density, energy)) return -1;
    return_to_draw(c, v);
    return probing ? -1 : end_trajectory(c, s, v, solver_failed);
}

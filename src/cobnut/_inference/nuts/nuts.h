// NUTS as a state machine: the two functions that chain.h asks of a sampler.

#define STEP_JITTER 0.1

FUNCTION void prepare_step(Chain *c, const Settings *s, Vectors v) {
    if (c->phase != BUILDING && c->phase != PROBING) {
        if (c->phase <= STARTING) propose_start(c, s, v);
        if (c->phase == CLIMBING) propose_step(c, v);
        if (c->phase == EVALUATING) propose_point(c, v);
        return;
    }
    if (c->steps == 0) {
        if (IS_CENTRED && c->has_new_centring) {  // The density must first give the draw's locations and scales.
            c->phase = RECENTRING;
            return;
        }
        if (c->sync_point != s->broadcast[SYNC_POINT]) take_broadcast(c, s, v);
        if (c->phase == BUILDING && may_jump(c, s) && propose_jump(c, s, v)) {
            c->phase = JUMPING;
            return;
        }
        begin_trajectory(c, s, v, c->phase == PROBING ? FOR_PROBE : FOR_MOMENTUM);
        const Bits bits = random_bits(c, s, FOR_JITTER, 0);
        c->step = c->step_size * (c->phase == PROBING ? 1 : 1 + STEP_JITTER * (2 * uniform(bits.x, bits.y) - 1));
    }
    if (c->leaf == 0 && c->phase == BUILDING && !c->refining) begin_subtree(c, s, v);
    if (c->refining != RETURNING) kick_and_drift(c, s, v);
}

// The working position is the trajectory's draw.
FUNCTION int end_trajectory(Chain *c, const Settings *s, Vectors v, int solver_failed) {
    if (c->iteration < s->warmup) {
        record_draw(c, s, v);
        adapt(c, s, v);
#if IS_CENTRED
        end_centring_window(c, s, v);
#endif
        if (c->iteration + 1 == s->warmup) take_pool_step(c, s);
    } else {
        c->rare->divergences += c->diverged;
        c->diverged_unkept |= c->diverged;
        c->reached_limit_unkept |= c->reached_limit;
        c->solver_failed_unkept |= solver_failed & c->diverged;
    }
    const int kept = end_iteration(c, s, v);
    if (kept >= 0) c->diverged_unkept = c->reached_limit_unkept = c->solver_failed_unkept = 0;
    c->steps = c->rare->has_tried_jump = 0;
    return kept;
}

// Returns whether the trajectory, or the probe for a step size, has ended. The working position is then the draw.
FUNCTION int finish_leapfrog(Chain *c, const Settings *s, Vectors v, wide log_density) {
    find_force(c, s, v);
    if (c->refining == RETURNING) {
        c->steps++;
        end_return(c, v);
        return 0;
    }
    const wide energy = kick(c, v, subtree_slot(v, completed_levels(c->leaf)).last) - log_density;
#if IS_CENTRED
    // A trajectory's first step is as typical as its draw, and here its locations and scales are at hand.
    if (!c->steps && c->phase == BUILDING && is_choosing_centring(c, s) && fabs(energy - c->first_energy) < 10)
        measure_centring(c, v);
#endif
    if (c->phase == PROBING) probe_step_size(c, s, energy);
    else if (!advance_trajectory(c, s, v, log_density, energy)) return 0;
    return_to_draw(c, v);
    return 1;
}

FUNCTION int finish_step(Chain *c, const Settings *s, Vectors v, wide log_density, int solver_failed) {
    const int phase = c->phase;
    if (phase == BUILDING || phase == PROBING) {
        if (!finish_leapfrog(c, s, v, log_density)) return -1;
    } else if (phase == STARTING || phase == CLIMBING || phase == RELEASED) {
        advance_search(c, s, v, log_density);
        return -1;
    } else if (phase == EVALUATING) {
        report_point(c, v, log_density);
        return -1;
    }
#if IS_CENTRED
    if (phase == RECENTRING) {
        take_centring(c, v);
        c->phase = RECENTRED;
    } else if (phase == RECENTRED) {
        c->draw_log_density = log_density;
        save_proposal(v, c->draw_slot);
        if (c->sync_point == s->broadcast[SYNC_POINT]) restart_estimators(c, s, v);
        c->phase = BUILDING;
    }
#endif
    // This also leaves the standard scores from which the next jump starts.
    const int nearest = c->modes > 1 ? nearest_mode(c, s, v) : 0;
    if (phase == JUMPING) {
        judge_jump(c, s, v, log_density, nearest);
        c->phase = BUILDING;
    } else if (phase == PLACED) {
        c->draw_log_density = log_density;
        c->rare->mode = nearest;
        save_proposal(v, c->draw_slot);
        begin_adaptation(c, s, v);
    } else if (phase == BUILDING) {
        if (c->modes > 1) note_mode(c, s, v, nearest);
        return end_trajectory(c, s, v, solver_failed);
    }
    return -1;
}

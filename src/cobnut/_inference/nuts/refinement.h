// Locally refined steps: the deterministic form of WALNUTS (Bou-Rabee, Carpenter, Kleppe and Liu, arXiv:2506.18746).
//
// A step of the tree whose energy error is large is attempted again as 2, 4, 8, ... leapfrog steps, until an attempt
// settles. The same search is then made backwards, from where it ended. Unless that chooses the same number, the step
// cannot be reversed, and the trajectory ends without it. Each leapfrog step is one turn of the state machine, so no
// chain waits for another's refinements.

#define REFINED_ERROR 3.0       // A step whose energy changes by more is refined. At 2, normal posteriors lose 8%.
#define DIVERGENT_ERROR 1000.0  // An attempt whose energy spans more is given up.
#define MAX_HALVINGS 10         // With 5, a third of runs on Neal's funnel still diverge.
#define WARM_UP_HALVINGS 3      // A chain that needs more then shortens its step, and does not hold up the rest.
#define STEPS_TO_A_WALL 16

enum { UNREFINED, RETURNING, FORWARDS, BACKWARDS };
enum { UNDER_WAY, TAKEN, IRREVERSIBLE, DIVERGED };

// Early in warm-up most steps are far too long, and shortening all of them is cheaper than refining each.
FUNCTION int allowed_halvings(const Chain *c, const Settings *s) {
    return c->iteration < 0.4 * s->warmup ? 0 : c->iteration < s->warmup ? WARM_UP_HALVINGS : MAX_HALVINGS;
}

// Few steps are refined, so it is cheaper to evaluate the start of one again than to save the force at every step.
// `momentum` is the one there. The first attempt, of no halvings, has ended with `coarser_error`.
RARE_FUNCTION void begin_refining(Chain *c, Vectors v, GLOBAL const real *momentum, wide energy) {
    undo_drift(c, v);
    FOR_LANES(i, SPAN) v.momentum[i] = momentum[i];
    c->refining = RETURNING;
    c->rare->coarser_error = energy - c->end_energy;
    c->refinements++;
}

// The position, force and momentum, from which an attempt can start.
FUNCTION void save_origin(const Chain *c, Vectors v, int number) {
    GLOBAL real *saved = stored(v, number);
    WORK const real *force = force_of(c, v);
    FOR_LANES_UNROLLED(i, SPAN)
        saved[i] = v.position[i], saved[STRIDE + i] = force[i], saved[2 * STRIDE + i] = v.momentum[i];
}

FUNCTION void return_to_origin(const Chain *c, Vectors v) {
    GLOBAL const real *saved = stored(v, c->refining == FORWARDS ? STEP_START : STEP_END);
    WORK real *force = force_of(c, v);
    FOR_LANES(i, SPAN)
        v.position[i] = saved[i], force[i] = saved[STRIDE + i], v.momentum[i] = saved[2 * STRIDE + i];
}

FUNCTION wide origin_energy(const Chain *c) {
    return c->refining == FORWARDS ? c->end_energy : c->rare->refined_energy;
}

FUNCTION void begin_attempt(Chain *c, int halvings, wide coarser_error) {
    c->rare->halvings = halvings;
    c->rare->coarser_error = coarser_error;
    c->step_share = (c->refining == FORWARDS ? 1 : -1) / (wide)(1 << halvings);
    c->rare->substeps = 0;
    c->rare->lowest_energy = c->rare->highest_energy = origin_energy(c);
}

RARE_FUNCTION void end_return(Chain *c, Vectors v) {
    save_origin(c, v, STEP_START);
    c->refining = FORWARDS;
    begin_attempt(c, 1, c->rare->coarser_error);
}

FUNCTION int needs_refining(const Chain *c, wide energy) {
    return c->most_halvings && !(fabs(energy - c->end_energy) <= REFINED_ERROR);
}

// An error that halving leaves the same comes from a jump in the density, and no shorter step would remove it.
FUNCTION int is_settled(wide error, wide coarser_error) {
    return fabs(error) <= REFINED_ERROR || fabs(error - coarser_error) <= REFINED_ERROR / 4;
}

// Whether the search backwards, whose coarser attempts all failed, would stop where the search forwards did. That
// attempt need not be made, since it retraces the same points.
FUNCTION int reverses(const Chain *c, wide coarser_error) {
    const wide error = c->end_energy - c->rare->refined_energy;
    return c->rare->halvings + 1 == c->most_halvings || is_settled(error, coarser_error);
}

// What becomes of the step, now that an attempt has ended with this error.
FUNCTION int judge_attempt(Chain *c, wide error, int settled, int blew_up) {
    if (c->refining == BACKWARDS) {
        if (settled) return IRREVERSIBLE;
        if (c->rare->halvings + 1 == c->rare->chosen_halvings) return reverses(c, error) ? TAKEN : IRREVERSIBLE;
    } else if (settled || c->rare->halvings == c->most_halvings) {
        if (blew_up) return DIVERGED;
        c->rare->chosen_halvings = c->rare->halvings;
        c->refining = BACKWARDS;
        begin_attempt(c, 0, NAN);
        return UNDER_WAY;
    }
    begin_attempt(c, c->rare->halvings + 1, error);
    return UNDER_WAY;
}

// Takes in a leapfrog step of an attempt. When the tree's step is TAKEN, the working vectors are at its end, whose
// momentum is in `copy` too, and whose density and energy are `refined_log_density` and `refined_energy`.
RARE_FUNCTION int refine(Chain *c, Vectors v, wide log_density, wide energy, GLOBAL real *copy) {
    // Many sound steps, and then no density: the edge of the support, which shorter steps would meet as well.
    const int is_wall = !is_finite(energy) && c->rare->substeps >= STEPS_TO_A_WALL
                        && c->rare->highest_energy - c->rare->lowest_energy <= REFINED_ERROR;
    c->rare->lowest_energy = energy < c->rare->lowest_energy ? energy : c->rare->lowest_energy;
    c->rare->highest_energy = energy > c->rare->highest_energy ? energy : c->rare->highest_energy;
    const int blew_up = !is_finite(energy) || c->rare->highest_energy - c->rare->lowest_energy > DIVERGENT_ERROR;
    if (++c->rare->substeps < 1 << c->rare->halvings && !blew_up) return UNDER_WAY;

    const wide error = energy - origin_energy(c);
    const int was_forwards = c->refining == FORWARDS;
    if (was_forwards) c->rare->refined_log_density = log_density, c->rare->refined_energy = energy;
    const int outcome = judge_attempt(c, error, is_wall || is_settled(error, c->rare->coarser_error), blew_up);
    GLOBAL real *gradient = stored(v, STEP_END + 3);
    if (was_forwards && c->refining == BACKWARDS) {
        save_origin(c, v, STEP_END);
        FOR_LANES(i, SPAN) gradient[i] = v.gradient[i];
    } else if (outcome == UNDER_WAY || outcome == TAKEN) {
        return_to_origin(c, v);
        FOR_LANES(i, outcome == TAKEN ? SPAN : 0) v.gradient[i] = gradient[i], copy[i] = v.momentum[i];
    }
    if (outcome != UNDER_WAY) c->refining = UNREFINED, c->step_share = 1;
    return outcome;
}

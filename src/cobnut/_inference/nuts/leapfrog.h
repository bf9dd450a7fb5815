// The two halves of a leapfrog step, between which an engine evaluates the density.

// It also keeps the position that it leaves, in case the step must be refined. Without a rotation the force is free.
FUNCTION void kick_and_drift(const Chain *c, const Settings *s, Vectors v) {
    const real step = c->step * c->step_share;
    if (is_rotated(c)) {
        GLOBAL real *left = stored(v, LAST_POSITION);
        FOR_LANES_UNROLLED(i, SPAN) {
            left[i] = v.position[i];
            v.momentum[i] += step / 2 * v.force[i];
            v.force[i] = step * v.variance[i] * v.momentum[i];
        }
        add_rotated(c, s, v, v.position, v.force, 0);
        return;
    }
    FOR_TILES(SPAN) {
        LOAD_TILE(before, v.momentum);
        LOAD_TILE(gradient, v.gradient);
        LOAD_TILE(position, v.position);
        LOAD_TILE(variance, v.variance);
        FOR_TILE(i) {
            const real momentum = LOADED(before) + step / 2 * LOADED(gradient);
            v.momentum[i] = momentum;
            v.force[i] = LOADED(position);
            v.position[i] = LOADED(position) + step * LOADED(variance) * momentum;
        }
    }
}

FUNCTION void undo_drift(const Chain *c, Vectors v) {
    FOR_LANES(i, SPAN) v.position[i] = is_rotated(c) ? stored(v, LAST_POSITION)[i] : v.force[i];
}

// Ends the step, leaves the momentum in `copy` too, and returns the kinetic energy.
FUNCTION wide kick(const Chain *c, Vectors v, GLOBAL real *copy) {
    const real step = c->step * c->step_share;
    wide twice = 0;
    WORK const real *forces = force_of(c, v);
    FOR_TILES(SPAN, reduction(+: twice)) {
        LOAD_TILE(before, v.momentum);
        LOAD_TILE(force, forces);
        LOAD_TILE(variance, v.variance);
        FOR_TILE(i) {
            const real momentum = LOADED(before) + step / 2 * LOADED(force);
            v.momentum[i] = copy[i] = momentum;
            twice += LOADED(variance) * momentum * momentum;
        }
    }
    TEAM_REDUCE(SUM, &twice, 1, v.exchange);
    return twice / 2;
}

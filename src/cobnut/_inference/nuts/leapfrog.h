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
    FOR_LANES_UNROLLED(i, SPAN) {
        v.momentum[i] += step / 2 * v.gradient[i];
        v.force[i] = v.position[i];
        v.position[i] += step * v.variance[i] * v.momentum[i];
    }
}

FUNCTION void undo_drift(const Chain *c, Vectors v) {
    FOR_LANES(i, SPAN) v.position[i] = is_rotated(c) ? stored(v, LAST_POSITION)[i] : v.force[i];
}

// Ends the step, leaves the momentum in `copy` too, and returns the kinetic energy.
FUNCTION wide kick(const Chain *c, Vectors v, GLOBAL real *copy) {
    WORK const real *force = force_of(c, v);
    const real step = c->step * c->step_share;
    wide twice = 0;
    FOR_LANES_UNROLLED(i, SPAN, reduction(+: twice)) {
        const real momentum = v.momentum[i] + step / 2 * force[i];
        v.momentum[i] = copy[i] = momentum;
        twice += v.variance[i] * momentum * momentum;
    }
    TEAM_REDUCE(SUM, &twice, 1, v.exchange);
    return twice / 2;
}

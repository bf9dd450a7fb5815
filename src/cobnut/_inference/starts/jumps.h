// A Metropolis move between the modes that the search found, tried before each trajectory. modes.py makes the table.
//
// It maps the normal approximation of the mode that the chain is nearest to onto another's, as in Tawn, Moores and
// Roberts (arXiv:2112.12908). It is refused unless the new point is nearest to that other, so it undoes itself, and a
// poor approximation only lowers its rate. Only the *leading* coordinates are turned; the rest are just scaled.

FUNCTION GLOBAL const real *mode_of(const Chain *c, const Settings *s, int number) {
    return s->modes + ((i64)c->rare->fit * MOST_MODES + number) * MODE_SIZE;
}

// What estimates of the metric subtract from a position, so that the distance between modes does not enter them.
FUNCTION GLOBAL const real *present_centre(const Chain *c, const Settings *s) {
    return mode_of(c, s, c->rare->mode) + CENTRE;
}

// Leaves the position's standard scores for that mode in the momentum, and returns the normal's log density there.
FUNCTION wide standardise(const Chain *c, GLOBAL const real *mode, Vectors v) {
    wide squares = 0;
    for (int j = LANE; j < LEADING; j += LANES) {
        wide score = 0;
        ROLLED for (int k = 0; k < LEADING; k++) {
            const int i = (int)mode[PLACES + k];
            score += mode[WHITENING + k * LEADING + j] * (v.position[i] - mode[CENTRE + i]);
        }
        v.momentum[j] = score;
        squares += score * score;
    }
    TEAM_REDUCE(SUM, &squares, 1, v.exchange);
    return mode[HEIGHT] - squares / 2;
}

// Of the working position, whose standard scores for that mode it leaves in the momentum.
RARE_FUNCTION int nearest_mode(const Chain *c, const Settings *s, Vectors v) {
    int nearest = 0;
    wide highest = -INFINITY;
    TEAM_BARRIER();
    ROLLED for (int turn = 0; turn <= c->modes; turn++) {
        const wide height = standardise(c, mode_of(c, s, turn < c->modes ? turn : nearest), v);
        if (turn < c->modes && height > highest) highest = height, nearest = turn;
    }
    TEAM_BARRIER();
    return nearest;
}

// A chain must first have left its mode's peak for the bulk, or a poor approximation would take it away for good.
FUNCTION int may_jump(const Chain *c, const Settings *s) {
    return c->modes > 1 && !c->rare->has_tried_jump && c->iteration >= s->warmup / 20;
}

// Returns whether it has moved the working position to another mode, `proposed_mode`.
RARE_FUNCTION int propose_jump(Chain *c, const Settings *s, Vectors v) {
    c->rare->has_tried_jump = 1;
    const Bits bits = random_bits(c, s, FOR_JITTER, 1);
    wide left = uniform(bits.x, bits.y);
    int other = 0;
    while (other + 1 < c->modes && (left -= mode_of(c, s, other)[CHANCE]) > 0) other++;
    if (other == c->rare->mode) return 0;
    GLOBAL const real *from = mode_of(c, s, c->rare->mode), *to = mode_of(c, s, other);
    for (int i = LANE; i < DIM; i += LANES)
        v.position[i] = to[CENTRE + i] + (v.position[i] - from[CENTRE + i]) * to[WIDTHS + i] / from[WIDTHS + i];
    TEAM_BARRIER();
    for (int j = LANE; j < LEADING; j += LANES) {
        const int i = (int)to[PLACES + j];
        wide value = to[CENTRE + i];
        ROLLED for (int k = 0; k < LEADING; k++) value += to[COLOURING + k * LEADING + j] * v.momentum[k];
        v.position[i] = value;
    }
    c->rare->proposed_mode = other;
    return 1;
}

// What the ratio of the densities must be multiplied by: the map's determinant, and the odds of proposing its reverse.
FUNCTION wide log_jump_factor(GLOBAL const real *from, GLOBAL const real *to) {
    return (wide)to[LOG_VOLUME] - from[LOG_VOLUME] + log((wide)from[CHANCE] / to[CHANCE]);
}

FUNCTION int is_reversible_jump(const Chain *c, int nearest) { return nearest == c->rare->proposed_mode; }

// `nearest` is the mode of the proposed point. Leaves the working position at the chain's draw.
RARE_FUNCTION void judge_jump(Chain *c, const Settings *s, Vectors v, wide log_density, int nearest) {
    const Bits bits = random_bits(c, s, FOR_JITTER, 1);
    const wide gain = log_density - c->draw_log_density
                      + log_jump_factor(mode_of(c, s, c->rare->mode), mode_of(c, s, c->rare->proposed_mode));
    if (is_sound(v, log_density) && is_reversible_jump(c, nearest) && log(uniform(bits.z, bits.w)) < gain) {
        c->draw_log_density = log_density;
        c->rare->has_jumped = 1;
        c->rare->mode = nearest;
        c->rare->jumps += c->iteration >= s->warmup;
        save_proposal(v, c->draw_slot);
    }
    return_to_draw(c, v);
}

// Notes the mode of a trajectory's draw. One that trajectories often enter by themselves is no separate mode.
FUNCTION void note_mode(Chain *c, const Settings *s, Vectors v, int nearest) {
    if (c->iteration >= s->warmup) {
        c->rare->crossings += nearest != c->rare->mode;
        if (LANE == 0) stored(v, VISITS)[nearest] += 1;
    }
    c->rare->mode = nearest;
}

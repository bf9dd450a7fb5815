// Chooses how far to centre each element of a hierarchy. `_density/centring` defines the coordinates, and centring.py
// is the host's side.
//
// With an element's effect held fixed, the gradient of its log scale has the term z² - 1. With z held fixed, that gains
// h = 1 + z g, where g is the gradient of z. Between the two it gains (1 - c) h, and h has mean zero. So 1 - c is
// chosen as the coefficient of a control variate: to make that gradient vary least, which is what the metric does
// too. The location's gradient has the terms z and g. Unlike a variance of the coordinate, these are accurate from a
// few dozen draws, even for one of thousands of elements.

#if IS_CENTRED

// Each is a vector: the mean log scale, and then the sums of both regressions.
enum { MEAN_LOG_SCALE, SCALE_PRODUCTS, SCALE_SQUARES, LOCATION_PRODUCTS, LOCATION_SQUARES };

// What a standard score is multiplied by in a coordinate, as in coordinates.py.
FUNCTION real spread_under(real scale, real weight, real rate) {
    return sqrt(1 - weight + rate * scale * (rate * scale));
}

FUNCTION real spread_at(Vectors v, int i, real scale) {
    return spread_under(scale, stored(v, SCALE_WEIGHTS)[i], stored(v, SCALE_RATES)[i]);
}

// The rest read what the density has just written, so they are of the working position.
FUNCTION real coordinate_under(Vectors v, int i, real scale_weight, real location_weight, real rate) {
    const real scale = stored(v, SCALES)[i], location = stored(v, LOCATIONS)[i];
    const real standard = (v.position[i] - stored(v, LOCATION_WEIGHTS)[i] * location) / spread_at(v, i, scale);
    return location_weight * location + spread_under(scale, scale_weight, rate) * standard;
}

// The working position, in the coordinates that the model declares.
RARE_FUNCTION void to_model_coordinates(Vectors v, GLOBAL real *to) {
    GLOBAL const real *own = stored(v, OWN_WEIGHTS);
    for (int i = LANE; i < DIM; i += LANES) to[i] = coordinate_under(v, i, own[i], own[i], own[i]);
}

// The table of modes is in the search's coordinates, so those stay once a chain has jumped. If none does, the table is
// of no use, and goes.
FUNCTION int is_choosing_centring(const Chain *c, const Settings *s) {
    return c->iteration < (int)s->broadcast[LAST_CENTRING] && !c->rare->has_jumped;
}

// Whether the locations and scales of the next point will be read. A divergence, which needs them, ends a refinement.
FUNCTION int needs_reports(const Chain *c, const Settings *s) {
    return c->iteration <= (int)s->broadcast[LAST_CENTRING] || c->refining;
}

// Whether the chains have chosen together, and all have passed a sync point since the last change.
FUNCTION int has_final_weights(const Chain *c, const Settings *s) {
    return c->sync_point && c->iteration > 2 * (int)s->broadcast[LAST_CENTRING] + 1;
}

// Draws at which a scale is above its mean count for less, or the few largest would decide.
RARE_FUNCTION void measure_centring(Chain *c, Vectors v) {
    GLOBAL real *sums = stored(v, CENTRING_SUMS);
    GLOBAL const real *scales = stored(v, SCALES), *locations = stored(v, LOCATIONS);
    GLOBAL const real *location_weights = stored(v, LOCATION_WEIGHTS);
    const real share = 1.0 / ++c->rare->centring_count;
    FOR_LANES(i, SPAN) {
        const real log_scale = lane_log(scales[i] > 0 ? scales[i] : 1);
        const real offset = (1 - share) * (log_scale - sums[MEAN_LOG_SCALE * STRIDE + i]);
        const real weight = 1 / (1 + lane_exp(2 * offset)), spread = spread_at(v, i, scales[i]);
        const real z = (v.position[i] - location_weights[i] * locations[i]) / spread, g = v.gradient[i] * spread;
        const real h = 1 + z * g;
        sums[MEAN_LOG_SCALE * STRIDE + i] = log_scale - offset;
        sums[SCALE_PRODUCTS * STRIDE + i] -= weight * h * (z * z - 1);
        sums[SCALE_SQUARES * STRIDE + i] += weight * h * h;
        sums[LOCATION_PRODUCTS * STRIDE + i] -= weight * g * z;
        sums[LOCATION_SQUARES * STRIDE + i] += weight * g * g;
    }
}

FUNCTION wide centred_share(wide products, wide squares) {
    const wide share = 1 - products / squares;
    return share > 1 ? 1 : share > 0 ? share : 0;
}

// Leaves the chain's own choice in PROPOSED_CENTRING: the shares of the scale and of the location, and the usual scale.
RARE_FUNCTION void propose_centring(Chain *c, Vectors v) {
    GLOBAL real *sums = stored(v, CENTRING_SUMS), *proposed = stored(v, PROPOSED_CENTRING);
    for (int i = LANE; i < DIM; i += LANES) {
        proposed[i] = centred_share(sums[SCALE_PRODUCTS * STRIDE + i], sums[SCALE_SQUARES * STRIDE + i]);
        proposed[STRIDE + i] = centred_share(sums[LOCATION_PRODUCTS * STRIDE + i], sums[LOCATION_SQUARES * STRIDE + i]);
        proposed[2 * STRIDE + i] = stored(v, SCALES)[i] > 0 ? exp(sums[MEAN_LOG_SCALE * STRIDE + i]) : 0;
        for (int row = 0; row <= LOCATION_SQUARES; row++) sums[row * STRIDE + i] = 0;
    }
    c->has_new_centring = c->rare->centring_count > 0;
    c->rare->centring_count = 0;
}

// The weights change at the early sync points, whether or not the chains stop there.
FUNCTION void end_centring_window(Chain *c, const Settings *s, Vectors v) {
    if (!is_choosing_centring(c, s)) return;
    int end = (int)s->broadcast[LAST_CENTRING];
    while (end / 2 > c->iteration && end / 2 >= FIRST_CENTRING) end /= 2;
    const int awaits_jumps = c->modes > 1 && 2 * end + 1 < (int)s->broadcast[LAST_CENTRING];
    if (c->iteration + 1 == end && !awaits_jumps) propose_centring(c, v);
}

// Moves the working position, and the chain's estimates of its scales, into the proposed coordinates.
RARE_FUNCTION void take_centring(Chain *c, Vectors v) {
    GLOBAL const real *proposed = stored(v, PROPOSED_CENTRING);
    GLOBAL real *moments = stored(v, ESTIMATORS + 4 * c->rare->foreground);
    for (int i = LANE; i < DIM; i += LANES) {
        // At the usual scale the spread is 1, and the coordinate is z plus the centred share of the location, in scales.
        const real usual = proposed[2 * STRIDE + i], inverse = usual > 0 ? 1 / usual : 0;
        const real scale_weight = usual > 0 ? proposed[i] : 0, rate = sqrt(scale_weight) * inverse;
        const real location_weight = proposed[STRIDE + i] * inverse, earlier = spread_at(v, i, usual);
        const real growth = 1 / (earlier * earlier);
        v.position[i] = coordinate_under(v, i, scale_weight, location_weight, rate);
        stored(v, SCALE_WEIGHTS)[i] = scale_weight, stored(v, LOCATION_WEIGHTS)[i] = location_weight;
        stored(v, SCALE_RATES)[i] = rate;
        v.variance[i] *= growth, moments[STRIDE + i] *= growth, moments[3 * STRIDE + i] /= growth;
    }
    c->has_new_centring = c->modes = 0;
}

#else

RARE_FUNCTION void to_model_coordinates(Vectors v, GLOBAL real *to) {
    for (int i = LANE; i < DIM; i += LANES) to[i] = v.position[i];
}

#endif

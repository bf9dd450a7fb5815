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

// These read what the density has just written, so they are of the working position.
FUNCTION wide standard_score(Vectors v, int i) {
    const wide shifted = v.position[i] - stored(v, LOCATION_WEIGHTS)[i] * stored(v, LOCATIONS)[i];
    return shifted * exp(-(wide)stored(v, SCALE_WEIGHTS)[i] * stored(v, LOG_SCALES)[i]);
}

FUNCTION wide coordinate_under(Vectors v, int i, wide scale_weight, wide location_weight) {
    return location_weight * stored(v, LOCATIONS)[i] + exp(scale_weight * stored(v, LOG_SCALES)[i]) * standard_score(v, i);
}

// The working position, in the coordinates that the model declares.
FUNCTION void to_model_coordinates(Vectors v, GLOBAL real *to) {
    GLOBAL const real *own = stored(v, OWN_WEIGHTS);
    for (int i = LANE; i < DIM; i += LANES) to[i] = coordinate_under(v, i, own[i], own[i]);
}

// The table of modes is in the first coordinates, so with several modes those stay.
FUNCTION int is_choosing_centring(const Chain *c, const Settings *s) {
    return c->iteration < LAST_CENTRING(s->warmup) && c->modes < 2;
}

// Draws at which a scale is above its mean count for less, or the few largest would decide.
FUNCTION void measure_centring(Chain *c, Vectors v) {
    GLOBAL real *sums = stored(v, CENTRING_SUMS);
    GLOBAL const real *log_scales = stored(v, LOG_SCALES), *locations = stored(v, LOCATIONS);
    GLOBAL const real *scale_weights = stored(v, SCALE_WEIGHTS), *location_weights = stored(v, LOCATION_WEIGHTS);
    const real share = 1.0 / ++c->centring_count;
    FOR_LANES(i, SPAN) {
        const real offset = (1 - share) * (log_scales[i] - sums[MEAN_LOG_SCALE * STRIDE + i]);
        const real weight = 1 / (1 + lane_exp(2 * offset)), power = lane_exp(scale_weights[i] * log_scales[i]);
        const real z = (v.position[i] - location_weights[i] * locations[i]) / power, g = v.gradient[i] * power;
        const real h = 1 + z * g;
        sums[MEAN_LOG_SCALE * STRIDE + i] = log_scales[i] - offset;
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

// Leaves the chain's own choice in PROPOSED_CENTRING: the shares of the scale and of the location, and the log scale.
FUNCTION void propose_centring(Chain *c, Vectors v) {
    GLOBAL real *sums = stored(v, CENTRING_SUMS), *proposed = stored(v, PROPOSED_CENTRING);
    for (int i = LANE; i < DIM; i += LANES) {
        proposed[i] = centred_share(sums[SCALE_PRODUCTS * STRIDE + i], sums[SCALE_SQUARES * STRIDE + i]);
        proposed[STRIDE + i] = centred_share(sums[LOCATION_PRODUCTS * STRIDE + i], sums[LOCATION_SQUARES * STRIDE + i]);
        proposed[2 * STRIDE + i] = sums[MEAN_LOG_SCALE * STRIDE + i];
        for (int row = 0; row <= LOCATION_SQUARES; row++) sums[row * STRIDE + i] = 0;
    }
    c->has_new_centring = c->centring_count > 0;
    c->centring_count = 0;
}

// The weights change at the early sync points, whether or not the chains stop there.
FUNCTION void end_centring_window(Chain *c, const Settings *s, Vectors v) {
    if (!is_choosing_centring(c, s)) return;
    int end = LAST_CENTRING(s->warmup);
    while (end / 2 > c->iteration && end / 2 >= FIRST_CENTRING) end /= 2;
    if (c->iteration + 1 == end) propose_centring(c, v);
}

// Moves the working position, and the chain's estimates of its scales, into the proposed coordinates.
FUNCTION void take_centring(Chain *c, Vectors v) {
    GLOBAL const real *proposed = stored(v, PROPOSED_CENTRING);
    GLOBAL real *scale_weights = stored(v, SCALE_WEIGHTS), *moments = stored(v, ESTIMATORS + 4 * c->foreground);
    for (int i = LANE; i < DIM; i += LANES) {
        const wide scale_weight = proposed[i], log_scale = proposed[2 * STRIDE + i];
        // At the usual scale, the coordinate is then a multiple of the effect less that share of the location.
        const real location_weight = proposed[STRIDE + i] * exp((scale_weight - 1) * log_scale);
        const real growth = exp(2 * (scale_weight - scale_weights[i]) * log_scale);
        v.position[i] = coordinate_under(v, i, scale_weight, location_weight);
        scale_weights[i] = scale_weight, stored(v, LOCATION_WEIGHTS)[i] = location_weight;
        v.variance[i] *= growth, moments[STRIDE + i] *= growth, moments[3 * STRIDE + i] /= growth;
    }
    c->has_new_centring = 0;
}

#else

FUNCTION void to_model_coordinates(Vectors v, GLOBAL real *to) {
    for (int i = LANE; i < DIM; i += LANES) to[i] = v.position[i];
}

#endif

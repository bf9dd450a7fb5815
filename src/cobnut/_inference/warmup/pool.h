// A chain's side of pooled adaptation; pool.py is the host's.

// The first few chains record evenly spaced draws, with their gradients, for the host to estimate a metric from.
FUNCTION void record_draw(const Chain *c, const Settings *s, Vectors v) {
    const int since = (int)c->iteration - (int)s->broadcast[FIRST_RECORDED];
    const int every = (int)s->broadcast[RECORDED_EVERY];
    if (c->id >= RECORDING_CHAINS || !every || since < 0 || since % every) return;
    GLOBAL real *place = s->history + ((i64)(since / every) * RECORDING_CHAINS + c->id) * 2 * STRIDE;
    FOR_LANES(i, SPAN) place[i] = v.position[i], place[STRIDE + i] = v.gradient[i];
}

// A region's density and its least spread must come from the same draws: in a funnel, one rises as the other falls.
FUNCTION void begin_measured_draws(Chain *c, Vectors v) {
    clear_background(c, v);
    add_to_estimator(v, !c->foreground, ++c->background_count);
}

// Such a tree has not crossed the region that the chain is in.
FUNCTION int was_cut_short(const Chain *c) { return c->reached_limit || c->diverged; }

// Of a coordinate's variance in the measured draws, in the longer window, and according to the metric.
FUNCTION wide widest_variance(wide measured, real longer, real metric) {
    return fmax(measured, (wide)fmax(longer, metric));
}

// Finds what strays.py needs to know of the region that the chain was in before a sync point: its mean log density,
// and bounds on its entropy.
FUNCTION void measure_region(Chain *c, const Settings *s, Vectors v) {
    if (!is_measured_draw(c, s)) return;
    const i64 left = (i64)s->broadcast[NEXT_SYNC] - c->iteration;
    if (left == MEASURED_DRAWS) {
        c->region_log_density = c->trees_cut_short = 0;
        begin_measured_draws(c, v);
    }
    c->region_log_density += c->draw_log_density / MEASURED_DRAWS;
    c->trees_cut_short += was_cut_short(c);
    if (left > 1) return;
    const int is_uncrossed = 4 * c->trees_cut_short >= MEASURED_DRAWS;
    const wide log_factor = log((wide)(is_uncrossed ? UNCROSSED_WIDTH_FACTOR : WIDTH_FACTOR));
    GLOBAL const real *moments = stored(v, ESTIMATORS + 4 * !c->foreground);
    GLOBAL const real *longer = stored(v, ESTIMATORS + 4 * c->foreground);
    const wide share = 1 / (wide)c->background_count;
    wide least = 0, most = 0;
    for (int i = LANE; i < DIM; i += LANES) {
        if (v.variance[i] == 0) continue;
        const wide mean = moments[2 * STRIDE + i], variance = share * moments[STRIDE + i];
        const wide widest = widest_variance(variance, longer[STRIDE + i] / c->foreground_count, v.variance[i]);
        least += log(fmin(variance, 1 / (share * moments[3 * STRIDE + i] + mean * mean))) / 2;
        most += log(widest) / 2 + log_factor;
    }
    wide totals[] = {least, most};
    TEAM_REDUCE(SUM, totals, 2, v.exchange);
    c->least_entropy = totals[0], c->most_entropy = totals[1];
}

// A chain whose own scales are far from the pool's is in another mode, or has not reached the typical set. It
// adapts by itself.
FUNCTION int agrees_with_pool(const Chain *c, const Settings *s, Vectors v) {
    if (c->foreground_count >= 3) update_metric(c, v);
    wide objections = 0;  // Coordinates whose variance is far from the pool's.
    FOR_LANES(i, SPAN, reduction(+: objections))
        objections += (v.variance[i] > AGREEMENT * s->pool[i]) | (s->pool[i] > AGREEMENT * v.variance[i]);
    TEAM_REDUCE(SUM, &objections, 1, v.exchange);
    return objections == 0;
}

// The next sync point must judge a chain by the draws that the pool will use. A short warm-up ends before the
// estimators' own windows would forget the first draws, whose spread would keep the chain out of the pool for good.
FUNCTION void restart_estimators(Chain *c, Vectors v) {
    switch_estimators(c, v);
    switch_estimators(c, v);
    add_to_estimators(c, v);
}

// The median step size is broadcast once every chain has ended warm-up.
FUNCTION void take_pool_step(Chain *c, const Settings *s) {
    const wide step = s->broadcast[POOL_STEP];
    if (c->pooled && step < 2 * c->step_size && c->step_size < 2 * step) c->step_size = step;
}

// A chain that ends warm-up in a funnel's neck has a far shorter step than the rest. It soon leaves, and all would then
// wait for it at every draw. So it tunes its step once more; in a narrow mode it comes to the same one again.
FUNCTION void repeat_tuning(Chain *c, const Settings *s) {
    c->iteration = (i64)(0.85 * s->warmup) + 1;
    c->averaged = 0;
}

FUNCTION void take_broadcast(Chain *c, const Settings *s, Vectors v) {
    c->sync_point = (int)s->broadcast[SYNC_POINT];
    take_pool_step(c, s);
    if (2 * c->step_size <= s->broadcast[POOL_STEP]) repeat_tuning(c, s);
    if (s->broadcast[HAS_METRIC] == 0) return;
    const int was_rotated = c->metric_rank != 0;
    c->pooled = agrees_with_pool(c, s, v);
    c->metric_rank = c->pooled ? (int)s->broadcast[POOL_RANK] : 0;
    restart_estimators(c, v);
    if (c->pooled) {
        FOR_LANES(i, SPAN) v.variance[i] = s->pool[i];
        c->averaged = 0;
        c->metric_changed = 1;
    }
    if (was_rotated != (c->metric_rank != 0)) begin_step_search(c);
}

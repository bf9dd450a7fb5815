// A chain's side of pooled adaptation; pool.py is the host's.

// The first few chains show the host evenly spaced draws, with their gradients.
FUNCTION void show_draw(const Chain *c, const Settings *s, Vectors v) {
    const int since = (int)c->iteration - (int)s->notice[FIRST_SHOWN], every = (int)s->notice[SHOWN_EVERY];
    if (c->id >= WITNESSES || !every || since < 0 || since % every) return;
    GLOBAL real *place = s->history + ((i64)(since / every) * WITNESSES + c->id) * 2 * STRIDE;
    FOR_LANES(i, SPAN) place[i] = v.position[i], place[STRIDE + i] = v.gradient[i];
}

// What strays.py needs to know of the region that the chain was in before a meeting. The density and the least spread
// must come from the same draws: in a funnel, one rises as the other falls. The most spread is the widest that those
// draws, the longer window or the metric show, times SPARE_WIDTH for ripples that turn a chain early. Trees that
// diverge, or end at the limit of depth, have not crossed the region. If a quarter do, the factor is UNSEEN_WIDTH.
FUNCTION void measure_region(Chain *c, const Settings *s, Vectors v) {
    enum { SPARE_WIDTH = 2, UNSEEN_WIDTH = 10000 };
    if (!is_measured_draw(c, s)) return;
    const i64 left = (i64)s->notice[NEXT_MEETING] - c->iteration;
    if (left == MEASURED_DRAWS) {
        c->late_log_density = c->most_entropy = 0;
        clear_background(c, v);
        add_to_estimator(v, !c->foreground, ++c->background_count);
    }
    c->late_log_density += c->draw.log_density / MEASURED_DRAWS;
    c->most_entropy += c->reached_limit || c->diverged;  // Until the last draw, it counts those trees.
    if (left > 1) return;
    const wide unseen = log((wide)(4 * c->most_entropy >= MEASURED_DRAWS ? UNSEEN_WIDTH : SPARE_WIDTH));
    GLOBAL const real *moments = stored(v, ESTIMATORS + 4 * !c->foreground);
    GLOBAL const real *longer = stored(v, ESTIMATORS + 4 * c->foreground);
    const wide share = 1 / (wide)c->background_count;
    wide least = 0, most = 0;
    for (int i = LANE; i < DIM; i += LANES) {
        if (v.variance[i] == 0) continue;
        const wide mean = moments[2 * STRIDE + i], variance = share * moments[STRIDE + i];
        const wide widest = fmax(variance, (wide)fmax(longer[STRIDE + i] / c->foreground_count, v.variance[i]));
        least += log(fmin(variance, 1 / (share * moments[3 * STRIDE + i] + mean * mean))) / 2;
        most += log(widest) / 2 + unseen;
    }
    wide totals[] = {least, most};
    TEAM_REDUCE(SUM, totals, 2, v.exchange);
    c->least_entropy = totals[0], c->most_entropy = totals[1];
}

// A chain whose own scales are far from the pool's is in another mode, or still on its way, and adapts by itself.
FUNCTION int agrees_with_pool(const Chain *c, const Settings *s, Vectors v) {
    if (c->foreground_count >= 3) update_metric(c, v);
    wide objections = 0;
    FOR_LANES(i, SPAN, reduction(+: objections))
        objections += (v.variance[i] > AGREEMENT * s->pool[i]) | (s->pool[i] > AGREEMENT * v.variance[i]);
    TEAM_REDUCE(SUM, &objections, 1, v.exchange);
    return objections == 0;
}

// The next meeting must judge a chain by the draws that the pool will use. A short warm-up ends before the estimators'
// own windows would forget the way in, whose spread would keep the chain out of the pool for good.
FUNCTION void restart_estimators(Chain *c, Vectors v) {
    switch_estimators(c, v);
    switch_estimators(c, v);
    add_to_estimators(c, v);
}

// The median step size is posted once every chain has ended warm-up.
FUNCTION void take_pool_step(Chain *c, const Settings *s) {
    const wide step = s->notice[POOL_STEP];
    if (c->pooled && step < 2 * c->step_size && c->step_size < 2 * step) c->step_size = step;
}

// A chain that ends warm-up in a funnel's neck has a far shorter step than the rest. It soon leaves, and all would then
// wait for it at every draw. So it tunes its step once more; in a narrow mode it comes to the same one again.
FUNCTION void repeat_tuning(Chain *c, const Settings *s) {
    c->iteration = (i64)(0.85 * s->warmup) + 1;
    c->averaged = 0;
}

FUNCTION void hear_meeting(Chain *c, const Settings *s, Vectors v) {
    c->meeting = (int)s->notice[MEETING];
    c->mishaps = 0;
    take_pool_step(c, s);
    if (2 * c->step_size <= s->notice[POOL_STEP]) repeat_tuning(c, s);
    if (s->notice[HAS_METRIC] == 0) return;
    const int was_rotated = c->rank != 0;
    c->pooled = agrees_with_pool(c, s, v);
    c->rank = c->pooled ? (int)s->notice[POOL_RANK] : 0;
    restart_estimators(c, v);
    if (c->pooled) {
        FOR_LANES(i, SPAN) v.variance[i] = s->pool[i];
        c->averaged = 0;
        c->metric_changed = 1;
    }
    if (was_rotated != (c->rank != 0)) begin_step_search(c);
}

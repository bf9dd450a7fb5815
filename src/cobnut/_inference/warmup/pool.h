// A chain's side of pooled adaptation; pool.py is the host's.

// The first few chains record evenly spaced draws, with their gradients, for the host to estimate a metric from.
FUNCTION void record_draw(const Chain *c, const Settings *s, Vectors v) {
    const int since = (int)c->iteration - (int)s->broadcast[FIRST_RECORDED];
    const int every = (int)s->broadcast[RECORDED_EVERY];
    if (c->id >= RECORDING_CHAINS || !every || since < 0 || since % every) return;
    GLOBAL real *place = s->history + ((i64)(since / every) * RECORDING_CHAINS + c->id) * 2 * STRIDE;
    GLOBAL const real *centre = present_centre(c, s);
    FOR_LANES(i, SPAN) place[i] = v.position[i] - centre[i], place[STRIDE + i] = v.gradient[i];
}

// A chain whose own scales are far from the pool's is in another mode, or has not reached the typical set. It
// adapts by itself.
FUNCTION int agrees_with_pool(const Chain *c, const Settings *s, Vectors v) {
    if (c->rare->foreground_count >= 3) update_metric(c, v);
    wide objections = 0;  // Coordinates whose variance is far from the pool's.
    FOR_LANES(i, SPAN, reduction(+: objections))
        objections += (v.variance[i] > AGREEMENT * s->pool[i]) | (s->pool[i] > AGREEMENT * v.variance[i]);
    TEAM_REDUCE(SUM, &objections, 1, v.exchange);
    return objections == 0;
}

// The next sync point must judge a chain by the draws that the pool will use. A short warm-up ends before the
// estimators' own windows would forget the first draws, whose spread would keep the chain out of the pool for good.
RARE_FUNCTION void restart_estimators(Chain *c, const Settings *s, Vectors v) {
    switch_estimators(c, v);
    switch_estimators(c, v);
    add_to_estimators(c, s, v);
}

// The median step size is broadcast once every chain has ended warm-up.
FUNCTION void take_pool_step(Chain *c, const Settings *s) {
    const wide step = s->broadcast[POOL_STEP];
    if (c->rare->pooled && step < 2 * c->step_size && c->step_size < 2 * step) c->step_size = step;
}

// A chain that ends warm-up in a funnel's neck has a far shorter step than the rest. It soon leaves, and all would then
// wait for it at every draw. So it tunes its step once more; in a narrow mode it comes to the same one again.
FUNCTION void repeat_tuning(Chain *c, const Settings *s) {
    c->iteration = (i64)(0.85 * s->warmup) + 1;
    c->rare->averaged = 0;
}

RARE_FUNCTION void take_broadcast(Chain *c, const Settings *s, Vectors v) {
    c->sync_point = (int)s->broadcast[SYNC_POINT];
    take_pool_step(c, s);
    if (2 * c->step_size <= s->broadcast[POOL_STEP]) repeat_tuning(c, s);
    if (s->broadcast[HAS_METRIC] == 0) return;
    const int was_rotated = c->metric_rank != 0;
    c->rare->pooled = agrees_with_pool(c, s, v);
    c->metric_rank = c->rare->pooled ? (int)s->broadcast[POOL_RANK] : 0;
    restart_estimators(c, s, v);
    if (c->rare->pooled) {
        FOR_LANES(i, SPAN) v.variance[i] = s->pool[i];
        c->rare->averaged = 0;
        c->rare->metric_changed = 1;
    }
    if (was_rotated != (c->metric_rank != 0)) begin_step_search(c);
}

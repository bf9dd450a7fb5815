// A chain's own warm-up, after nutpie (Seyboldt, Carlson and Carpenter, arXiv:2603.18845).
//
// The inverse metric is sqrt(Var position / Var gradient), estimated again at every draw. Two estimators overlap: the
// foreground one is used, and is replaced by the background one whenever that has a full window of draws.
// A chain that has joined the pool (pool.h) keeps estimating, to know whether it still belongs there.

#define EARLY_WINDOW 10
#define FIRST_LATE_WINDOW 80
#define MAX_STEP_SIZE 3.141592653589793  // Half a period, once the metric has scaled the posterior to unit variance.
#define MAX_PROBES 100

// Welford's update with the working position and gradient.
FUNCTION void add_to_estimator(Vectors v, GLOBAL const real *centre, int estimator, int count) {
    GLOBAL real *moments = stored(v, ESTIMATORS + 4 * estimator);
    const real share = 1.0 / count;
    FOR_LANES(i, SPAN) {
        const real position = v.position[i] - centre[i] - moments[i];
        const real gradient = v.gradient[i] - moments[2 * STRIDE + i];
        moments[i] += share * position;
        moments[STRIDE + i] += (1 - share) * position * position;
        moments[2 * STRIDE + i] += share * gradient;
        moments[3 * STRIDE + i] += (1 - share) * gradient * gradient;
    }
}

FUNCTION void add_to_estimators(Chain *c, const Settings *s, Vectors v) {
    add_to_estimator(v, present_centre(c, s), c->rare->foreground, ++c->rare->foreground_count);
    add_to_estimator(v, present_centre(c, s), !c->rare->foreground, ++c->rare->background_count);
}

FUNCTION void clear_background(Chain *c, Vectors v) {
    GLOBAL real *moments = stored(v, ESTIMATORS + 4 * !c->rare->foreground);
    FOR_LANES(i, SPAN) moments[i] = moments[STRIDE + i] = moments[2 * STRIDE + i] = moments[3 * STRIDE + i] = 0;
    c->rare->background_count = 0;
}

FUNCTION void switch_estimators(Chain *c, Vectors v) {
    c->rare->foreground = !c->rare->foreground;
    c->rare->foreground_count = c->rare->background_count;
    clear_background(c, v);
}

// A coordinate whose position or gradient has not varied keeps its scale, with two exceptions. It gets at least a few
// times its rounding, or it could never move. And on an even slope, as in the far tail of a logit, it gets the variance
// of its positions, so that it speeds up until it is back.
FUNCTION void update_metric(const Chain *c, Vectors v) {
    GLOBAL const real *moments = stored(v, ESTIMATORS + 4 * c->rare->foreground);
    const real share = 1.0 / c->rare->foreground_count;
    FOR_LANES(i, SPAN) {
        const wide variance = sqrt((wide)moments[STRIDE + i] / moments[3 * STRIDE + i]);
        const real rounding = (sizeof(real) == 8 ? 0x1p-50 : 0x1p-21) * v.position[i];
        const real least = rounding * rounding + (moments[2 * STRIDE + i] != 0 ? share * moments[STRIDE + i] : 0);
        const real kept = v.variance[i] < least ? bounded_variance(least) : v.variance[i];
        v.variance[i] = (variance > 0) & (variance < INFINITY) ? bounded_variance(variance) : kept;
    }
}

FUNCTION void begin_step_search(Chain *c) {
    c->phase = PROBING;
    c->step_size = 0.1;
    c->rare->attempt = c->rare->probe_direction = 0;
}

// The variance is the search's estimate, or zero where that has none.
RARE_FUNCTION void begin_adaptation(Chain *c, const Settings *s, Vectors v) {
    const int unit = s->broadcast[FIXED_STEP] != 0;
    for (int i = LANE; i < DIM; i += LANES) {
        const wide guess = v.gradient[i] == 0 ? 1 : bounded_variance(1 / fabs((wide)v.gradient[i]));
        v.variance[i] = is_padding(v, i) ? 0 : unit ? 1 : v.variance[i] > 0 ? v.variance[i] : guess;
    }
    add_to_estimators(c, s, v);
    c->rare->window = FIRST_LATE_WINDOW;
    c->phase = BUILDING;
    c->step_size = s->broadcast[FIXED_STEP];
    if (!unit) begin_step_search(c);
}

// Doubles or halves the step size until a single step's acceptance crosses the target, then starts dual averaging.
FUNCTION void probe_step_size(Chain *c, const Settings *s, wide energy) {
    const int direction = is_finite(energy) && exp(c->first_energy - energy) > s->broadcast[TARGET_ACCEPT] ? 1 : -1;
    const int crossed = direction == -c->rare->probe_direction;
    if (!crossed && ++c->rare->attempt < MAX_PROBES && (direction < 0 || 2 * c->step_size < MAX_STEP_SIZE)) {
        c->rare->probe_direction = direction;
        c->step_size *= direction > 0 ? 2 : 0.5;
        return;
    }
    if (crossed && direction < 0) c->step_size /= 2;  // The last that was accepted.
    c->phase = BUILDING;
    c->rare->log_step_average = log(c->step_size);
    c->rare->log_step_centre = log(10 * c->step_size);
    c->rare->acceptance_error = c->rare->updates = c->rare->averaged = 0;
}

// Dual averaging, with the constants of Hoffman and Gelman (arXiv:1111.4246).
FUNCTION void update_step_size(Chain *c, const Settings *s, wide acceptance) {
    const wide count = ++c->rare->updates, root = sqrt(count);
    c->rare->acceptance_error += (s->broadcast[TARGET_ACCEPT] - acceptance - c->rare->acceptance_error) / (count + 10);
    const wide log_step = fmin(c->rare->log_step_centre - c->rare->acceptance_error * root / 0.05, log(MAX_STEP_SIZE));
    const wide averaged_root = sqrt((wide)++c->rare->averaged);
    c->rare->log_step_average += (log_step - c->rare->log_step_average) / (averaged_root * sqrt(averaged_root));
    c->step_size = exp(c->iteration + 1 == s->warmup ? c->rare->log_step_average : log_step);
}

// Learns from the trajectory that has just ended. The working position is its draw.
RARE_FUNCTION void adapt(Chain *c, const Settings *s, Vectors v) {
    const int early = c->iteration < 0.3 * s->warmup;
    const wide metric_draws_left = 0.85 * s->warmup - c->iteration;
    const int next_window = early ? EARLY_WINDOW : c->rare->window + c->rare->window / 2;
    const int late = next_window > metric_draws_left;
    update_step_size(c, s, (late ? c->symmetric_acceptance : c->acceptance) / c->tree_steps);
    if (metric_draws_left <= 0) return;

    // A draw that has not moved, or diverged within a few steps, says nothing new about the posterior.
    const int least = c->diverged ? 4 : 0;
    if (c->draw_distance > least || c->draw_distance < -least) add_to_estimators(c, s, v);
    if (!late && c->rare->background_count >= (early ? EARLY_WINDOW : c->rare->window)) {
        switch_estimators(c, v);
        if (!early) c->rare->window = next_window;
    }
    if (c->rare->foreground_count < 3 || c->rare->pooled) return;
    update_metric(c, v);
    if (!c->rare->metric_changed) begin_step_search(c);
    c->rare->metric_changed = 1;
}

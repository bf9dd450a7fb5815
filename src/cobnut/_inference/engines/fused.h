// The fused engine: the generated density and the state machine loop inside one kernel. A worker takes a chain,
// advances it by at most `budget` steps, and stores it for the next launch. No chain waits for another.

// With many fits, a row of `fits` holds one's seed, and where its part of each table begins.
#if CHAINS_A_FIT
#define FUSED_TABLES TABLE_PARAMETERS, GLOBAL const i64 *fits
#define OWN_TABLES scalars + fit[1], reals + fit[2], indices + fit[3]
#else
#define FUSED_TABLES TABLE_PARAMETERS
#define OWN_TABLES TABLES
#endif

// In centred coordinates the generated functions need the chain's weights. Once all chains have the same, they read the
// first one's, which stay in the cache. The first statistic is the log density, which is kept in the model's own terms.
#if IS_CENTRED
#define TUNING \
    (has_final_weights(&chain, &settings) ? vectors : v.stored) + SCALE_WEIGHTS * STRIDE, \
    LANES == 1 || needs_reports(&chain, &settings) ? stored(v, SCALE_WEIGHTS) : 0
#else
#define TUNING 0, 0
#endif

// If some parameters are not kept, a draw is computed in the worker's own row, and goes from there to its two places.
#ifdef DROPPED_SIZE
#define DRAW_PARAMETERS \
    GLOBAL real *kept_values, GLOBAL real *rows, GLOBAL wide *moments, GLOBAL const i64 *batch_length
#define DRAW_ROW(place) (rows + WORKER * ROW_SIZE)
#else
#define DRAW_PARAMETERS GLOBAL real *kept_values
#define DRAW_ROW(place) (place)
#endif

#define TAKE_VECTOR(name, number) FOR_LANES(i, STRIDE) v.name[i] = stored(v, number)[i];
#define PUT_VECTOR(name, number) FOR_LANES(i, STRIDE) stored(v, number)[i] = v.name[i];
#define SHARE_VECTOR(name, number) if (number < SHARED_VECTORS) v.name = room + number * STRIDE;

KERNEL(run_chains, i64 budget, CHAIN_PARAMETERS, DRAW_PARAMETERS, GLOBAL real *spilled, FUSED_TABLES) {
    Settings settings = SETTINGS;
    SHARED_ARRAY(wide, exchange, EXCHANGE_SIZE);
#if WORK_IS_SHARED
    SHARED_ARRAY(real, work, WORK_VECTORS * STRIDE + SCRATCH_SIZE);
#else
    GLOBAL real *work = spilled + WORKER * (WORK_VECTORS * STRIDE + SCRATCH_SIZE);
#endif
    WORK real *scratch = work + WORK_VECTORS * STRIDE;
#if SHARED_VECTORS  // On CUDA, a team with few neighbours has more room, and keeps there as much as fits.
    LAUNCH_SHARED_ARRAY(real, room);
    if (SCRATCH_IS_SHARED) scratch = room + SHARED_VECTORS * STRIDE;
#endif

    for (i64 id = WORKER; id < chains; id += WORKERS) {
        GLOBAL State *state = (GLOBAL State *)states + id;
        Vectors v = VECTORS;
#if SHARED_VECTORS
        EACH_WORK_VECTOR(SHARE_VECTOR)
#endif
        State rare = *state;
        Chain chain = chain_of(&rare);
        KEEP_IN_MEMORY(rare);
#if CHAINS_A_FIT
        GLOBAL const i64 *row = fits + id / CHAINS_A_FIT * 4;
        const i64 fit[] = {row[0], row[1], row[2], row[3]};
        settings.seed = (u64)fit[0];
        chain.id = (int)(id % CHAINS_A_FIT);
#else
        chain.id = (int)id;
#endif
        EACH_WORK_VECTOR(TAKE_VECTOR)
        TEAM_BARRIER();

        for (i64 step = 0; step < budget && may_step(&chain, &settings); step++) {
            if (LANES == 1 && chain.iteration >= *(GLOBAL const volatile i64 *)stop) break;  // For Ctrl-C.
            int failed;
            prepare_step(&chain, &settings, v);
            TEAM_BARRIER();
            const wide value = log_density(v.position, v.gradient, scratch, TUNING, OWN_TABLES, exchange, &failed);
            TEAM_BARRIER();
            chain.evaluations++;
            const int kept = finish_step(&chain, &settings, v, value, failed);
            if (kept < 0) continue;
            TEAM_BARRIER();
            GLOBAL real *place = kept_values + (id * window + kept % settings.window) * KEPT_SIZE;
            GLOBAL real *values = DRAW_ROW(place);
            const wide log_jacobian = keep_values(v.position, values, scratch, TUNING, OWN_TABLES, exchange, &failed);
            if (IS_CENTRED && LANE == 0) v.statistics[(i64)(kept % settings.window) * STATISTIC_COUNT] -= log_jacobian;
            TEAM_BARRIER();
#ifdef DROPPED_SIZE
            FOR_LANES(i, KEPT_SIZE) place[i] = values[i];
            add_to_moments(moments, *batch_length, id, kept, values, 0, DROPPED_SIZE);
            TEAM_BARRIER();
#endif
        }

        TEAM_BARRIER();
        EACH_WORK_VECTOR(PUT_VECTOR)
        if (LANE == 0) *state = state_of(&chain);
        TEAM_BARRIER();
    }
}

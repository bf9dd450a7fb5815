// The fused engine: the generated density and the state machine loop inside one kernel. A worker takes a chain,
// advances it by at most `budget` steps, and stores it for the next launch. Chains never wait for each other's trees.

KERNEL(run_chains, i64 budget, SAMPLER_PARAMETERS, GLOBAL real *kept_values, GLOBAL real *spilled, TABLE_PARAMETERS) {
    const Settings settings = SETTINGS;
    SHARED_ARRAY(wide, exchange, EXCHANGE_SIZE);
#if WORK_IS_SHARED
    SHARED_ARRAY(real, work, WORK_VECTORS * STRIDE + SCRATCH_SIZE);
#else
    GLOBAL real *work = spilled + WORKER * (WORK_VECTORS * STRIDE + SCRATCH_SIZE);
#endif
    WORK real *scratch = work + WORK_VECTORS * STRIDE;

    for (i64 id = WORKER; id < chains; id += WORKERS) {
        GLOBAL Chain *state = (GLOBAL Chain *)(states + id * (CHAIN_BYTES / 8));
        const Vectors v = {work + POSITION * STRIDE, work + GRADIENT * STRIDE, work + MOMENTUM * STRIDE,
                           work + VARIANCE * STRIDE, work + FORCE * STRIDE,
                           vectors + id * (SUBTREES + 3 * max_depth) * STRIDE, exchange};
        const i64 first_kept = id * window;
        Chain chain = *state;
        chain.id = (int)id;
        FOR_LANES(i, WORK_VECTORS * STRIDE) work[i] = v.stored[i];
        TEAM_BARRIER();

        for (i64 step = 0; step < budget && may_step(&chain, &settings); step++) {
            int failed;
            prepare_step(&chain, &settings, v, starts + id * DIM);
            TEAM_BARRIER();
            const wide value = log_density(v.position, v.gradient, scratch, TABLES, exchange, &failed);
            TEAM_BARRIER();
            const int kept = finish_step(&chain, &settings, v, value, failed, kept_stats + first_kept * STAT_COUNT);
            if (kept < 0) continue;
            TEAM_BARRIER();
            GLOBAL real *place = kept_values + (first_kept + kept % settings.window) * KEPT_SIZE;
            keep_values(v.position, place, scratch, TABLES, exchange, &failed);
            TEAM_BARRIER();
        }

        TEAM_BARRIER();
        FOR_LANES(i, WORK_VECTORS * STRIDE) v.stored[i] = work[i];
        if (LANE == 0) *state = chain;
        TEAM_BARRIER();
    }
}

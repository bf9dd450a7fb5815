// The batched engine's kernel, which runs between two evaluations of the density: it ends each chain's step, and
// starts its next. Positions and gradients are rows of the buffers that the density reads and writes.
//
// A kept draw waits, unconstrained, in one of the chain's SLOTS. `collected` counts the draws that the host has taken.

KERNEL(advance_chains, CHAIN_PARAMETERS, GLOBAL real *positions, GLOBAL real *gradients, GLOBAL const wide *totals,
       i64 totals_size, GLOBAL real *waiting, GLOBAL const i64 *collected, GLOBAL wide *team_memory) {
    const Settings settings = SETTINGS;
#if BLOCKS == 1
    SHARED_ARRAY(wide, exchange, EXCHANGE_SIZE);
#else
    wide *exchange = join_team(team_memory);
#endif
    for (i64 id = WORKER; id < chains; id += WORKERS) {
        GLOBAL State *state = (GLOBAL State *)states + id;
        GLOBAL real *work = vectors + id * vector_count * STRIDE;
        Vectors v = VECTORS;
        v.position = positions + id * STRIDE;
        v.gradient = gradients + id * STRIDE;
        State rare = *state;
        Chain chain = chain_of(&rare);
        chain.id = (int)id;
        if (chain.awaiting) {
            GLOBAL const wide *result = totals + id * totals_size;
            chain.evaluations++;
            const int kept = finish_step(&chain, &settings, v, result[0], result[1] != 0);
            if (kept >= 0) {
                GLOBAL real *slot = waiting + (id * SLOTS + kept % SLOTS) * STRIDE;
                FOR_LANES(i, SPAN) slot[i] = v.position[i];
            }
        }
        chain.awaiting = may_step(&chain, &settings) && (chain.iteration - warmup) / thin - collected[id] < SLOTS;
        if (chain.awaiting) prepare_step(&chain, &settings, v);
        TEAM_BARRIER();
        if (LANE == 0) *state = state_of(&chain);
    }
}

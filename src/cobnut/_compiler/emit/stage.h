// The kernel around the stages that run side by side. Each team has at least `words` of `exchange`.
//
// Neighbouring tasks are the same part of different chains, so `teams` of them in one thread block share cached data.
// Such blocks finish that cohort of chains before they start on the next, so that its scratch stays in the cache.
#define STAGE_PARAMETERS \
    GLOBAL const real *restrict input, GLOBAL real *restrict output, GLOBAL real *restrict scratch, \
    GLOBAL wide *restrict totals, GLOBAL const real *restrict tuning, GLOBAL real *restrict reports, \
    TABLE_PARAMETERS, SHARED wide *exchange, int part
#define STAGE_ARGUMENTS input, output, scratch, totals, tuning, reports, TABLES, exchange

#ifndef TEAMS_KERNEL  // A target whose worker is always one team.
#define TEAMS_KERNEL(name, teams, roomy, ...) KERNEL(name, __VA_ARGS__)
#define TEAMS(teams) 1
#define TEAM 0
#endif

#define STAGE_KERNEL(name, function, parts, teams, roomy, words) \
    TEAMS_KERNEL(name, teams, roomy, i64 rows, GLOBAL const real *inputs, GLOBAL real *outputs, \
                 GLOBAL real *scratch, GLOBAL wide *totals, GLOBAL real *tuning, i64 tuning_size, i64 rows_a_tuning, \
                 TABLE_PARAMETERS) { \
        enum { WORDS = words > EXCHANGE_SIZE ? words : EXCHANGE_SIZE }; \
        SHARED_ARRAY(wide, exchange, TEAMS(teams) * WORDS); \
        for (i64 task = WORKER * TEAMS(teams) + TEAM; task < rows * parts; task += WORKERS * TEAMS(teams)) { \
            const i64 first = teams > 1 ? task / (teams * parts) * teams : 0, place = task - first * parts; \
            const i64 cohort = teams > 1 && rows - first > teams ? teams : rows - first; \
            const i64 row = first + place % cohort; \
            GLOBAL real *own = tuning + row / rows_a_tuning * tuning_size; \
            function(inputs + row * INPUT_SIZE, outputs + row * OUTPUT_SIZE, scratch + row * SCRATCH_SIZE, \
                     totals + row * TOTALS_SIZE, own, own, TABLES, exchange + TEAM * WORDS, \
                     (int)(place / cohort)); \
        } \
    }

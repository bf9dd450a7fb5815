// The kernel around one stage. Neighbouring tasks are the same part of different chains, and share cached data.
#define STAGE_PARAMETERS \
    GLOBAL const real *restrict input, GLOBAL real *restrict output, GLOBAL real *restrict scratch, \
    GLOBAL wide *restrict totals, GLOBAL const real *restrict tuning, GLOBAL real *restrict reports, \
    TABLE_PARAMETERS, SHARED wide *exchange, int part

#define STAGE_KERNEL(name, function, parts) \
    KERNEL(name, i64 rows, GLOBAL const real *inputs, GLOBAL real *outputs, GLOBAL real *scratch, GLOBAL wide *totals, \
           GLOBAL real *tuning, i64 tuning_size, i64 rows_a_tuning, TABLE_PARAMETERS) { \
        SHARED_ARRAY(wide, exchange, EXCHANGE_SIZE); \
        for (i64 task = WORKER; task < rows * parts; task += WORKERS) { \
            const i64 row = task % rows; \
            GLOBAL real *own = tuning + row / rows_a_tuning * tuning_size; \
            function(inputs + row * INPUT_SIZE, outputs + row * OUTPUT_SIZE, scratch + row * SCRATCH_SIZE, \
                     totals + row * TOTALS_SIZE, own, own, TABLES, exchange, (int)(task / rows)); \
        } \
    }

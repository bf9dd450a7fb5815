// Applies the generated function `compute` to each row of a batch. A worker takes one row at a time.
KERNEL(compute_rows, i64 rows, GLOBAL const real *inputs, GLOBAL real *outputs, GLOBAL real *results,
       GLOBAL real *scratch, TABLE_PARAMETERS) {
    SHARED_ARRAY(wide, exchange, EXCHANGE_SIZE);
    int failed;
    for (i64 row = WORKER; row < rows; row += WORKERS) {
        const wide result = compute(inputs + row * INPUT_SIZE, outputs + row * OUTPUT_SIZE,
                                    scratch + WORKER * SCRATCH_SIZE, 0, 0, TABLES, exchange, &failed);
        if (LANE == 0) results[row] = result;
        TEAM_BARRIER();
    }
}

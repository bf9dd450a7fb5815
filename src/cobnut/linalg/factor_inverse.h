// inv(L Lᵀ) on the host: a sweep whose Cholesky factor is known, so that nothing right of the panel's block is updated.
// A worker sweeps in its own part of `room`.
KERNEL(run, i64 count, i64 n, const real *factors, i64 factor_step, i64 row_step, i64 column_step, real *inverses,
       real *room, i64 pitch, i64 block, FLAG_PARAMETERS) {
    real *swept = room + WORKER * (pitch * pitch + block * (pitch + block));
    real *panel = swept + pitch * pitch, *corner = panel + block * pitch;
    for (i64 member = WORKER; member < count; member += WORKERS) {
        __builtin_memset(swept, 0, (pitch + block) * pitch * sizeof(real));
        for (int first = 0; first < n; first += block) {
            const int depth = n - first < block ? n - first : block;
            const int vectors = (first + depth + SIMD_WIDTH - 1) / SIMD_WIDTH;
            const real *band = factors + member * factor_step + first * column_step;
            take_rows(swept, panel, first, depth, pitch);
            for (int k = 0; k < depth; k++) {
                const real *column = band + k * column_step, diagonal = column[(first + k) * row_step];
                corner[k * depth + k] = diagonal == 0 ? raise_flag(FLAGS, 0, 0) : 1 / diagonal;
                for (int i = k + 1; i < depth; i++) corner[k * depth + i] = column[(first + i) * row_step];
                for (unsigned i = first + depth; i < n; i++) panel[IN_PANEL(k, i, depth)] = -column[i * row_step];
            }
            solve_panel((Simd *)panel, corner, depth, vectors);
            add_gram(swept, panel, depth, n, pitch, vectors);
        }
        symmetrise(inverses + member * n * n, n, swept, n, pitch);
    }
}

// Joins every pair of inverted blocks of `width` rows. For [[A1, 0], [A3, A2]], one launch forms T = inv(A2) A3, and a
// second, with `finishing` set, forms -T inv(A1) and the zeros across the diagonal. Tiles of zeros are skipped.
// `products` holds each matrix's products T, one below another, in `height` rows.
KERNEL(run, MATRIX_PARAMETERS, GLOBAL real *products, i64 height, i64 width, i64 finishing) {
    SHARED_ARRAY(real, left, TILE * PITCH);
    SHARED_ARRAY(real, right, TILE * PITCH);
    const i64 across = width / TILE, down = (height + TILE - 1) / TILE;
    for (i64 task = WORKER; task < count * down * across; task += WORKERS) {
        const i64 member = task / across / down, stacked = task / across % down * TILE;
        // A1 starts at `upper` and A2 at `lower`. The tile starts at (row, column) of the whole matrix.
        const i64 upper = stacked / width * 2 * width, lower = upper + width;
        const i64 row = lower + stacked % width, column = upper + task % across * TILE;
        const int rows = at_most_a_tile(size - row);
        GLOBAL const real *matrix = matrices + member * matrix_step;
        GLOBAL real *inverse = inverses + member * size * size, *product = products + (member * height + stacked) * width;
        real sums[OWNED][OWNED];
        FOR_OWNED(i, j) sums[i][j] = 0;
        for (i64 k = finishing ? column : lower; k < (finishing ? lower : row + rows); k += TILE) {
            if (finishing) {
                load(left, product + (k - upper), width, 1, rows, TILE);
                load(right, inverse + k * size + column, size, 1, TILE, TILE);
            } else {
                const int depth = at_most_a_tile(size - k);
                load(left, inverse + row * size + k, size, 1, rows, depth);
                load(right, matrix + k * row_step + column * column_step, row_step, column_step, depth, TILE);
            }
            add_product(sums, left, right);
        }
        if (finishing) {
            FOR_OWNED(i, j) if (ROW(i) < rows) inverse[(row + ROW(i)) * size + column + COLUMN(j)] = -sums[i][j];
            FOR_TILE if (ALONG < rows) inverse[(column + LINE) * size + row + ALONG] = 0;
            continue;
        }
        FOR_OWNED(i, j) if (ROW(i) < rows) product[ROW(i) * width + column - upper + COLUMN(j)] = sums[i][j];
        int large = 0;
        UNROLLED for (int i = 0; i < OWNED; i++) UNROLLED for (int j = 0; j < OWNED; j++)
            large += fabs(sums[i][j]) > SAFE_GROWTH;
        if (large) growth[member] = INFINITY;  // Lanes may race, but all store the same.
    }
}

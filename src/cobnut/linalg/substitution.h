// Inverts again, by forward substitution, each matrix in which a product T has grown past SAFE_GROWTH. A team owns a
// strip of columns and works down it, from the diagonal block, which is already right.

// Lane c owns column c of the tile, so this needs no barrier.
FUNCTION void solve_tile(SHARED real *tile, GLOBAL const real *corner, i64 row_step, i64 column_step, int rows,
                         int unit_diagonal) {
    for (int row = 0; row < rows; row++) {
        for (int above = 0; above < row; above++) {
            const real entry = corner[row * row_step + above * column_step];
            FOR_LANES(c, TILE) tile[row * PITCH + c] -= entry * tile[above * PITCH + c];
        }
        const real pivot = unit_diagonal ? 1 : corner[row * (row_step + column_step)];
        FOR_LANES(c, TILE) tile[row * PITCH + c] /= pivot;
    }
}

KERNEL(run, MATRIX_PARAMETERS, i64 unit_diagonal) {
    SHARED_ARRAY(real, left, TILE * PITCH);
    SHARED_ARRAY(real, right, TILE * PITCH);
    const i64 strips = (size - 1) / TILE;
    for (i64 task = WORKER; task < count * strips; task += WORKERS) {
        const i64 member = task / strips, column = task % strips * TILE;
        if (!(growth[member] > SAFE_GROWTH)) continue;
        GLOBAL real *strip = inverses + member * size * size + column;
        for (i64 row = column + TILE; row < size; row += TILE) {
            GLOBAL const real *band = matrices + member * matrix_step + row * row_step;
            const int rows = at_most_a_tile(size - row);
            real sums[OWNED][OWNED];
            FOR_OWNED(i, j) sums[i][j] = 0;
            for (i64 k = column; k < row; k += TILE) {
                load(left, band + k * column_step, row_step, column_step, rows, TILE);
                load(right, strip + k * size, size, 1, TILE, TILE);
                add_product(sums, left, right);
            }
            FOR_OWNED(i, j) right[ROW(i) * PITCH + COLUMN(j)] = -sums[i][j];
            TEAM_BARRIER();
            solve_tile(right, band + row * column_step, row_step, column_step, rows, (int)unit_diagonal);
            TEAM_BARRIER();
            FOR_TILE if (LINE < rows) strip[(row + LINE) * size + ALONG] = right[LINE * PITCH + ALONG];
            TEAM_BARRIER();
        }
    }
}

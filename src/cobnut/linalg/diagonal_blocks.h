// Inverts the diagonal blocks of lower triangular matrices, by substitution. A block has BLOCK rows, a power of two.
// A lane keeps whole columns of an inverse to itself, so substitution needs no barrier: one column on a GPU, where
// a team takes several blocks at once, and all of them on the host.
#define OWNED (LANES == 1 ? BLOCK : 1)
#define TEAM_BLOCKS (LANES * OWNED / BLOCK)
#define PITCH (BLOCK + 1)  // Odd, so that a column lies in different banks.
#define FOR_OWNED(k) SIMD_LOOP for (int k = 0; k < OWNED; k++)
#define VECTORS ((OWNED + SIMD_WIDTH - 1) / SIMD_WIDTH)
#define FOR_VECTORS(v) SHORT_LOOP for (int v = 0; v < VECTORS; v++)
#define VECTOR(row, v) (*(Simd *)&(row)[v * SIMD_WIDTH])

// Copies the lower triangle, and pads it with the identity. Neighbouring lanes read neighbouring addresses.
FUNCTION void load_block(SHARED real *block, GLOBAL const real *READ_ONLY corner, int by_columns, i64 near, i64 far,
                         int rows, int first, int unit_diagonal) {
    UNROLLED for (int line = 0; line < BLOCK; line++) FOR_OWNED(k) {
        const int row = by_columns ? first + k : line, column = by_columns ? line : first + k;
        const int stored = row < rows && column + unit_diagonal <= row;
        block[row * PITCH + column] = stored ? corner[line * far + (first + k) * near] : (real)(row == column);
    }
}

// The diagonal of `block` holds reciprocals.
FUNCTION void substitute(real x[BLOCK][VECTORS * SIMD_WIDTH], SHARED const real *block, int first) {
    UNROLLED for (int row = 0; row < BLOCK; row++) {
        SIMD_LOOP for (int k = 0; k < VECTORS * SIMD_WIDTH; k++) x[row][k] = row == first + k;
        Simd rest[VECTORS];
        FOR_VECTORS(v) rest[v] = VECTOR(x[row], v);
        UNROLLED for (int above = 0; above < row; above++)
            FOR_VECTORS(v) rest[v] -= block[row * PITCH + above] * VECTOR(x[above], v);
        FOR_VECTORS(v) VECTOR(x[row], v) = rest[v] * block[row * PITCH + row];
    }
}

KERNEL(run, MATRIX_PARAMETERS, i64 unit_diagonal, FLAG_PARAMETERS) {
    SHARED_ARRAY(real, blocks, TEAM_BLOCKS * (BLOCK * PITCH + 1));
    const int place = LANE / BLOCK, first = LANE % BLOCK;
    SHARED real *block = blocks + place * (BLOCK * PITCH + 1);
    const i64 per_matrix = (size + BLOCK - 1) / BLOCK;
    for (i64 base = WORKER * TEAM_BLOCKS; base < count * per_matrix; base += WORKERS * TEAM_BLOCKS) {
        const i64 member = (base + place) / per_matrix, origin = (base + place - member * per_matrix) * BLOCK;
        const int rows = member >= count ? 0 : size - origin < BLOCK ? (int)(size - origin) : BLOCK;
        if (size > BLOCK && rows && origin + first == 0) growth[member] = 0;
        GLOBAL const real *corner = matrices + member * matrix_step + origin * (row_step + column_step);
        if (column_step == 1) load_block(block, corner, 0, 1, row_step, rows, first, (int)unit_diagonal);
        else load_block(block, corner, 1, row_step, column_step, rows, first, (int)unit_diagonal);
        for (int k = 0; k < OWNED; k++) {  // In either order, a lane has loaded the diagonal of its own columns.
            SHARED real *entry = block + (first + k) * (PITCH + 1);
            *entry = *entry == 0 ? raise_flag(FLAGS, 0, 0) : 1 / *entry;
        }
        TEAM_BARRIER();
        real x[BLOCK][VECTORS * SIMD_WIDTH];
        substitute(x, block, first);
        GLOBAL real *inverse = inverses + (member * size + origin) * size + origin + first;
        UNROLLED for (int row = 0; row < BLOCK; row++) FOR_OWNED(k)
            if (row < rows && first + k < rows) inverse[row * size + k] = first + k <= row ? x[row][k] : 0;
        TEAM_BARRIER();
    }
}

// Products of square tiles. A team owns a tile of the result. Its lanes form a square, and each keeps every SIDE-th row
// and column of the tile.
#define TILE BLOCK
#define SIDE (LANES == 1 ? 1 : 8)
#define OWNED (TILE / SIDE)
#define PITCH (TILE + (LANES > 1))  // Odd on a GPU, so that a column lies in different banks.
#define FOR_OWNED(i, j) UNROLLED for (int i = 0; i < OWNED; i++) SIMD_LOOP for (int j = 0; j < OWNED; j++)
#define ROW(i) (LANE / SIDE + (i) * SIDE)
#define COLUMN(j) (LANE % SIDE + (j) * SIDE)

// The sums that fit in registers at once. They are all of a GPU lane's.
#define PATCH_ROWS 4
#define PATCH_VECTORS (LANES == 1 ? 2 : OWNED)
#define FOR_PATCH(i, j) \
    UNROLLED SHORT_LOOP for (int i = 0; i < PATCH_ROWS; i++) UNROLLED SHORT_LOOP for (int j = 0; j < PATCH_VECTORS; j++)

// Visits each LINE of a tile, a row or a column, so that neighbouring lanes take neighbouring places ALONG it.
#define FOR_TILE \
    UNROLLED for (int turn = 0; turn < TILE; turn += (LANES + TILE - 1) / TILE) \
        SIMD_LOOP for (int step = 0; step < (LANES == 1 ? TILE : 1); step++)
#define LINE (turn + LANE / TILE)
#define ALONG (step + LANE % TILE)

FUNCTION int at_most_a_tile(i64 count) { return count < TILE ? (int)count : TILE; }

// Pads with zeros.
FUNCTION void load(SHARED real *tile, GLOBAL const real *corner, i64 row_step, i64 column_step, int rows, int columns) {
    if (column_step == 1) {
        FOR_TILE tile[LINE * PITCH + ALONG] = LINE < rows && ALONG < columns ? corner[LINE * row_step + ALONG] : 0;
    } else {
        FOR_TILE tile[ALONG * PITCH + LINE] =
            LINE < columns && ALONG < rows ? corner[LINE * column_step + ALONG * row_step] : 0;
    }
}

// The barriers let the team load the two tiles just before this, and again just after.
FUNCTION void add_product(real sums[OWNED][OWNED], SHARED const real *left, SHARED const real *right) {
    TEAM_BARRIER();
    for (int top = 0; top < OWNED; top += PATCH_ROWS)
        for (int start = 0; start < OWNED; start += PATCH_VECTORS * SIMD_WIDTH) {
            Simd patch[PATCH_ROWS][PATCH_VECTORS];
            FOR_PATCH(i, j) patch[i][j] = *(Simd *)&sums[top + i][start + j * SIMD_WIDTH];
            UNROLLED for (int k = 0; k < TILE; k++) FOR_PATCH(i, j)
                patch[i][j] += left[ROW(top + i) * PITCH + k] *
                               *(SHARED const Simd *)&right[k * PITCH + COLUMN(start + j * SIMD_WIDTH)];
            FOR_PATCH(i, j) *(Simd *)&sums[top + i][start + j * SIMD_WIDTH] = patch[i][j];
        }
    TEAM_BARRIER();
}

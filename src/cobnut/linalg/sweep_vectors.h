// The sweep on the host; see _sweep.py. One thread takes a matrix, a block of pivots at a time. A panel holds the
// block's rows as [vector of columns][pivot], so that the update reads it in order.
#define SWEPT_ROWS (SIMD_BYTES == 64 ? 8 : 4)  // By three vectors, this many rows of sums fit in the registers.
#define IN_PANEL(pivot, column, depth) \
    (((column) / SIMD_WIDTH * (depth) + (pivot)) * SIMD_WIDTH + (column) % SIMD_WIDTH)

// Copies minus the lower triangle, and returns the asymmetry.
FUNCTION real start_sweep(real *restrict swept, real *restrict scales, const real *restrict matrix, int n, int pitch) {
    real worst = 0;
    for (int i = 0; i < n; i++) scales[i] = 1 / matrix[i * n + i];
    for (int i = 0; i < n; i++)
        FOR_LANES(j, i + 1, reduction(max: worst)) {
            const real gap = matrix[i * n + j] - matrix[j * n + i], square = (gap * scales[i]) * (gap * scales[j]);
            const real asymmetry = square == square ? square : INFINITY;
            worst = asymmetry > worst ? asymmetry : worst;
            swept[i * pitch + j] = -matrix[i * n + j];
        }
    return worst;
}

// Moves the rows of the pivots from `first` into the panel, and leaves zeros. The identity stands for their corner.
FUNCTION void take_rows(real *restrict swept, real *restrict panel, int first, int depth, int pitch) {
    for (int k = 0; k < depth; k++) {
        real *row = swept + (first + k) * pitch;
        for (unsigned j = 0; j < first + depth; j += SIMD_WIDTH) {
            *(Simd *)&panel[IN_PANEL(k, j, depth)] = j < first ? *(Simd *)&row[j] : (Simd){0};
            *(Simd *)&row[j] = (Simd){0};
        }
        panel[IN_PANEL(k, first + k, depth)] = 1;
    }
}

// The same for their columns, below the corner.
FUNCTION void take_columns(real *restrict swept, real *restrict panel, int first, int depth, int pitch) {
    for (unsigned i = first + depth; i < pitch; i++) {
        real *row = swept + i * pitch + first, *column = panel + IN_PANEL(0, i, depth);
        for (int k = 0; k < depth; k++) column[k * SIMD_WIDTH] = row[k];
        for (int k = 0; k < depth; k += SIMD_WIDTH) *(Simd *)&row[k] = (Simd){0};
    }
}

// The transpose of the corner's Cholesky factor, with reciprocals on the diagonal.
FUNCTION void factor_corner(real *restrict corner, real *restrict pivots, int depth) {
    for (int k = 0; k < depth; k++) {
        real *row = corner + k * depth;
        pivots[k] = row[k] > 0 ? row[k] : NAN;
        const real inverse = 1 / pivots[k], scale = sqrt(pivots[k]) * inverse;
        for (int i = k + 1; i < depth; i++) {
            const real factor = row[i] * inverse;
            for (int j = i; j < depth; j++) corner[i * depth + j] -= factor * row[j];
            row[i] *= scale;
        }
        row[k] = scale;
    }
}

// Forward substitution, on `width` vectors of columns side by side.
FUNCTION void solve_vectors(Simd *panel, const real *corner, int depth, int width) {
    for (int k = 0; k < depth; k++) {
        Simd rest[4];
        SHORT_LOOP for (int v = 0; v < width; v++) rest[v] = panel[v * depth + k];
        for (int j = 0; j < k; j++)
            SHORT_LOOP for (int v = 0; v < width; v++) rest[v] -= corner[j * depth + k] * panel[v * depth + j];
        SHORT_LOOP for (int v = 0; v < width; v++) panel[v * depth + k] = rest[v] * corner[k * depth + k];
    }
}

FUNCTION void solve_panel(Simd *panel, const real *corner, int depth, int vectors) {
    int v = 0;
    for (; v + 4 <= vectors; v += 4) solve_vectors(panel + v * depth, corner, depth, 4);
    for (; v < vectors; v++) solve_vectors(panel + v * depth, corner, depth, 1);
}

FUNCTION void update_patch(real *patch, int pitch, const real *rows, const Simd *columns, int depth, int width) {
#define FOR_SWEPT(i, v) SHORT_LOOP for (int i = 0; i < SWEPT_ROWS; i++) SHORT_LOOP for (int v = 0; v < width; v++)
    Simd sums[SWEPT_ROWS][3];
    FOR_SWEPT(i, v) sums[i][v] = (Simd){0};
    for (int k = 0; k < depth; k++) FOR_SWEPT(i, v) sums[i][v] += rows[IN_PANEL(k, i, depth)] * columns[v * depth + k];
    FOR_SWEPT(i, v) *(Simd *)&patch[i * pitch + v * SIMD_WIDTH] += sums[i][v];
}

// Adds the panel's Gram matrix to the lower triangle, in at most so many vectors of columns.
FUNCTION void add_gram(real *swept, const real *panel, int depth, int n, int pitch, int most) {
    for (int i = 0; i < n; i += SWEPT_ROWS) {
        const int reach = (i + SWEPT_ROWS - 1) / SIMD_WIDTH + 1, vectors = reach < most ? reach : most;
        const real *rows = panel + IN_PANEL(0, i, depth);
        int v = 0;
        for (; v + 3 <= vectors; v += 3)
            update_patch(swept + i * pitch + v * SIMD_WIDTH, pitch, rows, (const Simd *)panel + v * depth, depth, 3);
        for (; v < vectors; v++)
            update_patch(swept + i * pitch + v * SIMD_WIDTH, pitch, rows, (const Simd *)panel + v * depth, depth, 1);
    }
}

// Fills a square from the lower triangle of `swept`, which may be the same memory.
FUNCTION void symmetrise(real *square, i64 step, const real *swept, int n, i64 pitch) {
    for (int i = 0; i < n; i++) {
        if (square != swept) FOR_LANES(j, i + 1) square[i * step + j] = swept[i * pitch + j];
        for (int j = i + 1; j < n; j++) square[i * step + j] = swept[j * pitch + i];
    }
}

// The first `size` numbers of `records` belong to the first matrix, and all start as zeros. `block` is the number of
// pivots in a panel, a multiple of SIMD_WIDTH.
OUTLINED_FUNCTION void sweep(real *records, const real *matrices, int count, int n, int pitch, int size, int work,
                             int block) {
    for (; count--; records += size, matrices += n * n) {
        real *pivots = records + pitch * pitch, *panel = records + work, *corner = panel + block * pitch;
        pivots[pitch] = start_sweep(records, panel, matrices, n, pitch);
        for (int first = 0; first < n; first += block) {
            const int depth = n - first < block ? n - first : block, vectors = pitch / SIMD_WIDTH;
            for (int k = 0; k < depth; k++)
                for (int j = 0; j <= k; j++) corner[j * depth + k] = -records[(first + k) * pitch + first + j];
            take_rows(records, panel, first, depth, pitch);
            take_columns(records, panel, first, depth, pitch);
            factor_corner(corner, pivots + first, depth);
            solve_panel((Simd *)panel, corner, depth, vectors);
            add_gram(records, panel, depth, n, pitch, vectors);
        }
        symmetrise(records, pitch, records, n, pitch);
    }
}

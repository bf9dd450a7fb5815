// Matrix products on the host; `products.py` says what the four macros do. A block of the result, a strip of rows by a
// panel of columns, stays in SIMD registers while the inner index runs.
#if SIMD_BYTES == 64 || defined(__aarch64__)  // These have 32 registers.
#define PANEL_VECTORS 4
#else
#define PANEL_VECTORS 2
#endif
enum { STRIP_ROWS = 4, PANEL_COLUMNS = PANEL_VECTORS * SIMD_WIDTH, PANEL_DEPTH = 128 };

typedef struct {
    const real *start;
    int down, across;  // Strides.
} Factor;

typedef struct {
    void *start;
    int down;
    int is_sum;  // If so, its numbers are `wide` and the product is added to them.
} Destination;

// a[0], b[0], a[1], b[1] and so on, from the lower or the upper halves.
FUNCTION Simd interleaved(Simd a, Simd b, int upper) {
#ifdef __clang__
    Simd mixed = a;
    SHORT_LOOP for (int j = 0; j < SIMD_WIDTH; j++) mixed[j] = (j % 2 ? b : a)[(upper * SIMD_WIDTH + j) / 2];
    return mixed;
#else
    typedef __typeof__(_Generic(a[0], float: (u32)0, default: (u64)0)) Index;
    Index __attribute__((vector_size(SIMD_BYTES))) places = {0};
    SHORT_LOOP for (int j = 0; j < SIMD_WIDTH; j++) places[j] = j % 2 * SIMD_WIDTH + (upper * SIMD_WIDTH + j) / 2;
    return __builtin_shuffle(a, b, places);
#endif
}

// Copies a square from columns that are contiguous, of which the last stands in for any that are missing.
FUNCTION void pack_square(real *panel, const real *start, int across, int columns) {
    Simd lines[SIMD_WIDTH], next[SIMD_WIDTH];
    SHORT_LOOP for (int j = 0; j < SIMD_WIDTH; j++)
        lines[j] = *(const Simd *)(start + (j < columns ? j : columns - 1) * across);
    SHORT_LOOP for (int round = 0; round < __builtin_ctz(SIMD_WIDTH); round++) {
        SHORT_LOOP for (int j = 0; j < SIMD_WIDTH; j++)
            next[j] = interleaved(lines[j / 2], lines[(j + SIMD_WIDTH) / 2], j % 2);
        SHORT_LOOP for (int j = 0; j < SIMD_WIDTH; j++) lines[j] = next[j];
    }
    SHORT_LOOP for (int j = 0; j < SIMD_WIDTH; j++) *(Simd *)(panel + j * PANEL_COLUMNS) = lines[j];
}

// Copies `depth` rows of `b`, each filled up to whole vectors.
FUNCTION void pack_panel(real *panel, Factor b, int depth, int columns) {
    const int squares = b.down == 1 ? depth / SIMD_WIDTH * SIMD_WIDTH : 0;
    const int padded = (columns + SIMD_WIDTH - 1) / SIMD_WIDTH * SIMD_WIDTH;
    for (int k = 0; k < squares; k += SIMD_WIDTH)
        for (int n = 0; n < columns; n += SIMD_WIDTH)
            pack_square(panel + k * PANEL_COLUMNS + n, b.start + k + n * b.across, b.across, columns - n);
    for (int k = squares; k < depth; k++) {
        *(Simd *)(panel + k * PANEL_COLUMNS + padded - SIMD_WIDTH) = (Simd){0};
        SIMD_LOOP for (int n = 0; n < columns; n++) panel[k * PANEL_COLUMNS + n] = b.start[k * b.down + n * b.across];
    }
}

// Of `values`, only the first `count` are wanted.
FUNCTION void deliver(Destination c, int place, Simd values, int count, int adds) {
    real *own = (real *)c.start + place;
    if (count >= SIMD_WIDTH && (!c.is_sum || sizeof(real) == sizeof(wide))) {
        if (c.is_sum || adds) values += *(Simd *)own;
        *(Simd *)own = values;
        return;
    }
    real numbers[SIMD_WIDTH];
    *(Simd *)numbers = values;
    SIMD_LOOP for (int j = 0; j < (count < SIMD_WIDTH ? count : SIMD_WIDTH); j++) {
        if (c.is_sum) ((wide *)c.start)[place + j] += numbers[j];
        else own[j] = adds ? own[j] + numbers[j] : numbers[j];
    }
}

FUNCTION void multiply_block(Destination c, int place, Factor a, Factor b, int rows, int columns, int from, int depth,
                             int adds) {
    const int vectors = (columns + SIMD_WIDTH - 1) / SIMD_WIDTH;
    Simd sums[STRIP_ROWS * PANEL_VECTORS];
    SHORT_LOOP for (int j = 0; j < rows * vectors; j++) sums[j] = (Simd){0};
    for (int k = from; k < depth; k++)
        SHORT_LOOP for (int j = 0; j < rows * vectors; j++)
            sums[j] += a.start[j / vectors * a.down + k * a.across] *
                       *(const Simd *)(b.start + k * b.down + j % vectors * SIMD_WIDTH);
    SHORT_LOOP for (int j = 0; j < rows * vectors; j++) {
        const int n = j % vectors * SIMD_WIDTH;
        deliver(c, place + j / vectors * c.down + n, sums[j], columns - n, adds);
    }
}

// The columns of the result from `left` on. Inner indices below `from` are left out.
FUNCTION void multiply_panel(Destination c, Factor a, Factor b, int rows, int left, int columns, int inner, int from) {
    _Alignas(64) real panel[PANEL_DEPTH * PANEL_COLUMNS];
    for (int k = 0; k < inner; k += PANEL_DEPTH) {
        const int depth = inner - k < PANEL_DEPTH ? inner - k : PANEL_DEPTH, whole = rows / STRIP_ROWS * STRIP_ROWS;
        const int skipped = from > k ? from - k : 0;
        Factor strip = {a.start + k * a.across, a.down, a.across};
        Factor right = {b.start + k * b.down + left * b.across, b.down, b.across};
        if (b.across != 1 || columns % SIMD_WIDTH) {
            pack_panel(panel, right, depth, columns);
            right = (Factor){panel, PANEL_COLUMNS, 1};
        }
        for (int m = 0; m < whole; m += STRIP_ROWS, strip.start += STRIP_ROWS * a.down)
            multiply_block(c, m * c.down + left, strip, right, STRIP_ROWS, columns, skipped, depth, k > 0);
        if (whole < rows)
            multiply_block(c, whole * c.down + left, strip, right, rows - whole, columns, skipped, depth, k > 0);
    }
}

FUNCTION void multiply(Destination c, Factor a, Factor b, int rows, int columns, int inner, int from) {
    const int whole = columns / PANEL_COLUMNS * PANEL_COLUMNS;
    for (int left = 0; left < whole; left += PANEL_COLUMNS)
        multiply_panel(c, a, b, rows, left, PANEL_COLUMNS, inner, from);
    if (whole < columns) multiply_panel(c, a, b, rows, whole, columns - whole, inner, from);
}

#define MULTIPLY(c, c_down, a, a_down, a_across, b, b_down, b_across, M, N, K) \
    multiply((Destination){c, c_down, 0}, (Factor){a, a_down, a_across}, (Factor){b, b_down, b_across}, M, N, K, 0)
#define PRODUCT_SUMS(sums, M, N) _Alignas(64) wide sums[(M) * (N)] = {0}
#define ADD_PRODUCT(sums, a, a_down, a_across, b, b_down, b_across, M, N, K, from) \
    multiply((Destination){sums, N, 1}, (Factor){a, a_down, a_across}, (Factor){b, b_down, b_across}, M, N, K, from)
#define STORE_SUMS(c, sums, M, N) FOR_LANES(place, (M) * (N)) (c)[place] = sums[place]

// The kernels of _blocked_sweep.py. Each takes a batch of rows, with `count` matrices and as many records in each.
// N, PITCH, SIZE and the names that end in _AT are those of the `Record`.
#define SWEEP_PARAMETERS \
    i64 members, i64 count, GLOBAL const real *matrices, i64 matrix_step, GLOBAL real *records, i64 record_step
#define MATRIX(member) (matrices + (member) / count * matrix_step + (member) % count * N * N)
#define RECORD(member) (records + (member) / count * record_step + (member) % count * SIZE)

#if SWEEPS_A_BLOCK
// A team has a lane for each tile of a block. On the host one lane keeps them all.
#define SIDE ((BLOCK + 3) / 4)
#define TILES (SIDE * (SIDE + 1) / 2)
#define OWN_TILES (LANES == 1 ? TILES : 1)
#define FOR_OWN_TILES(side) \
    for (int own = 0, number = LANE; own < OWN_TILES; own++, number++) \
        for (int row = row_of_tile(number), column = number - row * (row + 1) / 2; row < (side); row = (side))

// Four rows of the inverse of the block's Cholesky factor, and four columns of that factor, lie in the solved panel.
FUNCTION void keep_factors(GLOBAL real *record, const real *solved, const Tile *corner, int column, int step) {
    FOR_FOUR(k) {
        real entry = column < 4 * step + 4 ? 0 : -solved[k];
        FOR_FOUR(i) if (i >= k && column == 4 * step + i) entry = i == k ? sqrt(corner->at[k][k]) : corner->at[i][k];
        record[FACTORS_AT + (4 * step + k) * BLOCK + column] = column < 4 * step + 4 ? solved[k] : 0;
        record[FACTORS_AT + (BLOCK + 4 * step + k) * BLOCK + column] = entry;
    }
}

// Sweeps a whole matrix, if that is one block. Otherwise it factors the record's diagonal block at `first`, and leaves
// the identity there.
KERNEL(sweep_block, SWEEP_PARAMETERS, i64 first) {
    SHARED_ARRAY(real, taken, 16 * SIDE + 16);
    SHARED_ARRAY(real, panel, 16 * SIDE);
    const int n = N <= BLOCK ? N : N - first < BLOCK ? (int)(N - first) : BLOCK, steps = (n + 3) / 4, side = SIDE;
    for (i64 member = WORKER; member < members; member += WORKERS) {
        GLOBAL real *record = RECORD(member), *block = record + first * (PITCH + 1);
        Tile tiles[OWN_TILES];
        FOR_OWN_TILES(steps) {
            if (N > BLOCK) load_tile(tiles + own, block, n, PITCH, 4 * row, 4 * column);
            else record[ASYMMETRIES_AT + number] = load_tile(tiles + own, MATRIX(member), N, N, 4 * row, 4 * column);
        }
        ROLLED for (int step = 0; step < steps; step++) {
            FOR_OWN_TILES(steps) if (row == step || column == step)
                give_to_panel(tiles + own, taken, side, row, column, step);
            TEAM_BARRIER();
            ROLLED for (int place = LANE; place < 4 * SIDE; place += LANES) {
                if (place % SIDE >= steps) continue;
                real solved[4];
                Tile corner;
                solve_column(solved, &corner, taken, side, place);
                FOR_FOUR(k) panel[4 * k * SIDE + place] = solved[k];
                if (place == 0) FOR_FOUR(k) record[PIVOTS_AT + first + 4 * step + k] = corner.at[k][k];
                if (N > BLOCK) keep_factors(record, solved, &corner, place % SIDE * 4 + place / SIDE, step);
            }
            TEAM_BARRIER();
            FOR_OWN_TILES(steps) if (N <= BLOCK || row > step) update_tile(tiles + own, panel, side, row, column);
        }
        if (N <= BLOCK) FOR_OWN_TILES(steps) store_tile(tiles + own, record, PITCH, 4 * row, 4 * column);
        else FOR_LANES_UNROLLED(k, n * BLOCK)
            if (k % BLOCK < n) block[k / BLOCK * PITCH + k % BLOCK] = k / BLOCK == k % BLOCK;
    }
}

#else
// The other kernels give a team a square of 32 x 32 in the lower triangle, with its transpose across the diagonal.
#define SQUARES (((N + 31) / 32) * ((N + 31) / 32 + 1) / 2)
#define FOR_SQUARE(i, j) UNROLLED for (int turn = 0; turn < 1024; turn += LANES) \
    for (int i = (turn + LANE) / 32, j = (turn + LANE) % 32, once = 1; once; once = 0)

// Puts the transpose of the matrix's lower triangle into the record, with zeros to the left of the diagonal blocks.
KERNEL(start_blocks, SWEEP_PARAMETERS) {
    SHARED_ARRAY(real, square, 32 * 33);
    SHARED_ARRAY(real, scales, 64);
    SHARED_ARRAY(wide, exchange, EXCHANGE_SIZE);
    for (i64 task = WORKER; task < members * SQUARES; task += WORKERS) {
        const int number = (int)(task % SQUARES), row = row_of_tile(number);
        const int top = 32 * row, left = 32 * (number - row * (row + 1) / 2);
        GLOBAL const real *READ_ONLY matrix = MATRIX(task / SQUARES);
        GLOBAL real *record = RECORD(task / SQUARES);
        real above[1024 / LANES];
        FOR_SQUARE(i, j) {
            square[i * 33 + j] = top + i < N && left + j < N ? matrix[(top + i) * N + left + j] : 0;
            above[turn / LANES] = left + i < N && top + j < N ? matrix[(left + i) * N + top + j] : 0;
        }
        FOR_LANES(k, 64) {
            const int place = k < 32 ? left + k : top + k - 32;
            scales[k] = place < N ? reciprocal_of(matrix[place * (N + 1)]) : 1;
        }
        TEAM_BARRIER();
        wide worst = 0;
        FOR_SQUARE(i, j) {
            const real entry = square[j * 33 + i], below = top / BLOCK == left / BLOCK ? square[i * 33 + j] : 0;
            worst = fmax(worst, (wide)asymmetry_of(entry, above[turn / LANES], scales[i], scales[32 + j]));
            if (top + j < N && top + j > left + i) record[(left + i) * PITCH + top + j] = entry;
            if (top + i < N && top + i >= left + j) record[(top + i) * PITCH + left + j] = below;
        }
        TEAM_REDUCE(MAXIMUM, &worst, 1, exchange);
        if (LANE == 0) record[ASYMMETRIES_AT + number] = worst;
        TEAM_BARRIER();
    }
}

// Copies the record's lower triangle into the upper.
KERNEL(mirror, SWEEP_PARAMETERS) {
    SHARED_ARRAY(real, square, 32 * 33);
    for (i64 task = WORKER; task < members * SQUARES; task += WORKERS) {
        const int number = (int)(task % SQUARES), row = row_of_tile(number);
        const int top = 32 * row, left = 32 * (number - row * (row + 1) / 2);
        GLOBAL real *record = RECORD(task / SQUARES);
        FOR_SQUARE(i, j) if (top + i < N && top + i > left + j)
            square[i * 33 + j] = record[(top + i) * PITCH + left + j];
        TEAM_BARRIER();
        FOR_SQUARE(i, j) if (top + j < N && top + j > left + i)
            record[(left + i) * PITCH + top + j] = square[j * 33 + i];
        TEAM_BARRIER();
    }
}
#endif

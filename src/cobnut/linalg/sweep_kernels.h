// The kernels of _blocked_sweep.py. Each takes a batch of rows, with `count` matrices and as many records in each.
// N, PITCH, SIZE and the names that end in _AT are those of the `Record`.
#define SWEEP_PARAMETERS \
    i64 members, i64 count, GLOBAL const real *matrices, i64 matrix_step, GLOBAL real *records, i64 record_step
#define MATRIX(member) (matrices + (member) / count * matrix_step + (member) % count * N * N)
#define RECORD(member) (records + (member) / count * record_step + (member) % count * SIZE)

#if SWEEPS_A_BLOCK
// The first lanes have a column of the panel each, and the others a tile of the block. They work at the same time:
// while the tiles take one step's update, the columns add it to the next panel themselves, and solve that. A step then
// costs one barrier. On the host one lane does it all.
#define SIDE ((BLOCK + 3) / 4)
#define PANEL_SIDE (SIDE + (10 - SIDE % 8) % 8)  // So that neighbouring columns lie in different banks.
#define COLUMN_LANES (LANES == 1 ? 0 : (4 * SIDE + 31) / 32 * 32)
#define OWN_TILES (LANES == 1 ? SIDE * (SIDE + 1) / 2 : 1)
#define FOR_OWN_TILES \
    for (int own = 0; own < OWN_TILES; own++) for (int row = rows[own], column = columns[own]; row < steps; row = steps)

// Four rows of the inverse of the block's Cholesky factor, and four columns of that factor, lie in the solved panel.
FUNCTION void keep_factors(GLOBAL real *record, const real *entries, const Tile *corner, int column, int step) {
    FOR_FOUR(k) {
        real entry = column / 4 <= step ? 0 : entries[k];
        FOR_FOUR(i) if (i >= k) entry = column == 4 * step + i ? corner->at[i][k] : entry;
        record[FACTORS_AT + (4 * step + k) * BLOCK + column] = column / 4 <= step ? entries[k] : 0;
        record[FACTORS_AT + (BLOCK + 4 * step + k) * BLOCK + column] = -entry;
    }
}

// `taken` lacks the update of the step before, whose panel is `earlier`.
FUNCTION void solve_ahead(Tile *corner, SHARED real *panel, SHARED const real *earlier, SHARED const real *taken,
                          GLOBAL real *record, int first, int column, int step) {
    const int side = PANEL_SIDE;
    real entries[4], pivots[4], own[4];
    Tile across;
    read_column(entries, corner, taken, side, column, step);
    FOR_SIXTEEN(i, k) across.at[i][k] = earlier[IN_TILES(k, i, step)];
    FOR_FOUR(k) own[k] = earlier[IN_TILES(k, column % 4, column / 4)];
    FOR_FOUR(k) FOR_SIXTEEN(i, j) if (j <= i) corner->at[i][j] += across.at[i][k] * across.at[j][k];
    FOR_SIXTEEN(k, i) entries[i] += across.at[i][k] * own[k];
    solve_column(entries, corner, pivots, column, step);
    FOR_FOUR(k) panel[IN_TILES(k, column % 4, column / 4)] = entries[k];
    if (column == 0) FOR_FOUR(k) record[PIVOTS_AT + first + 4 * step + k] = pivots[k];
    if (N > BLOCK) keep_factors(record, entries, corner, column, step);
}

// Sweeps a whole matrix, if that is one block. Otherwise it factors the record's diagonal block at `first`, and leaves
// the identity there.
KERNEL(sweep_block, SWEEP_PARAMETERS, i64 first) {
    SHARED_ARRAY(real, taken, 2 * 16 * PANEL_SIDE);
    SHARED_ARRAY(real, solved, 2 * 16 * PANEL_SIDE);
#define OF_STEP(panels, step) (panels + ((step) & 1) * 16 * PANEL_SIDE)
    const int n = N <= BLOCK ? N : N - first < BLOCK ? (int)(N - first) : BLOCK, steps = (n + 3) / 4;
    const int side = PANEL_SIDE, number = LANE - COLUMN_LANES;
    int rows[OWN_TILES], columns[OWN_TILES];
    for (int own = 0; own < OWN_TILES; own++) {
        rows[own] = number < 0 ? SIDE : row_of_tile(number + own);
        columns[own] = number + own - rows[own] * (rows[own] + 1) / 2;
    }
    for (i64 member = WORKER; member < members; member += WORKERS) {
        GLOBAL real *record = RECORD(member), *block = record + first * (PITCH + 1);
        GLOBAL const real *matrix = MATRIX(member);
        Tile tiles[OWN_TILES + (LANES == 1)], *corner = tiles + (LANES == 1 ? OWN_TILES : 0);  // One set of registers.
        FOR_LANES(k, 16 * PANEL_SIDE) OF_STEP(solved, 1)[k] = 0;
        FOR_OWN_TILES {
            if (N > BLOCK) load_tile(tiles + own, block, N % 4 == 0 ? BLOCK : n, PITCH, 4 * row, 4 * column);
            else record[ASYMMETRIES_AT + number + own] = load_tile(tiles + own, matrix, N, N, 4 * row, 4 * column);
            give_to_panel(tiles + own, OF_STEP(taken, 0), side, row, column, 0);
        }
        TEAM_BARRIER();
        ROLLED for (int step = 0; step <= steps; step++) {
            if (step < steps) FOR_LANES(column, 4 * steps)
                solve_ahead(corner, OF_STEP(solved, step), OF_STEP(solved, step + 1), OF_STEP(taken, step), record,
                            (int)first, column, step);
            FOR_OWN_TILES {
                if (N <= BLOCK || row > step) update_tile(tiles + own, OF_STEP(solved, step + 1), side, row, column);
                if (row == step || column == step) FOR_SIXTEEN(i, j) tiles[own].at[i][j] = 0;
                give_to_panel(tiles + own, OF_STEP(taken, step + 1), side, row, column, step + 1);
            }
            TEAM_BARRIER();
        }
        FOR_OWN_TILES {
            if (N > BLOCK) FOR_SIXTEEN(i, j) tiles[own].at[i][j] = row == column && i == j;
            store_tile(tiles + own, block, PITCH, 4 * row, 4 * column);
        }
    }
}

#else
// The other kernels give a team a square of 32 x 32 in the lower triangle, with its transpose across the diagonal.
#define SQUARES (((N + 31) / 32) * ((N + 31) / 32 + 1) / 2)
#define FOR_SQUARE(i, j) UNROLLED for (int turn = 0; turn < 1024; turn += LANES) \
    for (int i = (turn + LANE) / 32, j = (turn + LANE) % 32, once = 1; once; once = 0)

// Gives the record the transpose of the lower triangle and, with `clears`, zeros left of the diagonal blocks.
KERNEL(start_blocks, SWEEP_PARAMETERS, i64 clears) {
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
        const int is_in_block = top / BLOCK == left / BLOCK;
        wide worst = 0;
        FOR_SQUARE(i, j) {
            const real entry = square[j * 33 + i];
            worst = fmax(worst, (wide)asymmetry_of(entry, above[turn / LANES], scales[i], scales[32 + j]));
            if (top + j < N && top + j > left + i) record[(left + i) * PITCH + top + j] = entry;
            if (top + i < N && top + i >= left + j && (clears || is_in_block))
                record[(top + i) * PITCH + left + j] = is_in_block ? square[i * 33 + j] : 0;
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

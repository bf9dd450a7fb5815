// The sweep for a team; see _sweep.py. A lane owns tiles of 4 x 4 in the lower triangle, and a step takes four
// pivots. The tiles start as minus the matrix. No branch around a barrier depends on the values.
#define FOR_FOUR(k) UNROLLED for (int k = 0; k < 4; k++)
#define FOR_SIXTEEN(i, j) FOR_FOUR(i) FOR_FOUR(j)
#define FOR_TWO(k) UNROLLED for (int k = 0; k < 2; k++)
// A panel has a row for each of four pivots. Two pivots' numbers make one load, and the next tile's lie beside them.
#define IN_TILES(pivot, place, tile) ((((pivot) / 2 * 4 + (place)) * side + (tile)) * 2 + (pivot) % 2)
#ifndef PANEL  // The address space of the panels.
#define PANEL WORK
#endif

typedef struct {
    real at[4][4];
} Tile;

// A row of a tile in memory. Between kernels those are aligned, and a GPU moves 16 bytes at once.
#if defined(__CUDACC__) && defined(SWEEPS_A_BLOCK)
typedef struct __align__(16) {
#else
typedef struct {
#endif
    real at[4];
} Four;

// The row of the tile with this number, if the lower triangle is counted by rows.
FUNCTION int row_of_tile(int number) {
    const int row = (int)((sqrt(8.0f * number + 1.0f) - 1.0f) * 0.5f);
    return row + ((row + 1) * (row + 2) / 2 <= number) - (row * (row + 1) / 2 > number);
}

// Of two entries across the diagonal, given the reciprocals of the diagonal in their rows.
FUNCTION real asymmetry_of(real entry, real opposite, real first, real second) {
    const real gap = entry - opposite, square = (gap * first) * (gap * second);
    return square == square ? square : INFINITY;
}

// Loads minus a tile of the matrix, padded with the identity, and returns its asymmetry.
FUNCTION real load_tile(Tile *tile, WORK const real *matrix, int n, int pitch, int top, int left) {
    real worst = 0, down[4], across[4];
    FOR_FOUR(k) down[k] = reciprocal_of(n % 4 == 0 || top + k < n ? matrix[(top + k) * (pitch + 1)] : 1);
    FOR_FOUR(k) across[k] = reciprocal_of(n % 4 == 0 || left + k < n ? matrix[(left + k) * (pitch + 1)] : 1);
    WORK const real *below = matrix + top * pitch + left, *above = matrix + left * pitch + top;
    Four rows[4], columns[4];
    if (n % 4 == 0) {
        FOR_FOUR(k) rows[k] = *(WORK const Four *)(below + k * pitch);
        FOR_FOUR(k) columns[k] = *(WORK const Four *)(above + k * pitch);
    } else FOR_SIXTEEN(i, j) {
        const int inside = top + i < n && left + j < n;
        rows[i].at[j] = inside ? below[i * pitch + j] : (real)(top + i == left + j);
        columns[j].at[i] = inside ? above[j * pitch + i] : rows[i].at[j];
    }
    FOR_SIXTEEN(i, j) {
        const real asymmetry = asymmetry_of(rows[i].at[j], columns[j].at[i], down[i], across[j]);
        worst = asymmetry > worst ? asymmetry : worst;
        tile->at[i][j] = -rows[i].at[j];
    }
    return worst;
}

// Copies into the panel a tile that lies in the row or the column of the pivots.
FUNCTION void give_to_panel(const Tile *tile, PANEL real *taken, int side, int row, int column, int step) {
    if (column == step) FOR_SIXTEEN(i, k) taken[IN_TILES(k, i, row)] = tile->at[i][k];
    else if (row == step) FOR_SIXTEEN(j, k) taken[IN_TILES(k, j, column)] = tile->at[k][j];
}

// One column of the panel, and the lower triangle of the pivots' own tile.
FUNCTION void read_column(real *entries, Tile *corner, PANEL const real *taken, int side, int column, int step) {
    FOR_FOUR(k) entries[k] = taken[IN_TILES(k, column % 4, column / 4)];
    FOR_SIXTEEN(i, k) corner->at[i][k] = k <= i ? taken[IN_TILES(k, i, step)] : 0;
}

// NaN unless x is positive. CUDA's own has a branch for subnormal numbers, which here count as zero.
FUNCTION real reciprocal_root(real x) {
#if defined(__CUDACC__)
    if (sizeof(real) == 4) return x > 0 ? rsqrt(x) : NAN;
    double rough;
    asm("rsqrt.approx.ftz.f64 %0, %1;" : "=d"(rough) : "d"((double)x));
    const double error = fma(-x * rough, rough, 1.0);
    return fma(rough * error, fma(error, 0.375, 0.5), rough);
#else
    return x > 0 ? 1 / sqrt(x) : NAN;
#endif
}

// Solves a column by the Cholesky factor of minus the corner, which each lane works out for itself. The identity
// stands for the corner's own columns. Leaves minus that factor in `corner`.
FUNCTION void solve_column(real *entries, Tile *corner, real *pivots, int column, int step) {
    FOR_FOUR(k) entries[k] = column / 4 == step ? (real)(column % 4 == k) : entries[k];
    FOR_FOUR(k) {
        const real scale = reciprocal_root(-corner->at[k][k]);
        pivots[k] = scale > 0 ? -corner->at[k][k] : NAN;
        entries[k] *= scale;
        FOR_FOUR(i) if (i >= k) corner->at[i][k] *= scale;
        FOR_FOUR(i) if (i > k) entries[i] += corner->at[i][k] * entries[k];
        FOR_SIXTEEN(i, j) if (j > k && i >= j) corner->at[i][j] += corner->at[i][k] * corner->at[j][k];
    }
}

FUNCTION void update_tile(Tile *tile, PANEL const real *panel, int side, int row, int column) {
    UNROLLED for (int k = 0; k < 4; k += 2) {
        real down[4][2], across[4][2];
        FOR_FOUR(i) FOR_TWO(h) down[i][h] = panel[IN_TILES(k + h, i, row)];
        FOR_FOUR(j) FOR_TWO(h) across[j][h] = panel[IN_TILES(k + h, j, column)];
        FOR_TWO(h) FOR_SIXTEEN(i, j) tile->at[i][j] += down[i][h] * across[j][h];
    }
}

// Stores the tile, and its transpose across the diagonal.
FUNCTION void store_tile(Tile *tile, WORK real *inverse, int pitch, int top, int left) {
    WORK real *below = inverse + top * pitch + left, *above = inverse + left * pitch + top;
    FOR_SIXTEEN(i, j) if (i < j) tile->at[i][j] = top == left ? tile->at[j][i] : tile->at[i][j];
    FOR_FOUR(k) {
        Four row, column;
        FOR_FOUR(j) row.at[j] = tile->at[k][j], column.at[j] = tile->at[j][k];
        *(WORK Four *)(below + k * pitch) = row;
        *(WORK Four *)(above + k * pitch) = column;
    }
}

#ifndef SWEEPS_A_BLOCK
// As many matrices are swept together as leave each lane one tile, which then stays in its registers. If even one
// matrix has more tiles than the team has lanes, they wait in the place of the inverse.
FUNCTION void sweep(WORK real *records, WORK const real *matrices, int count, int n, int pitch, int size, int work,
                    int block) {
    const int side = (n + 3) / 4, tiles = side * (side + 1) / 2, turns = (tiles + LANES - 1) / LANES;
    const int together = turns > 1 || count == 1 ? 1 : LANES / tiles, solved_at = work + 16 * side;
    ROLLED for (int first = 0; first < count; first += together) {
        const int members = count - first < together ? count - first : together;
        Tile tile;
        ROLLED for (int step = 0; step <= side; step++) {
            ROLLED for (int turn = 0; turn < turns; turn++) {
                const int task = turn * LANES + LANE, member = first + task / tiles, number = task % tiles;
                const int row = row_of_tile(number), column = number - row * (row + 1) / 2;
                if (task >= members * tiles) continue;
                WORK real *record = records + member * size, *waiting = record + 4 * (row * pitch + column);
                if (step == 0) {
                    const real worst = load_tile(&tile, matrices + member * n * n, n, n, 4 * row, 4 * column);
                    record[pitch * pitch + pitch + number] = worst;
                } else {
                    if (turns > 1) FOR_SIXTEEN(i, j) tile.at[i][j] = waiting[i * pitch + j];
                    update_tile(&tile, record + solved_at, side, row, column);
                }
                give_to_panel(&tile, record + work, side, row, column, step);
                if (row == step || column == step) FOR_SIXTEEN(i, j) tile.at[i][j] = 0;
                if (step == side) store_tile(&tile, record, pitch, 4 * row, 4 * column);
                else if (turns > 1) FOR_SIXTEEN(i, j) waiting[i * pitch + j] = tile.at[i][j];
            }
            TEAM_BARRIER();
            ROLLED for (int task = LANE; task < (step < side ? members * 4 * side : 0); task += LANES) {
                WORK real *record = records + (first + task / (4 * side)) * size;
                const int column = task % (4 * side);
                real entries[4], pivots[4];
                Tile corner;
                read_column(entries, &corner, record + work, side, column, step);
                solve_column(entries, &corner, pivots, column, step);
                FOR_FOUR(k) record[solved_at + IN_TILES(k, column % 4, column / 4)] = entries[k];
                if (column == 0) FOR_FOUR(k) record[pitch * pitch + 4 * step + k] = pivots[k];
            }
            TEAM_BARRIER();
        }
    }
}
#endif

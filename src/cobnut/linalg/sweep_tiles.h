// The sweep for a team; see _sweep.py. A lane owns tiles of 4 x 4 in the lower triangle, and four pivots cost two
// barriers. No branch around a barrier depends on the values.
#define FOR_FOUR(k) UNROLLED for (int k = 0; k < 4; k++)
#define FOR_SIXTEEN(i, j) FOR_FOUR(i) FOR_FOUR(j)
// A panel has four rows, one for each pivot. Neighbouring tiles' numbers lie in neighbouring banks.
#define IN_TILES(pivot, place, tile) (((pivot) * 4 + (place)) * side + (tile))
#ifndef PANEL  // The address space of the panels.
#define PANEL WORK
#endif

typedef struct {
    real at[4][4];
} Tile;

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
    FOR_FOUR(k) down[k] = reciprocal_of(top + k < n ? matrix[(top + k) * (pitch + 1)] : 1);
    FOR_FOUR(k) across[k] = reciprocal_of(left + k < n ? matrix[(left + k) * (pitch + 1)] : 1);
    FOR_SIXTEEN(i, j) {
        const int row = top + i, column = left + j, inside = row < n && column < n;
        const real entry = inside ? matrix[row * pitch + column] : (real)(row == column);
        worst = fmax(worst, asymmetry_of(entry, inside ? matrix[column * pitch + row] : entry, down[i], across[j]));
        tile->at[i][j] = -entry;
    }
    return worst;
}

// A tile in the row or the column of the pivots moves into the panel `taken`, and becomes zero. The pivots' own tile
// goes to the 16 numbers that follow, and the identity takes its place.
FUNCTION void give_to_panel(Tile *tile, PANEL real *taken, int side, int row, int column, int step) {
    if (row == column) {
        FOR_SIXTEEN(i, j) taken[16 * side + 4 * i + j] = -tile->at[i][j], taken[IN_TILES(i, j, step)] = i == j;
    } else {
        const int other = row + column - step;
        FOR_SIXTEEN(i, j) taken[IN_TILES(i, j, other)] = row == step ? tile->at[i][j] : tile->at[j][i];
    }
    FOR_SIXTEEN(i, j) tile->at[i][j] = 0;
}

// Solves one column of the panel by the Cholesky factor of the pivots' tile, which each lane works out for itself.
// Leaves the column in `solved`, and that factor in `corner`, but with the pivots on its diagonal.
FUNCTION void solve_column(real *solved, Tile *corner, PANEL const real *taken, int side, int place) {
    FOR_FOUR(k) solved[k] = taken[4 * k * side + place];
    FOR_SIXTEEN(i, j) corner->at[i][j] = j <= i ? taken[16 * side + 4 * i + j] : 0;
    FOR_FOUR(k) {
        corner->at[k][k] = corner->at[k][k] > 0 ? corner->at[k][k] : NAN;
#ifdef SIMD_BYTES
        const real scale = 1 / sqrt(corner->at[k][k]);
#else
        const real scale = rsqrt(corner->at[k][k]);
#endif
        solved[k] *= scale;
        FOR_FOUR(i) if (i > k) corner->at[i][k] *= scale, solved[i] -= corner->at[i][k] * solved[k];
        FOR_SIXTEEN(i, j) if (j > k && i >= j) corner->at[i][j] -= corner->at[i][k] * corner->at[j][k];
    }
}

FUNCTION void update_tile(Tile *tile, PANEL const real *panel, int side, int row, int column) {
    FOR_FOUR(k) {
        real down[4], across[4];
        FOR_FOUR(i) down[i] = panel[IN_TILES(k, i, row)], across[i] = panel[IN_TILES(k, i, column)];
        FOR_SIXTEEN(i, j) tile->at[i][j] += down[i] * across[j];
    }
}

// Stores the tile, and its transpose across the diagonal.
FUNCTION void store_tile(const Tile *tile, WORK real *inverse, int pitch, int top, int left) {
    FOR_SIXTEEN(i, j) if (top + i >= left + j)
        inverse[(top + i) * pitch + left + j] = inverse[(left + j) * pitch + top + i] = tile->at[i][j];
}

#ifndef SWEEPS_A_BLOCK
// As many matrices are swept together as leave each lane one tile, which then stays in its registers. If even one
// matrix has more tiles than the team has lanes, they wait in the place of the inverse.
FUNCTION void sweep(WORK real *records, WORK const real *matrices, int count, int n, int pitch, int size, int work,
                    int block) {
    const int side = (n + 3) / 4, tiles = side * (side + 1) / 2, turns = (tiles + LANES - 1) / LANES;
    const int together = turns > 1 || count == 1 ? 1 : LANES / tiles, solved_at = work + 16 * side + 16;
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
                if (row == step || column == step) give_to_panel(&tile, record + work, side, row, column, step);
                if (step == side) store_tile(&tile, record, pitch, 4 * row, 4 * column);
                else if (turns > 1) FOR_SIXTEEN(i, j) waiting[i * pitch + j] = tile.at[i][j];
            }
            TEAM_BARRIER();
            ROLLED for (int task = LANE; task < (step < side ? members * 4 * side : 0); task += LANES) {
                WORK real *record = records + (first + task / (4 * side)) * size;
                const int place = task % (4 * side);
                real solved[4];
                Tile corner;
                solve_column(solved, &corner, record + work, side, place);
                FOR_FOUR(k) record[solved_at + 4 * k * side + place] = solved[k];
                if (place == 0) FOR_FOUR(k) record[pitch * pitch + 4 * step + k] = corner.at[k][k];
            }
            TEAM_BARRIER();
        }
    }
}
#endif

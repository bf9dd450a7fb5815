// Small dense factorisations and solves, in place, on `count` row-major matrices that lie one after another.
// A failure leaves NaN or infinity in its own matrix. No branch around a barrier depends on the values.

// A small matrix's loops then have no counters and no branches left, and a lane's loads can start early.
#if LANES == 1
#define ALONG_MATRIX
#else
#define ALONG_MATRIX _Pragma("unroll 16")
#endif

// The lower factor, a column at a time. Only the lower triangle is read and written. A lane owns a row of a matrix.
FUNCTION void cholesky(WORK real *matrices, int count, int n) {
    ALONG_MATRIX for (int j = 0; j < n; j++) {
        ROLLED for (int place = LANE; place < count * (n - j); place += LANES) {
            const int matrix = count == 1 ? 0 : place / (n - j);  // Division by a variable is slow.
            WORK real *pivot_row = matrices + (matrix * n + j) * n, *row = pivot_row + (place - matrix * (n - j)) * n;
            wide rest = row[j];
            ALONG_MATRIX for (int k = 0; k < j; k++) rest -= (wide)row[k] * pivot_row[k];
            row[j] = row != pivot_row ? rest : rest > 0 ? sqrt(rest) : NAN;
        }
        TEAM_BARRIER();
        ROLLED for (int place = LANE; place < count * (n - j - 1); place += LANES) {
            const int matrix = count == 1 ? 0 : place / (n - j - 1);
            WORK real *pivot = matrices + (matrix * n + j) * n + j;
            pivot[(place - matrix * (n - j - 1) + 1) * n] *= reciprocal_of(*pivot);
        }
        TEAM_BARRIER();
    }
}

// Replaces each b by the solution of L x = b. A lane owns a column of b, so there is no barrier.
FUNCTION void substitute(WORK real *restrict sides, WORK const real *restrict lowers, int count, int n, int columns) {
#if LANES == 1
    for (int matrix = 0; matrix < count; matrix++, sides += n * columns, lowers += n * n)
        for (int i = 0; i < n; i++) {
            for (int k = 0; k < i; k++)
                FOR_LANES(c, columns) sides[i * columns + c] -= lowers[i * n + k] * sides[k * columns + c];
            const real scale = 1 / lowers[i * n + i];
            FOR_LANES(c, columns) sides[i * columns + c] *= scale;
        }
#else
    FOR_LANES(place, count * columns) {
        WORK real *x = sides + place / columns * n * columns + place % columns;
        WORK const real *row = lowers + place / columns * n * n;
        ALONG_MATRIX for (int i = 0; i < n; i++, row += n) {
            const real scale = reciprocal_of(row[i]);
            real rest = x[i * columns];
            ALONG_MATRIX for (int k = 0; k < i; k++) rest -= row[k] * x[k * columns];
            x[i * columns] = rest * scale;
        }
    }
#endif
}

// LU with partial pivoting, as LAPACK's getrf leaves it. Each matrix has a spare last row, for its pivots from 1.
FUNCTION void lower_upper(WORK real *matrices, int count, int n) {
    for (int j = 0; j < n; j++) {
        for (int matrix = LANE; matrix < count; matrix += LANES) {
            WORK real *a = matrices + matrix * (n + 1) * n;
            int best = j;
            for (int i = j + 1; i < n; i++) best = fabs(a[i * n + j]) > fabs(a[best * n + j]) ? i : best;
            a[n * n + j] = best + 1;
            for (int k = 0; k < n; k++) {
                const real moved = a[j * n + k];
                a[j * n + k] = a[best * n + k], a[best * n + k] = moved;
            }
        }
        TEAM_BARRIER();
        for (int place = LANE; place < count * (n - j - 1); place += LANES) {  // A lane owns a row.
            WORK real *pivot_row = matrices + (place / (n - j - 1) * (n + 1) + j) * n;
            WORK real *row = pivot_row + (place % (n - j - 1) + 1) * n;
            const real factor = row[j] = row[j] == 0 ? 0 : row[j] / pivot_row[j];
            for (int k = j + 1; k < n; k++) row[k] -= factor * pivot_row[k];
        }
        TEAM_BARRIER();
    }
}

// Swaps the rows of each b as `pivots` say, or undoes that. A lane owns a column.
FUNCTION void swap_rows(WORK real *sides, WORK const real *pivots, int count, int n, int columns, int undo) {
    for (int place = LANE; place < count * columns; place += LANES) {
        WORK real *x = sides + place / columns * n * columns + place % columns;
        for (int turn = 0; turn < n; turn++) {
            const int i = undo ? n - 1 - turn : turn, other = clamped_index(pivots[place / columns * n + i] - 1, n);
            const real moved = x[i * columns];
            x[i * columns] = x[other * columns], x[other * columns] = moved;
        }
    }
}

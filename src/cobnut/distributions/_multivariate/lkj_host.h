// The host's kernels for lkj.h. A thread takes a run of neighbouring factors, a GROUP at a time, and each factor of the
// group has one place in the SIMD registers.
#if LANES == 1
#include <sys/mman.h>
#define GROUP 16
#define FIRST_FACTOR (count * WORKER / WORKERS)
#define END_FACTOR (count * (WORKER + 1) / WORKERS)
#define FOR_GROUPS(first, members) \
    for (i64 first = FIRST_FACTOR, end = END_FACTOR, members; \
         (members = end - first < GROUP ? end - first : GROUP) > 0; first += GROUP)

// The logarithms of the diagonal entries in one row. The next group's entries are fetched meanwhile.
FUNCTION void log_diagonals(const real *group, i64 members, i64 size, i64 row, wide *logs) {
    for (int k = 0; k < GROUP; k++) {
        const real *entry = group + (k < members ? k : 0) * size * size + row * (size + 1);
        __builtin_prefetch((const void *)((uintptr_t)entry + GROUP * size * size * sizeof(real)));
        logs[k] = *entry;
    }
    FOR_LANES(k, GROUP) logs[k] = lane_log(logs[k]);
}

#if OPERANDS == 1

KERNEL(run, FLAG_PARAMETERS, i64 count, i64 dim, const real *factors, real *log_density, OPERAND_PARAMETERS) {
    const int size = (int)dim;
    wide last_eta = NAN, normaliser = NAN;
    FOR_GROUPS(first, members) {
        const real *group = factors + first * dim * dim;
        wide eta[GROUP] = {0}, total[GROUP] = {0}, logs[GROUP];
        for (int k = 0; k < members; k++) eta[k] = READ(0, first + k);
        for (int row = 1; row < size; row++) {
            log_diagonals(group, members, dim, row, logs);
            FOR_LANES(k, GROUP) total[k] += exponent(row, size, eta[k]) * logs[k];
        }
        for (int k = 0; k < members; k++) {
            if (eta[k] != last_eta) normaliser = log_constant(size, last_eta = eta[k], 0);
            for (int row = 0; VALIDATES && row < size; row++)
                total[k] += checked_row(FLAGS, group + (k * dim + row) * dim, row, size);
            log_density[first + k] = (real)(normaliser + total[k]);
        }
    }
}

#else

// The first touch of a large new array costs more than all the arithmetic, unless its pages are huge.
FUNCTION void ask_for_huge_pages(real *start, real *end) {
#ifdef MADV_HUGEPAGE
    const uintptr_t page = 1 << 21, first = ((uintptr_t)start + page - 1) & -page, last = (uintptr_t)end & -page;
    if (first < last) madvise((void *)first, last - first, MADV_HUGEPAGE);
#endif
}

KERNEL(run, FLAG_PARAMETERS, i64 count, i64 dim, const real *factors, real *factor_gradient, real *eta_gradient,
       OPERAND_PARAMETERS) {
    const int size = (int)dim;
    const i64 area = dim * dim;
    wide last_eta = NAN, normaliser = NAN;
    if (factor_gradient) ask_for_huge_pages(factor_gradient + FIRST_FACTOR * area, factor_gradient + END_FACTOR * area);
    FOR_GROUPS(first, members) {
        wide total[GROUP] = {0}, logs[GROUP];
        for (int row = 1; eta_gradient && row < size; row++) {
            log_diagonals(factors + first * area, members, dim, row, logs);
            FOR_LANES(k, GROUP) total[k] += 2 * logs[k];
        }
        if (factor_gradient) __builtin_memset(factor_gradient + first * area, 0, members * area * sizeof(real));
        for (i64 i = first; i < first + members; i++) {
            const wide eta = READ(0, i);
            const real weight = READ(1, i);
            for (i64 row = 1, place = i * area + dim + 1; factor_gradient && row < size; row++, place += dim + 1)
                factor_gradient[place] = weight * (real)exponent((int)row, size, eta) / factors[place];
            if (!eta_gradient) continue;
            if (eta != last_eta) normaliser = log_constant(size, last_eta = eta, 1);
            eta_gradient[i] = (real)(weight * (normaliser + total[i - first]));
        }
    }
}
#endif
#endif

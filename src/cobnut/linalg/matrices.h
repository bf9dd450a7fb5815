// The arguments that every kernel of the inverse starts with: `Job` in _kernels.py.
#define MATRIX_PARAMETERS \
    i64 count, i64 size, GLOBAL const real *READ_ONLY matrices, i64 matrix_step, i64 row_step, i64 column_step, \
    GLOBAL real *inverses, GLOBAL real *growth

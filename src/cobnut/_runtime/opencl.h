// OpenCL's dialect. A team is a work-group of LANES work-items, a power of two.
#ifdef NO_FLOAT64
typedef float wide;
#define SUMS_LOGARITHMS
#else
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef double wide;
#endif
typedef REAL real;
typedef uint u32;
typedef ulong u64;
typedef long i64;

#define KERNEL(name, ...) __kernel __attribute__((reqd_work_group_size(LANES, 1, 1))) void name(__VA_ARGS__)
#define FUNCTION static inline __attribute__((always_inline))
#define OUTLINED_FUNCTION static __attribute__((noinline))
#define RARE_FUNCTION FUNCTION
#define GLOBAL __global
#define SHARED __local
#define SHARED_ARRAY(type, name, size) __local type name[size]
#define restrict  // For the reason in cuda.h.
#ifdef __SPIR__  // Oclgrind cannot run what `restrict` becomes once inlined.
#define READ_ONLY
#else
#define READ_ONLY __restrict
#endif
#define WORKER ((i64)get_group_id(0))
#define WORKERS ((i64)get_num_groups(0))
#define LANE ((int)get_local_id(0))
#define LANE_LOOP(i, n) for (int i = LANE; i < (n); i += LANES)
#define FOR_LANES(i, n, ...) ROLLED LANE_LOOP(i, n)
#define FOR_LANES_UNROLLED(i, n, ...) _Pragma("unroll 4") LANE_LOOP(i, n)
#define KEEP_IN_MEMORY(variable)
#define SHORT_LOOP
// NVIDIA's OpenCL compiler has the addressing bug that cuda.py describes, and no option to switch that pass off.
// Unrolled sequential loops trigger the bug, so there they stay rolled. So does a LANE whose range it can prove.
#ifdef __NV_CL_C_VERSION
#define OVERLAPPED ROLLED
#else
#define OVERLAPPED _Pragma("unroll 4")
#endif
#define ROLLED _Pragma("unroll 1")
#define UNROLLED _Pragma("unroll")
#define TEAM_BARRIER() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)

enum { SUM, PRODUCT, MAXIMUM, LOG_SUM_EXP };

FUNCTION wide combined(int operation, wide a, wide b) {
    return operation == SUM ? a + b : operation == PRODUCT ? a * b : fmax(a, b);
}

// OpenCL 1.2 has no shuffles. Lanes publish up to REDUCE_BATCH values, a few lanes fold each into REDUCE_WAYS partial
// results, and every lane folds those in the same order, so all get the same bits.
#define REDUCE_BATCH 6
#define REDUCE_WAYS (LANES < 32 ? 1 : LANES < 128 ? 4 : 8)
#define REDUCE_ROW (LANES + REDUCE_WAYS)
#define EXCHANGE_SIZE (REDUCE_BATCH * REDUCE_ROW)

FUNCTION void reduce_batch(int operation, wide *values, int count, SHARED wide *exchange) {
    UNROLLED for (int k = 0; k < REDUCE_BATCH; k++) if (k < count) exchange[k * REDUCE_ROW + LANE] = values[k];
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int task = LANE; task < count * REDUCE_WAYS; task += LANES) {
        SHARED wide *row = exchange + task / REDUCE_WAYS * REDUCE_ROW + task % REDUCE_WAYS;
        wide total = row[0];
        UNROLLED for (int lane = REDUCE_WAYS; lane < LANES; lane += REDUCE_WAYS)
            total = combined(operation, total, row[lane]);
        row[LANES] = total;
    }
    // The next use writes the partial results only after its own first barrier, so no third is needed.
    barrier(CLK_LOCAL_MEM_FENCE);
    UNROLLED for (int k = 0; k < REDUCE_BATCH; k++) {
        if (k >= count) continue;
        SHARED const wide *partial = exchange + k * REDUCE_ROW + LANES;
        values[k] = partial[0];
        UNROLLED for (int way = 1; way < REDUCE_WAYS; way++) values[k] = combined(operation, values[k], partial[way]);
    }
}

FUNCTION void TEAM_REDUCE(int operation, wide *values, int count, SHARED wide *exchange) {
    UNROLLED for (int first = 0; first < count; first += REDUCE_BATCH)
        reduce_batch(operation, values + first, min(count - first, REDUCE_BATCH), exchange);
}

#ifdef NO_FLOAT64
#define BY_PRECISION(name, x) name(x)
#else
#define BY_PRECISION(name, x) (sizeof(x) == 4 ? name((float)(x)) : inline_##name(x))
#define COEFFICIENTS __constant double
#define moderate_reciprocal(x) (1 / (x))
#define moderate_quotient(x, y) ((x) / (y))
#define bits_of as_ulong
#define from_bits as_double
#endif
#define lane_exp(x) BY_PRECISION(exp, x)
#define lane_log(x) BY_PRECISION(log, x)
#define lane_log1p(x) BY_PRECISION(log1p, x)
#define lane_expm1(x) BY_PRECISION(expm1, x)
#define lane_tanh(x) BY_PRECISION(tanh, x)
#define scalar_expm1 lane_expm1
#define scalar_tanh lane_tanh
#define scalar_exp lane_exp
#define scalar_log lane_log
#define scalar_log1p lane_log1p
#define reciprocal_of(x) (1 / (x))
#define cospi_of cospi
OUTLINED_FUNCTION wide log_gamma(wide x) { return lgamma(x); }
FUNCTION u64 wide_product(u32 a, u32 b) { return (u64)a * b; }

// The host's dialect. A team is one thread, and a loop over lanes is a SIMD loop.
#define _DEFAULT_SOURCE
#include <math.h>
#include <stdint.h>

// glibc announces its vector mathematics only under -ffast-math, which would also remove our NaN checks.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define VECTORISED(name) \
    __attribute__((simd("notinbranch"))) double name(double); \
    __attribute__((simd("notinbranch"))) float name##f(float);
VECTORISED(exp) VECTORISED(log) VECTORISED(sin) VECTORISED(cos)
__attribute__((simd("notinbranch"))) double pow(double, double);
__attribute__((simd("notinbranch"))) float powf(float, float);
#if __GLIBC_PREREQ(2, 35)
VECTORISED(log1p) VECTORISED(expm1) VECTORISED(tanh) VECTORISED(erf) VECTORISED(erfc) VECTORISED(atan)
#endif
#endif
#include <tgmath.h>

typedef REAL real;
typedef double wide;
typedef uint32_t u32;
typedef uint64_t u64;
typedef int64_t i64;

#define KERNEL(name, ...) void name(i64 WORKER, i64 WORKERS, __VA_ARGS__)
#define FUNCTION static inline __attribute__((always_inline))
#define OUTLINED_FUNCTION static __attribute__((noinline, unused))
#define GLOBAL
#define SHARED
#define SHARED_ARRAY(type, name, size) _Alignas(64) type name[size]
#define LANE 0
#define PRAGMA(...) _Pragma(#__VA_ARGS__)
#define FOR_LANES(i, n, ...) PRAGMA(omp simd __VA_ARGS__) for (int i = 0; i < (n); i++)
#define FOR_LANES_UNROLLED FOR_LANES
#define SHORT_LOOP PRAGMA(GCC unroll 16)  // Only when unrolled does it let the loop around it vectorise.
#define TEAM_BARRIER()

enum { SUM, PRODUCT, MAXIMUM, LOG_SUM_EXP };
#define TEAM_REDUCE(operation, values, count, exchange)

FUNCTION wide cospi_of(wide x) { return cos(3.141592653589793 * x); }

// lgamma stores a sign in a global variable, which threads would fight over.
FUNCTION wide log_gamma(wide x) {
    int sign;
    return lgamma_r(x, &sign);
}

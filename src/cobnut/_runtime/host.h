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
#define RARE_FUNCTION OUTLINED_FUNCTION  // Inlining the sampler's rare work would double the time to compile.
#define GLOBAL
#define SHARED
#define READ_ONLY restrict
#define SHARED_ARRAY(type, name, size) _Alignas(64) type name[size]
#define LANE 0
#define PRAGMA(...) _Pragma(#__VA_ARGS__)
#define FOR_LANES(i, n, ...) PRAGMA(omp simd __VA_ARGS__) for (int i = 0; i < (n); i++)
#define FOR_LANES_UNROLLED FOR_LANES
#define SHORT_LOOP PRAGMA(GCC unroll 16)  // The loop around a short loop vectorises only if the short one is unrolled.
#define KEEP_IN_MEMORY(variable)
#define OVERLAPPED
#define ROLLED
#define TEAM_BARRIER()

#define EXCHANGE_SIZE 1
enum { SUM, PRODUCT, MAXIMUM, LOG_SUM_EXP };
#define TEAM_REDUCE(operation, values, count, exchange)

#ifdef __clang__  // clang does not vectorise a user-defined reduction.
#define SUMS_LOGARITHMS
#pragma omp declare reduction(compound: wide: omp_out += omp_in) initializer(omp_priv = 0)
#else
#pragma omp declare reduction(compound: wide: omp_out += omp_in + omp_out * omp_in) initializer(omp_priv = 0)
#endif

// For elementary.h.
#define COEFFICIENTS static const double
#define moderate_reciprocal(x) (1 / (x))
#define moderate_quotient(x, y) ((x) / (y))

FUNCTION u64 bits_of(double x) {
    u64 bits;
    __builtin_memcpy(&bits, &x, sizeof bits);
    return bits;
}

FUNCTION double from_bits(u64 bits) {
    double x;
    __builtin_memcpy(&x, &bits, sizeof x);
    return x;
}

// Outside a loop over lanes, a call to the C library is as quick, and compiles far sooner.
#define lane_exp(x) _Generic((x), float: expf, default: inline_exp)(x)
#define lane_log(x) _Generic((x), float: logf, default: inline_log)(x)
#define lane_log1p(x) _Generic((x), float: log1pf, default: inline_log1p)(x)
#define lane_expm1(x) _Generic((x), float: expm1f, default: inline_expm1)(x)
#define lane_tanh(x) _Generic((x), float: tanhf, default: inline_tanh)(x)
#define scalar_expm1 expm1
#define scalar_tanh tanh
#define scalar_exp exp
#define scalar_log log
#define scalar_log1p log1p
#define reciprocal_of(x) (1 / (x))

FUNCTION wide cospi_of(wide x) { return cos(3.141592653589793 * x); }

// lgamma stores a sign in a global variable, which threads would fight over.
FUNCTION wide log_gamma(wide x) {
    int sign;
    return lgamma_r(x, &sign);
}

#define UNROLLED
#define SIMD_LOOP PRAGMA(omp simd)  // For a loop that a single lane runs by itself.

// SIMD_WIDTH neighbouring numbers in one register, at any address.
#if defined(__AVX512F__)
#define SIMD_BYTES 64
#elif defined(__AVX__)
#define SIMD_BYTES 32
#else
#define SIMD_BYTES 16
#endif
#define SIMD_WIDTH ((int)(SIMD_BYTES / sizeof(real)))
typedef real Simd __attribute__((vector_size(SIMD_BYTES), aligned(sizeof(real)), may_alias));

// A GPU approximates these in float32; see cuda.h.
#define quick_log lane_log
#define quick_exp lane_exp
#define quick_cospi(x) cos((real)3.141592653589793 * (x))
#define quick_sqrt sqrt
#define quick_rsqrt(x) (1 / sqrt(x))
#define quick_reciprocal(x) (1 / (x))

FUNCTION u64 wide_product(u32 a, u32 b) { return (u64)a * b; }

FUNCTION u32 bits_of_float(float x) {
    u32 bits;
    __builtin_memcpy(&bits, &x, sizeof bits);
    return bits;
}

FUNCTION float float_of_bits(u32 bits) {
    float x;
    __builtin_memcpy(&x, &bits, sizeof x);
    return x;
}

// The two formats' exponents differ by 112, and a subnormal float16 counts units of 2^-24.
FUNCTION float float_of_half(unsigned short half) {
    const u32 size = half & 0x7fffu, normal = (size << 13) + (size >= 0x7c00u ? 224u << 23 : 112u << 23);
    return float_of_bits((size < 0x400u ? bits_of_float((int)size * 0x1p-24f) : normal) | (half & 0x8000u) << 16);
}

// Rounds to the nearest, ties to even. Adding 1/2 leaves a small number's units of 2^-24 in the low bits.
FUNCTION unsigned short half_of_float(float x) {
    const u32 bits = bits_of_float(x), size = bits & 0x7fffffffu;
    const u32 normal = (size - (112u << 23) + 0xfffu + (size >> 13 & 1)) >> 13;
    const u32 finite = size < 113u << 23 ? bits_of_float(float_of_bits(size) + 0.5f) & 0x7ffu : normal;
    return (size > 0x7f800000u ? 0x7e00u : finite > 0x7c00u ? 0x7c00u : finite) | (bits >> 16 & 0x8000u);
}

typedef int Place;
FUNCTION int team_append(Place *queue, int length, int item, int wants) {
    queue[length] = item;
    return length + wants;
}

// CUDA's dialect. A team is a thread block of LANES threads, a power of two from 32 up.
typedef REAL real;
typedef double wide;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fffffff)

// A wide team is chosen to keep 512 lanes on a multiprocessor, and its registers must leave room for that.
#ifndef RESIDENT_TEAMS
#define RESIDENT_TEAMS (LANES == 32 ? 8 : 512 / LANES)
#endif
#define KERNEL(name, ...) extern "C" __global__ void __launch_bounds__(LANES, RESIDENT_TEAMS) name(__VA_ARGS__)
// A thread block of several teams, each of which must be a warp. A `roomy` one may fill a multiprocessor's registers.
#define TEAMS_KERNEL(name, teams, roomy, ...) \
    extern "C" __global__ void __launch_bounds__(teams * LANES, roomy ? 1 : teams > 1 ? 16 / teams : RESIDENT_TEAMS) \
    name(__VA_ARGS__)
#define TEAMS(teams) teams
#define TEAM (LANES > 32 ? 0 : (int)threadIdx.x / LANES)
#define FUNCTION static __device__ __forceinline__
#define OUTLINED_FUNCTION static __device__ __noinline__
#define RARE_FUNCTION FUNCTION  // A call would move the chain's state out of the registers.
#define GLOBAL
#define SHARED
#define SHARED_ARRAY(type, name, size) __shared__ type name[size]
#define LAUNCH_SHARED_ARRAY(type, name) extern __shared__ __align__(16) type name[]  // The launch gives its size.
// With __restrict__, the compiler assumes that memory does not change at a barrier, and moves loads across it. So
// `restrict` means nothing here, and READ_ONLY marks pointers to memory that no lane writes while the kernel runs.
#define restrict
#define READ_ONLY __restrict__
#define WORKER ((i64)blockIdx.x)
#define WORKERS ((i64)gridDim.x)
#define LANE ((int)(threadIdx.x % LANES))
// Unrolling overlaps a lane's loads, but lengthens the compile, so FOR_LANES_UNROLLED is for small, hot bodies. It
// first runs the iterations in which every lane has work, with no branch between them, and then the remainder.
#define FOR_LANES(i, n, ...) \
    _Pragma("unroll 1") for (int base = 0, i = LANE; base < (n); base += LANES, i += LANES) if (i < (n))
#define FOR_LANES_UNROLLED(i, n, ...) \
    _Pragma("unroll") for (int rest = 0, full = (n) / LANES * LANES; rest < 2; rest++) \
        _Pragma("unroll 4") for (int base = rest * full; base < full + rest; base += LANES) \
            if (const int i = base + LANE; !rest || i < (n))
// The compiler moves no load above a store that might overlap it, so a lane would wait for memory at each element.
// FOR_TILES loads several of them first; see chain.h.
enum { LONGEST_TILE = LANES > 32 && LANES * RESIDENT_TEAMS <= 256 ? 8 : 4 };  // As the registers allow.
#define FOR_TILES(n, ...) \
    if constexpr (constexpr int END = n, TURNS = (END + LANES - 1) / LANES, \
                  TILES = (TURNS + LONGEST_TILE - 1) / LONGEST_TILE, TILE = (TURNS + TILES - 1) / TILES; true) \
        _Pragma("unroll 1") for (int base = 0; base < END; base += TILE * LANES)
#define FOR_TILE(i) \
    _Pragma("unroll") for (int k = 0; k < TILE; k++) \
        if (const int i = base + k * LANES + LANE; (TILES - 1) * TILE + k < END / LANES || i < END)
#define LOAD_TILE(name, vector) \
    real name[TILE] = {}; \
    FOR_TILE(i) name[k] = (vector)[i]
#define LOADED(name) name[k]
#define KEEP_IN_MEMORY(variable) asm volatile("" ::"l"(&variable) : "memory")  // And so out of the registers.
#define SHORT_LOOP
#define OVERLAPPED _Pragma("unroll 8")  // For a short sequential loop, so that its loads start early.
#define ROLLED _Pragma("unroll 1")
#if LANES == 32
#define TEAM_BARRIER() __syncwarp()
#else
#define TEAM_BARRIER() __syncthreads()
#endif

#define EXCHANGE_SIZE LANES
enum { SUM, PRODUCT, MAXIMUM, LOG_SUM_EXP };

// Lanes branch on the result, so all must get the same bits. The _rn forms are never fused into a
// multiply-add, which would round differently in the two lanes of a pair.
template <int OPERATION> FUNCTION wide combined(wide a, wide b) {
    return OPERATION == SUM ? __dadd_rn(a, b) : OPERATION == PRODUCT ? __dmul_rn(a, b) : fmax(a, b);
}

template <int OPERATION, int WIDTH> FUNCTION wide butterfly(wide value) {
#pragma unroll
    for (int distance = WIDTH / 2; distance > 0; distance /= 2)
        value = combined<OPERATION>(value, __shfl_xor_sync(0xffffffffu, value, distance));
    return value;
}

// A butterfly of COUNT values in little more than COUNT shuffles: in each round the two lanes of a pair divide the
// values between them. With ROOM the power of two that holds COUNT, lane l ends with the total of value l * ROOM / 32.
template <int OPERATION, int COUNT, int WIDTH> FUNCTION wide divided_butterfly(const wide *values) {
    if constexpr (COUNT == 1) {
        return butterfly<OPERATION, WIDTH>(values[0]);
    } else {
        constexpr int HALF = COUNT > 16 ? 16 : COUNT > 8 ? 8 : COUNT > 4 ? 4 : COUNT > 2 ? 2 : 1;
        const bool upper = threadIdx.x & WIDTH / 2;
        wide kept[HALF];
#pragma unroll
        for (int k = 0; k < HALF; k++) {
            const wide low = values[k], high = values[k + HALF < COUNT ? k + HALF : k];
            const wide other = __shfl_xor_sync(0xffffffffu, upper ? low : high, WIDTH / 2);
            kept[k] = combined<OPERATION>(upper ? high : low, other);
        }
        return divided_butterfly<OPERATION, HALF, WIDTH / 2>(kept);
    }
}

// So that many lanes in a row have each value's total.
template <int COUNT> constexpr int APART = COUNT > 16 ? 1 : COUNT > 8 ? 2 : COUNT > 4 ? 4 : COUNT > 2 ? 8 : 32 / COUNT;

// From ROWS rows of 32 / APART values, lane l gets the total of value l / APART.
template <int OPERATION, int COUNT, int ROWS> FUNCTION wide folded_rows(const wide *rows) {
    constexpr int ROOM = 32 / APART<COUNT>, WAYS = APART<COUNT> < ROWS ? APART<COUNT> : ROWS;
    const wide *own = rows + threadIdx.x % WAYS * ROOM + threadIdx.x % 32 / APART<COUNT>;
    wide total = *own;
#pragma unroll
    for (int row = WAYS; row < ROWS; row += WAYS) total = combined<OPERATION>(total, own[row * ROOM]);
    return butterfly<OPERATION, WAYS>(total);
}

template <int COUNT> FUNCTION void share_totals(wide own, wide *values) {
#pragma unroll
    for (int k = 0; k < COUNT; k++) values[k] = COUNT == 1 ? own : __shfl_sync(0xffffffffu, own, k * APART<COUNT>);
}

// Leaves the team's totals in every lane's `values`. COUNT is at most 32.
template <int OPERATION, int COUNT> FUNCTION void team_reduce(wide *values, wide *exchange) {
    constexpr int WARPS = LANES / 32;
    if constexpr (WARPS == 1 && COUNT <= 2) {
#pragma unroll
        for (int k = 0; k < COUNT; k++) values[k] = butterfly<OPERATION, 32>(values[k]);
        return;
    }
    const wide own = divided_butterfly<OPERATION, COUNT, 32>(values);
    if constexpr (WARPS == 1) return share_totals<COUNT>(own, values);
    __syncthreads();
    if (LANE % APART<COUNT> == 0) exchange[LANE / APART<COUNT>] = own;
    __syncthreads();
    if constexpr (WARPS > 2) return share_totals<COUNT>(folded_rows<OPERATION, COUNT, WARPS>(exchange), values);
#pragma unroll
    for (int k = 0; k < COUNT; k++) values[k] = combined<OPERATION>(exchange[k], exchange[32 / APART<COUNT> + k]);
}
#define TEAM_REDUCE(operation, values, count, exchange) team_reduce<operation, count>(values, exchange)

// For elementary.h. An instruction reads constant memory as an operand; a literal double would cost two more.
#define COEFFICIENTS __constant__ double
#define bits_of(x) ((u64)__double_as_longlong(x))
#define from_bits(bits) __longlong_as_double((i64)(bits))

FUNCTION double rough_reciprocal(double x) {
    double y;
    asm("rcp.approx.ftz.f64 %0, %1;" : "=d"(y) : "d"(x));
    return y;
}

// Within one unit in the last place, if neither x nor the result is zero or subnormal.
FUNCTION double moderate_reciprocal(double x) {
    const double rough = rough_reciprocal(x), error = fma(-x, rough, 1.0);
    return fma(rough, fma(error, error, error), rough);
}

// Correctly rounded but for the closest of ties, if y and its reciprocal are normal numbers.
FUNCTION double moderate_quotient(double x, double y) {
    const double rough = rough_reciprocal(y), closer = fma(rough, fma(-y, rough, 1.0), rough), quotient = x * closer;
    return fma(fma(-y, quotient, x), closer, quotient);
}

// This avoids a division, which has a branch for subnormal numbers. Here they count as zero.
FUNCTION double reciprocal_of(double x) {
    const double close = moderate_reciprocal(x);
    return close == close ? close : rough_reciprocal(x);
}
FUNCTION float reciprocal_of(float x) { return 1 / x; }

#define BY_PRECISION(name) \
    FUNCTION double inline_##name(double x); \
    FUNCTION double lane_##name(double x) { return inline_##name(x); } \
    FUNCTION float lane_##name(float x) { return name##f(x); }
BY_PRECISION(exp) BY_PRECISION(log) BY_PRECISION(log1p) BY_PRECISION(expm1) BY_PRECISION(tanh)
#define scalar_expm1 lane_expm1
#define scalar_tanh lane_tanh
#define scalar_exp lane_exp
#define scalar_log lane_log
#define scalar_log1p lane_log1p
FUNCTION wide cospi_of(wide x) { return cospi(x); }
OUTLINED_FUNCTION wide log_gamma(wide x) { return lgamma(x); }

#define UNROLLED _Pragma("unroll")
#define SIMD_LOOP UNROLLED
#define SIMD_WIDTH 1
typedef real Simd;

// In float32 these are the hardware's approximations. They err by about 2^-22, relatively or, for log near 1 and for
// cospi, absolutely. All but the reciprocal take subnormal numbers for zero, and cospi wants |x| <= 1.
#define HARDWARE(name, instruction) \
    FUNCTION float name(float x) { \
        float y; \
        asm(instruction ".f32 %0, %1;" : "=f"(y) : "f"(x)); \
        return y; \
    }
HARDWARE(quick_log2, "lg2.approx.ftz") HARDWARE(quick_exp2, "ex2.approx.ftz") HARDWARE(quick_sqrt, "sqrt.approx.ftz")
HARDWARE(quick_rsqrt, "rsqrt.approx.ftz") HARDWARE(quick_reciprocal, "rcp.approx")
FUNCTION float quick_log(float x) { return quick_log2(x) * 0.69314718f; }
FUNCTION float quick_exp(float x) { return quick_exp2(x * 1.44269504f); }
FUNCTION float quick_cospi(float x) { return __cosf(x * 3.14159265f); }
FUNCTION double quick_log(double x) { return log(x); }
FUNCTION double quick_exp(double x) { return exp(x); }
FUNCTION double quick_cospi(double x) { return cospi(x); }
FUNCTION double quick_sqrt(double x) { return sqrt(x); }
FUNCTION double quick_rsqrt(double x) { return rsqrt(x); }
FUNCTION double quick_reciprocal(double x) { return 1 / x; }

// Left to itself, the compiler takes this for a product of 64-bit numbers and spends a second instruction on it.
FUNCTION u64 wide_product(u32 a, u32 b) {
    u64 product;
    asm("mul.wide.u32 %0, %1, %2;" : "=l"(product) : "r"(a), "r"(b));
    return product;
}

FUNCTION u32 bits_of_float(float x) { return __float_as_uint(x); }
FUNCTION float float_of_bits(u32 bits) { return __uint_as_float(bits); }
FUNCTION float float_of_half(unsigned short half) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(half));
    return x;
}
FUNCTION unsigned short half_of_float(float x) {
    unsigned short half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(x));
    return half;
}

// Appends the `item` of each lane that `wants` it, and returns the new length. For a team of 32, all of which call it.
typedef unsigned short Place;
FUNCTION int team_append(Place *queue, int length, int item, int wants) {
    const u32 votes = __ballot_sync(0xffffffffu, wants);
    if (wants) queue[length + __popc(votes & ((1u << LANE) - 1))] = item;
    return length + __popc(votes);
}

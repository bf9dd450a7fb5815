// Uniform, exponential and normal variates in the kernel's precision.
// A Philox counter is (the element's index, the attempt, the stream). Each use of randomness has its own stream.
enum { GAMMA_STREAM, SECOND_GAMMA_STREAM, NORMAL_STREAM, POISSON_STREAM, BINOMIAL_STREAM };
#define ATTEMPTS 200  // Each succeeds with probability above 1/2, so only a fault could reach this bound.

// u and 1 - u, each at full relative precision and neither zero. They have 32 random bits, or 52 in float64.
typedef struct {
    real u, rest;
} Uniform;

typedef struct {
    Uniform x, y, z, w;
} Uniforms;

#if DOUBLE
FUNCTION Uniform uniform_of(u32 high, u32 low) {
    const Uniform made = {uniform(high, low), 1 - uniform(high, low)};
    return made;
}
#else
FUNCTION Uniform uniform_of(u32 high, u32 low) {
    const Uniform made = {(float)high * 0x1p-32f + 0x1p-33f, (float)~high * 0x1p-32f + 0x1p-33f};
    return made;
}
#endif

FUNCTION Uniforms uniforms(u64 key, i64 index, int attempt, int stream) {
    const Bits a = philox(key, (u32)index, (u32)(index >> 32), attempt, stream);
    const Bits b = philox(key, (u32)index, (u32)(index >> 32), attempt, stream + 256);  // Dead code in float32.
    const Uniforms made = {uniform_of(a.x, a.y), uniform_of(DOUBLE ? a.z : a.y, a.w),
                           uniform_of(DOUBLE ? b.x : a.z, b.y), uniform_of(DOUBLE ? b.z : a.w, b.w)};
    return made;
}

// -log(1 - u). A small one decides whether a draw with a tiny concentration is visible, so it keeps its digits.
FUNCTION real exponential(Uniform v) {
    const real u = v.u, direct = -quick_log(v.rest);
    if (DOUBLE) return direct;
    return u < R(0.0625) ? u + u * u * (R(1.0 / 2) + u * (R(1.0 / 3) + u * (R(1.0 / 4) + u * R(1.0 / 5)))) : direct;
}

// Box and Muller.
FUNCTION real normal_of(Uniform radius, Uniform angle) {
    return quick_sqrt(2 * exponential(radius)) * quick_cospi(2 * angle.u - 1);
}

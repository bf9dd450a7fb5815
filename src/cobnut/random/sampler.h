// What every sampler's kernel shares: its basic variates, and the division of its work. The host's side is _sampler.py.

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

// -log(1 - u). Small values use a series, since they decide the largest gamma draws of a tiny concentration.
FUNCTION real exponential(Uniform v) {
    const real u = v.u, direct = -quick_log(v.rest);
    if (DOUBLE) return direct;
    return u < R(0.0625) ? u + u * u * (R(1.0 / 2) + u * (R(1.0 / 3) + u * (R(1.0 / 4) + u * R(1.0 / 5)))) : direct;
}

// Box and Muller.
FUNCTION real normal_of(Uniform radius, Uniform angle) {
    return quick_sqrt(2 * exponential(radius)) * quick_cospi(2 * angle.u - 1);
}

// How a sampler divides its work. Each key covers `per_key` elements, in tiles of `span`, and a team draws a tile.
//
// An attempt has no branches, so a pass of attempts is a SIMD loop on the host and keeps a GPU's lanes together.
// The elements that need more work are packed into a queue, so that no lane idles while its neighbour retries.
#define TILE_PARAMETERS i64 tiles, i64 per_key, i64 span, GLOBAL const i64 *keys, GLOBAL RESULT *restrict out
#define SAMPLER KERNEL(run, FLAG_PARAMETERS, TILE_PARAMETERS, i64 width, OPERAND_PARAMETERS)

typedef struct {
    u64 key;
    i64 counter;  // Of its first element, among those of its key.
    i64 first;  // Of its first element, in the tensors.
    int size;
} Tile;

FUNCTION Tile tile_at(i64 number, TILE_PARAMETERS) {
    const i64 tiles_per_key = (per_key + span - 1) / span, owner = number / tiles_per_key;
    const i64 counter = (number - owner * tiles_per_key) * span;
    const Tile tile = {(u64)keys[owner], counter, owner * per_key + counter,
                       (int)(per_key - counter < span ? per_key - counter : span)};
    return tile;
}

#define FOR_TILES(number) for (i64 number = WORKER; number < tiles; number += WORKERS)
#define TILE_AT(number) tile_at(number, tiles, per_key, span, keys, out)

// Queues the places where `values` holds `mark`, and returns how many there are.
FUNCTION int queue_marked(SHARED Place *queue, SHARED const real *values, int size, real mark) {
    int length = 0;
    TEAM_BARRIER();
    for (int base = 0; base < size; base += LANES) {
        const int i = base + LANE;
        length = team_append(queue, length, i, i < size && values[i] == mark);
    }
    TEAM_BARRIER();
    return length;
}

// Both pass a NaN through. LOWEST and BELOW_ONE are the numbers nearest to 0 and 1 in the result's dtype.
FUNCTION real above_zero(real x) { return x < R(LOWEST) ? R(LOWEST) : x; }
FUNCTION real inside_unit_interval(real x) { return above_zero(x > R(BELOW_ONE) ? R(BELOW_ONE) : x); }

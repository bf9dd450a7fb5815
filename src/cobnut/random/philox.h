// Philox 4x32-10 (Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3", 2011).
// The bits are a pure function of key and counter, so launch geometry cannot change a stream.
typedef struct {
    u32 x, y, z, w;
} Bits;

#define PHILOX_ROUND \
    { \
        const u64 first = wide_product(0xD2511F53u, x), second = wide_product(0xCD9E8D57u, z); \
        x = (u32)(second >> 32) ^ y ^ low_key; \
        y = (u32)second; \
        z = (u32)(first >> 32) ^ w ^ high_key; \
        w = (u32)first; \
        low_key += 0x9E3779B9u; \
        high_key += 0xBB67AE85u; \
    }

// The rounds are written out because a loop inside a SIMD loop stops the host from vectorising it.
FUNCTION Bits philox(u64 key, u32 x, u32 y, u32 z, u32 w) {
    u32 low_key = (u32)key, high_key = (u32)(key >> 32);
    PHILOX_ROUND PHILOX_ROUND PHILOX_ROUND PHILOX_ROUND PHILOX_ROUND
    PHILOX_ROUND PHILOX_ROUND PHILOX_ROUND PHILOX_ROUND PHILOX_ROUND
    const Bits bits = {x, y, z, w};
    return bits;
}

// One of 2^52 evenly spaced points of (0, 1). Neither endpoint occurs, so the logarithm is finite.
FUNCTION wide uniform(u32 high, u32 low) {
    return ((wide)(int)(high >> 6) * 67108864.0 + (wide)(int)(low >> 6) + 0.5) * (1.0 / 4503599627370496.0);
}

// The standard normal for this key and counter, by Box and Muller.
FUNCTION wide normal(u64 key, u32 x, u32 y, u32 z, u32 w) {
    const Bits bits = philox(key, x, y, z, w);
    return sqrt(-2.0 * lane_log(uniform(bits.x, bits.y))) * cospi_of(2 * uniform(bits.z, bits.w));
}

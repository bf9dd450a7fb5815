// exp, log and log1p in float64, free of branches and tables so that they inline into a SIMD loop on any processor.
// They err by under two units in the last place, and treat infinities, NaN and subnormals as C does.
#define LN2_HIGH 0x1.62e42fefa38p-1  // Short enough that any exponent times it is exact.
#define LN2_LOW 0x1.ef35793c7673p-45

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

// exp(x) = 2^k exp(r) with |r| <= ln(2) / 2, where 14 terms of Taylor's series suffice.
FUNCTION double simd_exp(double x) {
    x = x < -746 ? -746 : x;
    x = x > 710 ? 710 : x;
    const double shifted = x * 1.4426950408889634 + 0x1.8p52, k = shifted - 0x1.8p52;  // Rounds k into the low bits.
    const double r = (x - k * LN2_HIGH) - k * LN2_LOW, r2 = r * r, r4 = r2 * r2;
    const double low = (1.0 / 2 + r * (1.0 / 6)) + r2 * (1.0 / 24 + r * (1.0 / 120));
    const double middle = (1.0 / 720 + r * (1.0 / 5040)) + r2 * (1.0 / 40320 + r * (1.0 / 362880));
    const double high = (1.0 / 3628800 + r * (1.0 / 39916800)) + r2 * (1.0 / 479001600 + r * (1.0 / 6227020800));
    // 2^k in two factors, since it may itself be out of range.
    const u64 biased = bits_of(shifted) + 2046, half = biased >> 1;
    const double series = 1 + (r + r2 * (low + r4 * (middle + r4 * high)));
    return series * from_bits(half << 52) * from_bits((biased - half) << 52);
}

// The biased exponent of the power of two nearest to x.
FUNCTION u64 nearest_exponent(double x) { return (bits_of(x) + (bits_of(1) - bits_of(0.7071067811865476))) >> 52; }

// log(2^k (1 + f)), given k's biased form less `excess`. log(1 + f) = 2 atanh(s) with s = f / (2 + f), and 2s = f - sf.
FUNCTION double log_of_parts(u64 exponent, double excess, double f) {
    const double k = from_bits(exponent | bits_of(0x1p52)) - (0x1p52 + 1023) - excess;
    const double s = f / (2 + f), z = s * s, z2 = z * z, z4 = z2 * z2;
    const double low = (2.0 / 3 + z * (2.0 / 5)) + z2 * (2.0 / 7 + z * (2.0 / 9));
    const double middle = (2.0 / 11 + z * (2.0 / 13)) + z2 * (2.0 / 15 + z * (2.0 / 17));
    const double series = z * (low + z4 * (middle + z4 * (2.0 / 19 + z * (2.0 / 21))));
    return k * LN2_HIGH + (f - (s * (f - series) - k * LN2_LOW));
}

// `regular`, unless the logarithm's argument x is zero, negative, infinite or NaN.
FUNCTION double log_with_edges(double x, double regular) {
    const double edge = x == 0 ? -INFINITY : x < 0 ? NAN : x;
    return (x > 0) & (x < INFINITY) ? regular : edge;
}

FUNCTION double simd_log(double x) {
    const double excess = x < 0x1p-1000 ? 64 : 0, normal = x * (x < 0x1p-1000 ? 0x1p64 : 1);
    const u64 exponent = nearest_exponent(normal);
    const double f = from_bits(bits_of(normal) - ((exponent - 1023) << 52)) - 1;
    return log_with_edges(x, log_of_parts(exponent, excess, f));
}

// f is formed from x itself, so it keeps the digits that 1 + x rounds away.
FUNCTION double simd_log1p(double x) {
    const u64 exponent = nearest_exponent(1 + x);
    const double quadruple = from_bits((2048 - exponent) << 52);  // 4 / 2^k, which is never subnormal.
    return log_with_edges(1 + x, log_of_parts(exponent, 0, x * quadruple * 0.25 + (quadruple * 0.25 - 1)));
}

// For use inside a loop over lanes. Elsewhere a call to the C library is as quick, and compiles far sooner.
#define lane_exp(x) _Generic((x), float: expf, default: simd_exp)(x)
#define lane_log(x) _Generic((x), float: logf, default: simd_log)(x)
#define lane_log1p(x) _Generic((x), float: log1pf, default: simd_log1p)(x)

// exp, expm1, tanh, log and log1p in float64, free of branches and of lookups. So they inline into a SIMD loop on any
// processor, and a GPU's lane works on several at once, which the branches in its own library forbid.
// They err by about two units in the last place at most, and treat infinities, NaN and subnormals as C does.
#ifndef NO_FLOAT64

// ln 2 in two parts, the first so short that any exponent times it is exact; and 1 / ln 2.
COEFFICIENTS LN2[] = {0x1.62e42fefa38p-1, 0x1.ef35793c7673p-45, 1.4426950408889634};
// Chebyshev fits of (exp(r) - 1 - r) / r^2 on |r| <= ln(2) / 2, and of (2 atanh(s) / s - 2) / s^2 in s^2 <= 0.0295.
COEFFICIENTS EXP_SERIES[] = {
    0.5000000000000001, 0.16666666666666669, 0.04166666666662413, 0.008333333333330062, 0.0013888888917213717,
    0.00019841269863053618, 2.4801521295954376e-05, 2.7557268459997064e-06, 2.7620088445409746e-07,
    2.510038549551032e-08};
COEFFICIENTS LOG_SERIES[] = {
    0.666666666666667, 0.3999999999989889, 0.28571428626253836, 0.22222211089379496, 0.1818289243253687,
    0.15331611722055008, 0.14617807153417325};

FUNCTION double less_multiple_of_ln2(double x, double k) { return (x - k * LN2[0]) - k * LN2[1]; }

FUNCTION double expm1_near_zero(double r) {
    const double r2 = r * r;
    double even = EXP_SERIES[6] + r2 * EXP_SERIES[8], odd = EXP_SERIES[7] + r2 * EXP_SERIES[9];
    even = EXP_SERIES[0] + r2 * (EXP_SERIES[2] + r2 * (EXP_SERIES[4] + r2 * even));
    odd = EXP_SERIES[1] + r2 * (EXP_SERIES[3] + r2 * (EXP_SERIES[5] + r2 * odd));
    return r + r2 * (even + r * odd);
}

FUNCTION double exp_near_zero(double r) { return 1 + expm1_near_zero(r); }

// exp(x) = 2^k exp(r) with |r| <= ln(2) / 2.
FUNCTION double inline_exp(double x) {
    x = x < -746 ? -746 : x;
    x = x > 710 ? 710 : x;
    const double shifted = x * LN2[2] + 0x1.8p52, k = shifted - 0x1.8p52;  // Rounds k into the low bits.
    // 2^k in two factors, since it may itself be out of range.
    const u64 biased = bits_of(shifted) + 2046, half_way = biased >> 1;
    return exp_near_zero(less_multiple_of_ln2(x, k)) * from_bits(half_way << 52) * from_bits((biased - half_way) << 52);
}

// Half of expm1(x), for x from -40 to 710, as 2^(k - 1) expm1(r) + (2^(k - 1) - 1/2). Twice that power could overflow.
FUNCTION double half_of_expm1(double x) {
    const double shifted = x * LN2[2] + 0x1.8p52, k = shifted - 0x1.8p52;
    const double power = from_bits((bits_of(shifted) + 1022) << 52);
    return power * expm1_near_zero(less_multiple_of_ln2(x, k)) + (power - 0.5);
}

FUNCTION double inline_expm1(double x) {
    const double above = x < -40 ? -40 : x, result = 2 * half_of_expm1(above > 710 ? 710 : above);
    return fabs(x) < 0x1p-60 ? x : result;  // Halving would round a subnormal number.
}

// tanh(x) = expm1(2x) / (expm1(2x) + 2), which loses no digits near zero. From 20 up it rounds to 1.
FUNCTION double inline_tanh(double x) {
    const double size = fabs(x) > 20 ? 20 : fabs(x), half_way = half_of_expm1(2 * size);
    return copysign(moderate_quotient(half_way, half_way + 1), x);
}

// The biased exponent of the power of two nearest to x.
FUNCTION u64 nearest_exponent(double x) { return (bits_of(x) + (bits_of(1.0) - bits_of(0.7071067811865476))) >> 52; }

// log(2^k (1 + f)), given k's biased form less `excess`. log(1 + f) = 2 atanh(s) with s = f / (2 + f), and 2s = f - sf.
FUNCTION double log_of_parts(u64 exponent, double excess, double f) {
    const double k = from_bits(exponent | bits_of(0x1p52)) - (0x1p52 + 1023) - excess;
    const double s = f * moderate_reciprocal(2 + f), z = s * s, z2 = z * z;
    const double even = LOG_SERIES[0] + z2 * (LOG_SERIES[2] + z2 * (LOG_SERIES[4] + z2 * LOG_SERIES[6]));
    const double odd = LOG_SERIES[1] + z2 * (LOG_SERIES[3] + z2 * LOG_SERIES[5]);
    return k * LN2[0] + (f - (s * (f - z * (even + z * odd)) - k * LN2[1]));
}

// `regular`, unless the logarithm's argument x is zero, negative, infinite or NaN.
FUNCTION double log_with_edges(double x, double regular) {
    const double edge = x == 0 ? -INFINITY : x < 0 ? NAN : x;
    return (x > 0) & (x < INFINITY) ? regular : edge;
}

FUNCTION double inline_log(double x) {
    const double excess = x < 0x1p-1000 ? 64 : 0, normal = x * (x < 0x1p-1000 ? 0x1p64 : 1);
    const u64 exponent = nearest_exponent(normal);
    const double f = from_bits(bits_of(normal) - ((exponent - 1023) << 52)) - 1;
    return log_with_edges(x, log_of_parts(exponent, excess, f));
}

// f is formed from x itself, so it keeps the digits that 1 + x rounds away.
FUNCTION double inline_log1p(double x) {
    const u64 exponent = nearest_exponent(1 + x);
    const double quadruple = from_bits((2048 - exponent) << 52);  // 4 / 2^k, which is never subnormal.
    return log_with_edges(1 + x, log_of_parts(exponent, 0, x * quadruple * 0.25 + (quadruple * 0.25 - 1)));
}
#endif

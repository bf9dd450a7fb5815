// The Gaussian negative log likelihood, and its gradients. Operands 0, 1 and 2 are the input, target and variance.

// A negative variance becomes NaN, and a NaN is passed through.
FUNCTION real clamped(real variance, real eps) { return variance < 0 ? NAN : variance < eps ? eps : variance; }

// x / v without the branches of a GPU's exact division. The scale keeps the reciprocal of a subnormal v finite.
FUNCTION real over(real x, real v) {
    const real scale = v < R(1e-30) ? R(18446744073709551616.0) : 1;
    return x * quick_reciprocal(v * scale) * scale;
}

// The branch lets the compiler issue all the loads of a whole tile together, with no test between them.
#define LOAD_OPERANDS(start, filled) \
    real input[OWNED], target[OWNED], variance[OWNED], upstream[OWNED]; \
    if (filled == TILE) { LOAD_ALL(start, TILE) } else { LOAD_ALL(start, filled) }
#define LOAD_ALL(start, filled) \
    LOAD_0(0, input, start, filled) LOAD_1(1, target, start, filled) LOAD_2(2, variance, start, filled) \
    LOAD_3(3, upstream, start, filled)

#if OPERANDS == 3
#define LOAD_3(...)

// If REDUCES, result[chunk] is that chunk's sum over `divisor`. Otherwise `result` has each element's loss.
KERNEL(run, FLAG_PARAMETERS, i64 count, i64 chunk_size, i64 eps_bits, i64 divisor, i64 full,
       GLOBAL RESULT *restrict result, OPERAND_PARAMETERS) {
    SHARED_ARRAY(wide, exchange, LANES);
    const real eps = (real)wide_of_bits(eps_bits), offset = full ? R(0.91893853320467274) : 0;  // log(2 pi) / 2
    FOR_CHUNKS(chunk) {
        wide total = 0;
        FOR_TILES(start, chunk) {
            const int filled = FILLED(start);
            LOAD_OPERANDS(start, filled)
            real loss[OWNED], sum = 0, lowest = 0;
            FOR_OWNED(k, OWNED, reduction(+: sum) reduction(min: lowest)) {
                const real v = clamped(variance[k], eps), residual = input[k] - target[k];
                // Dividing first keeps the square from overflowing.
                loss[k] = R(0.5) * (lane_log(v) + residual * over(residual, v)) + offset;
                sum += PLACE(k) < filled ? loss[k] : 0;
                lowest = variance[k] < lowest ? variance[k] : lowest;
            }
            if (lowest < 0) raise_flag(FLAGS, 0, lowest);
            total += sum;
            if (!REDUCES) { STORE(RESULT, result, loss, start, filled) }
        }
        if (!REDUCES) continue;
        TEAM_REDUCE(SUM, &total, 1, exchange);
        if (LANE == 0) result[chunk] = TO(RESULT, total / divisor);
    }
}

#else

// Operand 3 is the gradient of the result. Bit n of WANTED asks for the gradient of operand n, stored as GRADIENT_n.
KERNEL(run, FLAG_PARAMETERS, i64 count, i64 chunk_size, i64 eps_bits, i64 divisor,
       GLOBAL GRADIENT_0 *restrict input_gradient, GLOBAL GRADIENT_1 *restrict target_gradient,
       GLOBAL GRADIENT_2 *restrict variance_gradient, OPERAND_PARAMETERS) {
    const real eps = (real)wide_of_bits(eps_bits), share = (real)(1 / (wide)divisor);
    FOR_CHUNKS(chunk) FOR_TILES(start, chunk) {
        const int filled = FILLED(start);
        LOAD_OPERANDS(start, filled)
        FOR_OWNED(k, OWNED) {  // Each gradient overwrites its operand.
            const real v = clamped(variance[k], eps), residual = input[k] - target[k];
            const real slope = over(residual, v), weight = upstream[k] * share;
            input[k] = weight * slope;
            target[k] = -input[k];
            variance[k] = over(R(0.5) * weight * (1 - residual * slope), v);
        }
        if (WANTED & 1) { STORE(GRADIENT_0, input_gradient, input, start, filled) }
        if (WANTED & 2) { STORE(GRADIENT_1, target_gradient, target, start, filled) }
        if (WANTED & 4) { STORE(GRADIENT_2, variance_gradient, variance, start, filled) }
    }
}
#endif

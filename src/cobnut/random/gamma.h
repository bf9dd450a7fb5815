// Gamma draws, divided by the rate in operand 1 if there is one. FORM 0 gives the draw, 1 its logarithm, 2 its core and
// 3 its shift. marsaglia_tsang.h defines the last two.
FUNCTION real gamma_result(real core, real shift, real rate) {
    if (FORM == 1) return log(core) + shift;
    if (FORM == 2) return core;
    if (FORM == 3) return shift;
    if (OPERANDS == 1) return above_zero(core * quick_exp(shift));
    const real root = quick_exp(shift / 2);  // The whole factor could underflow where the quotient does not.
    return rate < 0 ? NAN : above_zero(core * root / rate * root);
}

SAMPLER {
    GAMMA_ARRAYS;
    FOR_TILES(number) {
        const Tile tile = TILE_AT(number);
        DRAW_GAMMAS(0, core, shift);
#if OPERANDS == 2
        for (int i = LANE; i < tile.size; i += LANES)
            if ((a[i] = READ(1, tile.first + i)) < 0) raise_flag(FLAGS, 1, a[i]);
#endif
        FOR_LANES_UNROLLED(i, tile.size) out[tile.first + i] = TO(RESULT, gamma_result(core[i], shift[i], a[i]));
    }
}

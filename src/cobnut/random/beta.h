// A beta draw is the first of two gamma draws over their sum. FORM 1 gives its logit, which never rounds to an end.
FUNCTION real beta_result(real core, real other_core, real shift_gap) {
    if (FORM == 1) return log(core) - log(other_core) + shift_gap;
    const real factor = quick_exp(-fabs(shift_gap));
    const real first = shift_gap < 0 ? core * factor : core, second = shift_gap < 0 ? other_core : other_core * factor;
    const real odds = (first < second ? first : second) / (first < second ? second : first);
    const real lesser = odds * quick_reciprocal(1 + odds);
    return inside_unit_interval(first < second ? lesser : 1 - lesser);
}

SAMPLER {
    GAMMA_ARRAYS;
    SHARED_ARRAY(real, other_core, TILE);
    SHARED_ARRAY(real, other_shift, TILE);
    FOR_TILES(number) {
        const Tile tile = TILE_AT(number);
        DRAW_GAMMAS(0, core, shift);
        DRAW_GAMMAS(1, other_core, other_shift);
        FOR_LANES(i, tile.size)
        out[tile.first + i] = TO(RESULT, beta_result(core[i], other_core[i], shift[i] - other_shift[i]));
    }
}

// Gamma draws over their sum, for tiles that hold whole rows of `width` parts. Each row's largest shift is taken out
// first, so a row of tiny concentrations keeps its proportions.
//
// A lane owns a row. Each starts at another column, so that lanes use different banks of shared memory.
#define FOR_ROWS(row) for (int row = LANE; row * parts < tile.size; row += LANES)
#define FOR_PARTS(i, row) \
    for (int left = parts, end = (row + 1) * parts, i = row * parts + row % parts; left; \
         left--, i = i + 1 < end ? i + 1 : end - parts)

SAMPLER {
    GAMMA_ARRAYS;
    const int parts = (int)width;
    const real share = 1 / (real)parts;  // Keeps the sum finite.
    FOR_TILES(number) {
        const Tile tile = TILE_AT(number);
        DRAW_GAMMAS(0, core, shift);
        FOR_ROWS(row) {
            real largest = -INFINITY;
            FOR_PARTS(i, row) largest = shift[i] > largest ? shift[i] : largest;
            FOR_PARTS(i, row) a[i] = largest;
        }
        TEAM_BARRIER();
        FOR_LANES_UNROLLED(i, tile.size) core[i] *= quick_exp(shift[i] - a[i]) * share;
        TEAM_BARRIER();
        FOR_ROWS(row) {
            real total = 0;
            FOR_PARTS(i, row) total += core[i];
            const real inverse = 1 / total;
            FOR_PARTS(i, row) a[i] = inverse;
        }
        TEAM_BARRIER();
        FOR_LANES_UNROLLED(i, tile.size)
        out[tile.first + i] = TO(RESULT, parts == 1 ? 1 + 0 * core[i] : inside_unit_interval(core[i] * a[i]));
    }
}

// Cholesky factors of LKJ matrices, by the onion method (Lewandowski, Kurowicka and Joe, 2009). Rows are independent.
// Row i holds i standard normals and, on the diagonal, the square root of twice a Gamma(eta + (width - 1 - i) / 2)
// draw. It is then scaled to length one.
//
// Each element of a tile is a whole row, whose eta is operand 0. `out` has the kernel's precision, and holds the
// normals until their row is finished.
FUNCTION real normal_at(u64 key, i64 index) {
    const Uniforms v = uniforms(key, index, 0, NORMAL_STREAM);
    return normal_of(v.x, v.y);
}

FUNCTION void finish_row(FLAG_PARAMETERS, GLOBAL real *row, int place, int size, real eta, u64 key, i64 index) {
    const real a = eta + (size - 1 - place) * R(0.5);
    const real core = eta < 0 ? raise_flag(FLAGS, 0, eta) : gamma_core(FLAGS, 0, a, key, index, 0, GAMMA_STREAM);
    const real root = quick_exp(gamma_shift(a, uniforms(key, index, 0, GAMMA_STREAM).w) / 2);
    const real diagonal = R(1.4142135623730951) * sqrt(core) * root;
    real squares = 0;
    for (int j = 0; j < place; j++) squares += row[j] * row[j];
    const real scale = 1 / hypot(sqrt(squares), diagonal);
    for (int j = 0; j < size; j++) row[j] = j < place ? row[j] * scale : 0 * scale;
    row[place] = core == INFINITY || (place == 0 && core == core) ? 1 : above_zero(diagonal * scale);
}

SAMPLER {
    const int size = (int)width;
    FOR_TILES(number) {
        const Tile tile = TILE_AT(number);
        GLOBAL real *rows = out + tile.first * width;
        FOR_LANES(i, tile.size * size) rows[i] = normal_at(tile.key, tile.counter * width + i);
        TEAM_BARRIER();
        const int first_place = (int)(tile.counter % width);
        for (int i = LANE; i < tile.size; i += LANES)
            finish_row(FLAGS, rows + i * size, (first_place + i) % size, size, READ(0, tile.first + i), tile.key,
                       tile.counter + i);
    }
}

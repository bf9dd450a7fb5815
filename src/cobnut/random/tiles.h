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

// Both keep a NaN. LOWEST and BELOW_ONE are the result's dtype's nearest numbers to 0 and 1.
FUNCTION real above_zero(real x) { return x < R(LOWEST) ? R(LOWEST) : x; }
FUNCTION real inside_unit_interval(real x) { return above_zero(x > R(BELOW_ONE) ? R(BELOW_ONE) : x); }

// How a team divides a tile. Each of `count` items, the tile's columns or its rows, is owned by a group of neighbouring
// lanes, which divide the other axis. If there are more items than groups, the groups take several turns.
#define GROUP_LANES(count) \
    (LANES >= 32 * (count) ? 32 : LANES >= 16 * (count) ? 16 : LANES >= 8 * (count) ? 8 : LANES >= 4 * (count) ? 4 \
     : LANES >= 2 * (count) ? 2 : 1)
#define GROUPS(count) (LANES / GROUP_LANES(count))
#define GROUP_TURNS(count) (((count) + GROUPS(count) - 1) / GROUPS(count))
#define LEADS_GROUP(count) (LANE % GROUP_LANES(count) == 0)
#define FOR_TURNS(item, count) \
    UNROLLED for (int turn = 0, item = own_group(GROUP_LANES(count)); turn < GROUP_TURNS(count); \
                  turn++, item += GROUPS(count))

// Two groups of 8 read shared memory together, and columns that are two apart lie in different banks.
FUNCTION int own_group(int lanes) {
    const int group = LANE / lanes;
    return lanes == 8 && LANES >= 32 ? (group & ~3) + group % 2 * 2 + group / 2 % 2 : group;
}

// A lane keeps a sum over the rows in SUM_SLOTS numbers. On the host they are a SIMD loop's, and so are never added up
// within a tile.
#ifdef SIMD_BYTES
#define SUM_SLOTS 32
#define SUM_SLOT (own - base)
#define FOR_TILE_ROWS(i, n) \
    for (int base = 0; base < (n); base += SUM_SLOTS) SIMD_LOOP for (int i = base; i < base + SUM_SLOTS; i++)
#define FOR_GROUP(i, n, count) FOR_TILE_ROWS(i, n)
#define GROUP_REDUCE(operation, value, count)
#else
#define SUM_SLOTS 1
#define SUM_SLOT 0
#define FOR_TILE_ROWS(i, n) FOR_LANES(i, n)
#define FOR_GROUP(i, n, count) \
    OVERLAPPED for (int base = 0, i = LANE % GROUP_LANES(count); base < (n); \
                    base += GROUP_LANES(count), i += GROUP_LANES(count)) \
        if ((n) % GROUP_LANES(count) == 0 || i < (n))
#ifdef __CUDA_ARCH__
#define GROUP_REDUCE(operation, value, count) value = butterfly<operation, GROUP_LANES(count)>(value)
#else
#define GROUP_REDUCE(operation, value, count) value = group_reduce(operation, value, GROUP_LANES(count), exchange)

// Every lane of the team must call it. Only a group's first lane gets the total.
FUNCTION wide group_reduce(int operation, wide value, int lanes, SHARED wide *exchange) {
    exchange[LANE] = value;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int k = 1; k < lanes && LANE % lanes == 0; k++) value = combined(operation, value, exchange[LANE + k]);
    barrier(CLK_LOCAL_MEM_FENCE);
    return value;
}
#endif
#endif

FUNCTION wide sum_of_slots(const wide *slots) {
    wide total = slots[0];
    for (int slot = 1; slot < SUM_SLOTS; slot++) total += slots[slot];
    return total;
}

// The tiles that fall to one of `parts` teams. The last tile overlaps the one before it, so that none has a remainder;
// `repeated` of its rows have then been counted already.
#define FOR_ROW_TILES(rows, size, part, parts) \
    ROLLED for (int tiles = ((rows) + (size) - 1) / (size), start = (int)((i64)tiles * (part) / (parts)) * (size), \
                    end = (int)((i64)tiles * ((part) + 1) / (parts)) * (size), first, repeated; \
                first = start + (size) <= (rows) ? start : (rows) - (size), repeated = start - first, start < end; \
                start += (size))

FUNCTION wide sum_of_parts(GLOBAL const wide *partial, int stride, int parts) {
    wide total = 0;
    _Pragma("unroll 32") for (int part = 0; part < parts; part++) total += partial[part * stride];
    return total;
}

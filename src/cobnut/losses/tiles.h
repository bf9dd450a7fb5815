// One pass over operands at the speed of memory. A team takes a tile at a time, and each lane loads all that it owns
// of the tile, PACK neighbours to an instruction, before it computes anything. See _tiles.py.
#define PACK 4
#if LANES == 1
#define OWNED 256
#define FOR_OWNED(k, count, ...) FOR_LANES(k, count, __VA_ARGS__)
#else
#define OWNED 8
#define FOR_OWNED(k, count, ...) _Pragma("unroll") for (int k = 0; k < (count); k++)
#endif
#define TILE (OWNED * LANES)

// Where in a tile a lane's element k lies.
#define PLACE(k) (LANES == 1 ? (k) : ((k) / PACK * LANES + LANE) * PACK + (k) % PACK)

// A chunk is `chunk_size` elements, a whole number of tiles unless it is the only one.
#define FOR_CHUNKS(chunk) for (i64 chunk = WORKER; chunk * chunk_size < count; chunk += WORKERS)
#define FOR_TILES(start, chunk) \
    for (i64 start = chunk * chunk_size; start < (chunk + 1) * chunk_size && start < count; start += TILE)
#define FILLED(start) (count - start < TILE ? (int)(count - start) : TILE)

#define DECLARE_PACK(storage) \
    typedef struct __attribute__((aligned(PACK * sizeof(storage)))) { storage part[PACK]; } pack_##storage;
DECLARE_PACK(f16) DECLARE_PACK(bf16) DECLARE_PACK(f32) DECLARE_PACK(f64)
#define PACK_OF(storage) JOINED(pack_, storage)
#define EACH_PART(statement) \
    { enum { j = 0 }; statement; } { enum { j = 1 }; statement; } \
    { enum { j = 2 }; statement; } { enum { j = 3 }; statement; }

// Each fills values[OWNED] from operand n. Past the end of the last tile, the last element repeats.
#define LOAD_STRIDED(n, values, start, filled) \
    FOR_OWNED(k, OWNED) values[k] = READ(n, start + (PLACE(k) < filled ? PLACE(k) : filled - 1));
#define LOAD_UNIFORM(n, values, start, filled) FOR_OWNED(k, OWNED) values[k] = FROM(STORAGE_##n, operand_##n[0]);
#define LOAD_PACKED(n, values, start, filled) \
    if (filled == TILE) { \
        FOR_OWNED(k, OWNED / PACK) { \
            const PACK_OF(STORAGE_##n) pack = \
                ((GLOBAL const PACK_OF(STORAGE_##n) *)(operand_##n + start))[k * LANES + LANE]; \
            EACH_PART(values[k * PACK + j] = FROM(STORAGE_##n, pack.part[j])) \
        } \
    } else { \
        FOR_OWNED(k, OWNED) \
            values[k] = FROM(STORAGE_##n, operand_##n[start + (PLACE(k) < filled ? PLACE(k) : filled - 1)]); \
    }

// Writes values[OWNED] to a new dense tensor, which torch has aligned.
#define STORE(storage, destination, values, start, filled) \
    if (filled == TILE) { \
        FOR_OWNED(k, OWNED / PACK) { \
            PACK_OF(storage) pack; \
            EACH_PART(pack.part[j] = TO(storage, values[k * PACK + j])) \
            ((GLOBAL PACK_OF(storage) *)(destination + start))[k * LANES + LANE] = pack; \
        } \
    } else { \
        FOR_OWNED(k, OWNED) if (PLACE(k) < filled) destination[start + PLACE(k)] = TO(storage, values[k]); \
    }

// Kernels take only integers and pointers.
FUNCTION wide wide_of_bits(i64 bits) {
    union { i64 bits; wide value; } both;
    both.bits = bits;
    return both.value;
}

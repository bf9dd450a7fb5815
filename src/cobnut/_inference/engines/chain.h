// What an engine gives a sampler. Before this file come the structs `State` and `Chain` (state.py), and the sizes, the
// numbers of the vectors and the EACH_ lists (chains.py). After it comes the sampler, which defines
//
//     void prepare_step(Chain *c, const Settings *s, Vectors v)
//         Moves `v.position` to where the density is needed next.
//     int finish_step(Chain *c, const Settings *s, Vectors v, wide log_density, int solver_failed)
//         Takes in the density there, and `v.gradient`. Returns -1 if the iteration goes on. Otherwise it leaves
//         the draw in `v.position`, and returns what `end_iteration` does.
//
// An engine may stop after any `finish_step`, so whatever must last lies in the chain's state or in its vectors.
//
// Every lane of a team holds the same copy of the state. Lane l owns elements l, l + LANES, ... of every vector, so a
// sampler needs a barrier only where a lane reads the elements of another. TEAM_REDUCE adds up across the lanes.

// A pass that reads and writes long vectors is quicker on CUDA if a lane loads a tile of its elements before it stores:
//
//     FOR_TILES(SPAN) {
//         LOAD_TILE(position, v.position);
//         FOR_TILE(i) copy[i] = LOADED(position);
//     }
#ifndef FOR_TILES
#define FOR_TILES(...) FOR_LANES_UNROLLED(i, __VA_ARGS__)
#define FOR_TILE(i)
#define LOAD_TILE(name, vector) const real name = (vector)[i]
#define LOADED(name) name
#endif

#define ARRAY_MEMBER(type, name) GLOBAL type *name;
#define ARRAY_PARAMETER(type, name) , GLOBAL type *name
#define ARRAY_ARGUMENT(type, name) , name

typedef struct {
    u64 seed;
    int warmup, draws, thin;
    int window;  // Memory holds this many kept draws, and then starts again.
    int stop;    // The iteration at which a chain waits for the host.
    EACH_SHARED_ARRAY(ARRAY_MEMBER)
} Settings;

#define CHAIN_PARAMETERS \
    i64 chains, i64 seed, i64 warmup, i64 draws, i64 thin, i64 window, GLOBAL const i64 *stop, \
    GLOBAL wide *statistics, i64 vector_count, GLOBAL i64 *states, GLOBAL real *vectors, GLOBAL const real *starts \
    EACH_SHARED_ARRAY(ARRAY_PARAMETER)
#define SETTINGS \
    {(u64)seed, (int)warmup, (int)draws, (int)thin, (int)window, (int)*stop EACH_SHARED_ARRAY(ARRAY_ARGUMENT)}

#define VECTOR_MEMBER(name, number) WORK real *name;
#define VECTOR_ADDRESS(name, number) work + number * STRIDE,

// A chain's own memory. Vectors are STRIDE apart, and begin as zeros. A loop over one may run on to SPAN, past DIM.
typedef struct {
    EACH_WORK_VECTOR(VECTOR_MEMBER)  // These lie in shared memory when there is room.
    GLOBAL real *stored;
    GLOBAL const real *start;
    GLOBAL wide *statistics;
    SHARED wide *exchange;  // For TEAM_REDUCE.
} Vectors;

// Those of chain `id`, in a kernel that has the CHAIN_PARAMETERS, `work` and `exchange`.
#define VECTORS \
    {EACH_WORK_VECTOR(VECTOR_ADDRESS) vectors + id * vector_count * STRIDE, starts + id * DIM, \
     statistics + id * window * STATISTIC_COUNT, exchange}

#define LOAD_FIELD(name) c.name = rare->name;
#define STORE_FIELD(name) state.name = c->name;

FUNCTION Chain chain_of(State *rare) {
    Chain c;
    c.rare = rare;
    EACH_COMMON_FIELD(LOAD_FIELD)
    return c;
}

FUNCTION State state_of(const Chain *c) {
    State state = *c->rare;
    EACH_COMMON_FIELD(STORE_FIELD)
    return state;
}

FUNCTION GLOBAL real *stored(Vectors v, int number) { return v.stored + number * STRIDE; }

FUNCTION int is_finite(wide x) { return fabs(x) < INFINITY; }

// Whether element i lies between the blocks of the parameters. The density ignores it, and its gradient is zero.
FUNCTION int is_padding(Vectors v, int i) { return v.start[i] == INFINITY; }

// Element i of a starting point: the value that the user gave, or else the sampler's `choice`.
FUNCTION real starting_value(Vectors v, int i, wide choice) {
    return is_finite(v.start[i]) ? v.start[i] : is_padding(v, i) ? 0 : choice;
}

FUNCTION int may_step(const Chain *c, const Settings *s) { return !c->failed && c->iteration < s->stop; }

#define WRITE_STATISTIC(place, ...) row[place] = __VA_ARGS__;

// Counts the iteration. If its draw is to be kept, writes its statistics and returns its number. Otherwise returns -1.
FUNCTION int end_iteration(Chain *c, const Settings *s, Vectors v) {
    const int sampled = (int)++c->iteration - s->warmup;
    if (sampled <= 0 || sampled % s->thin) return -1;
    const int kept = sampled / s->thin - 1;
    if (LANE == 0) {
        GLOBAL wide *row = v.statistics + (i64)(kept % s->window) * STATISTIC_COUNT;
        EACH_STATISTIC(WRITE_STATISTIC)
    }
    return kept;
}

// One chain's state. Every lane holds the same copy of the scalars. Lane l owns elements l, l + LANES, ... of
// every vector, so the sampler needs no barrier except around the density and a dense metric, which read all.

enum { FRESH, STARTING, PROBING, BUILDING, FINISHED, FAILED };

// A point of the trajectory that may become the draw. Its position and gradient are in a proposal slot.
typedef struct {
    wide log_density, energy;
    int distance;  // Signed steps from the trajectory's start.
} Point;

typedef struct {
    i64 phase, iteration, divergences, evaluations, pooled, mishaps;  // The host reads these two lines.
    wide step_size, late_log_density, least_entropy, most_entropy;
    int id, attempt, awaiting;

    Point draw, candidate;                        // Chosen from the whole trajectory, and from the new subtree.
    wide first_energy, step;                      // `step` has the sign of the current direction.
    wide weight, subtree_weight, log_weight_unit; // Sums of exp(first_energy - energy - log_weight_unit).
    wide acceptance, symmetric_acceptance;        // Sums over the steps.
    wide subtree_uniform;
    int draw_slot, depth, leaf, steps, distance, far_distance;
    int diverged, reached_limit, diverged_unkept, reached_limit_unkept, solver_failed_unkept;

    wide log_step_centre, log_step_average, acceptance_error;
    int updates, averaged, probe_direction, metric_changed;
    int foreground, foreground_count, background_count, window;
    int meeting, rank;  // The last that it has heard of; and the rank of its rotation, if it has one.
} Chain;

typedef char chain_fits_its_row[sizeof(Chain) <= CHAIN_BYTES ? 1 : -1];

// What the host has posted; `Notice` in pool.py says what each means.
enum {
    TARGET_ACCEPT, FIXED_STEP, MAX_DEPTH, MEETING, NEXT_MEETING, HAS_METRIC, POOL_RANK, POOL_STEP,
    FIRST_SHOWN, SHOWN_EVERY
};

typedef struct {
    u64 seed;
    int warmup, draws, thin, window, max_depth;  // Memory holds `window` kept draws, and then starts again.
    wide target_accept, fixed_step;  // A fixed step, if not zero, also means a unit metric.
    GLOBAL const wide *notice;
    GLOBAL const real *pool;
    GLOBAL real *history;
} Settings;

// Vectors that every step reads and writes. They lie in shared memory when there is room.
enum { POSITION, GRADIENT, MOMENTUM, VARIANCE, FORCE, WORK_VECTORS };
// The others. A proposal slot is a position and a gradient; an estimator is a mean and a sum of squares of each.
enum {
    FAR_POSITION = WORK_VECTORS, FAR_FORCE, FAR_MOMENTUM, NEAR_MOMENTUM, MOMENTUM_SUM,
    PROPOSALS, ESTIMATORS = PROPOSALS + 2 * 2, SUBTREES = ESTIMATORS + 2 * 4
};

// After warm-up the estimators are free. They then serve as a slot for a point whose gradient was not finite.
enum { BAD_GRADIENT_SLOT = (ESTIMATORS - PROPOSALS) / 2 };

typedef char host_counts_the_vectors_right[SUBTREES == FIXED_VECTORS && ESTIMATORS == FIRST_ESTIMATOR ? 1 : -1];

// Vectors are STRIDE apart. A loop may run on to SPAN, past DIM. There, and in a layout's padding, all stay zero.
typedef struct {
    WORK real *position, *gradient, *momentum, *variance;  // `variance` is the inverse of the diagonal metric.
    WORK real *force;                                      // See metric.h.
    GLOBAL real *stored;
    SHARED wide *exchange;
} Vectors;

FUNCTION GLOBAL real *stored(Vectors v, int number) { return v.stored + number * STRIDE; }

enum { FOR_START, FOR_PROBE, FOR_MOMENTUM, FOR_JITTER, FOR_SUBTREE, FOR_LEAF, PURPOSES };

// A chain may repeat some iterations after the last meeting, and then needs new numbers for them.
FUNCTION int stream_of(const Chain *c, int purpose) { return purpose + PURPOSES * c->meeting; }

FUNCTION Bits random_bits(const Chain *c, const Settings *s, int purpose, int number) {
    return philox(s->seed, number, stream_of(c, purpose), (u32)c->iteration, c->id);
}

#define SAMPLER_PARAMETERS \
    i64 chains, i64 seed, i64 warmup, i64 draws, i64 thin, i64 window, i64 max_depth, \
    GLOBAL const wide *notice, GLOBAL const real *pool, GLOBAL real *history, GLOBAL i64 *states, \
    GLOBAL real *vectors, GLOBAL const real *starts, GLOBAL wide *kept_stats
#define SETTINGS \
    {(u64)seed, (int)warmup, (int)draws, (int)thin, (int)window, (int)notice[MAX_DEPTH], notice[TARGET_ACCEPT], \
     notice[FIXED_STEP], notice, pool, history}

FUNCTION int is_finite(wide x) { return fabs(x) < INFINITY; }

// After cuda.h: a team of BLOCKS thread blocks, a power of two up to 32, for vectors too long for one block. Its kernel
// begins with `join_team`, which returns the team's `exchange`.
enum { BLOCK_LANES = LANES, BLOCK_WARPS = LANES / 32 };
#undef LANES
#undef LANE
#undef WORKER
#undef WORKERS
#undef KERNEL
#undef TEAM_BARRIER
#undef TEAM_REDUCE
#define LANES (BLOCKS * BLOCK_LANES)
#define LANE ((int)(blockIdx.x % BLOCKS * BLOCK_LANES + threadIdx.x))
#define WORKER ((i64)(blockIdx.x / BLOCKS))
#define WORKERS ((i64)(gridDim.x / BLOCKS))

#if IS_CLUSTER
// From compute capability 9.0, a few blocks can start together and have a barrier in hardware. They need no `exchange`.
#define KERNEL(name, ...) \
    extern "C" __global__ void __cluster_dims__(BLOCKS, 1, 1) __launch_bounds__(BLOCK_LANES, 1) name(__VA_ARGS__)
#define TEAM_BARRIER() (__cluster_barrier_arrive(), __cluster_barrier_wait())
#define TEAM_REDUCE(operation, values, count, exchange) cluster_reduce<operation, count>(values)

// Each block posts its totals into the shared memory of all. Sums alternate between two sets of slots, so a quick block
// cannot overwrite what a slow one has yet to read.
__shared__ struct {
    wide of_warps[32 * BLOCK_WARPS], of_blocks[2][32 * BLOCKS];
    int set;
} mail;

// No block may write to another before that has begun.
FUNCTION wide *join_team(wide *team_memory) {
    if (threadIdx.x == 0) mail.set = 0;
    __syncthreads();
    __cluster_barrier_arrive_relaxed(), __cluster_barrier_wait();
    return 0;
}

template <int OPERATION, int COUNT> FUNCTION void cluster_reduce(wide *values) {
    constexpr int STEP = APART<COUNT>, ROOM = 32 / STEP;
    const int set = mail.set, lane = threadIdx.x % 32;
    const wide own = divided_butterfly<OPERATION, COUNT, 32>(values);
    if (lane % STEP == 0) mail.of_warps[threadIdx.x / STEP] = own;
    __syncthreads();
    if (threadIdx.x < 32) {
        const wide total = folded_rows<OPERATION, COUNT, BLOCK_WARPS>(mail.of_warps);
        wide *slot = mail.of_blocks[set] + blockIdx.x % BLOCKS * ROOM + lane / STEP;
        for (int block = lane % STEP; block < BLOCKS; block += STEP)
            *(wide *)__cluster_map_shared_rank(slot, block) = total;
        if (lane == 0) mail.set = !set;
    }
    TEAM_BARRIER();
    share_totals<COUNT>(folded_rows<OPERATION, COUNT, BLOCKS>(mail.of_blocks[set]), values);
}

#else
// The launch must be cooperative. `exchange` is then the team's own global memory, TEAM_WORDS zeros at first, and
// TEAM_BARRIER finds it in the `v.exchange` that is in scope.
#define KERNEL(name, ...) extern "C" __global__ void __launch_bounds__(BLOCK_LANES, 2) name(__VA_ARGS__)
#define TEAM_BARRIER() blocks_barrier(v.exchange)
#define TEAM_REDUCE(operation, values, count, exchange) blocks_reduce<operation, count>(values, exchange)

FUNCTION wide *join_team(wide *team_memory) { return team_memory + WORKER * TEAM_WORDS; }

// The first word counts arrivals, and is never reset.
FUNCTION void blocks_barrier(wide *exchange) {
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        const u32 all = (atomicAdd((u32 *)exchange, 1u) / BLOCKS + 1) * BLOCKS;
        while ((int)(*(volatile u32 *)exchange - all) < 0) {}
        __threadfence();
    }
    __syncthreads();
}

// Sums alternate between two sets of slots, so a quick block cannot overwrite what a slow one has yet to read.
template <int OPERATION, int COUNT> FUNCTION void blocks_reduce(wide *values, wide *exchange) {
    static_assert(1 + 2 * COUNT * BLOCKS <= TEAM_WORDS, "too many values for the team's memory");
    __shared__ wide within_block[BLOCK_LANES];
    __shared__ int set;
    team_reduce<OPERATION, COUNT>(values, within_block);
    volatile wide *slots = exchange + 1;
    if (threadIdx.x == 0) {
        set = *(volatile u32 *)exchange / BLOCKS % 2 * (TEAM_WORDS / 2);
#pragma unroll
        for (int k = 0; k < COUNT; k++) slots[set + k * BLOCKS + blockIdx.x % BLOCKS] = values[k];
    }
    blocks_barrier(exchange);
#pragma unroll
    for (int k = 0; k < COUNT; k++)
        values[k] = butterfly<OPERATION, BLOCKS>(slots[set + k * BLOCKS + threadIdx.x % BLOCKS]);
}
#endif

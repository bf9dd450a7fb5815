// After cuda.h: a team of BLOCKS thread blocks, a power of two up to 32, for vectors too long for one block.
// The launch must be cooperative. `exchange` is then the team's own global memory, TEAM_WORDS zeros at first, and
// TEAM_BARRIER finds it in the `v.exchange` that is in scope.
enum { BLOCK_LANES = LANES };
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
#define KERNEL(name, ...) extern "C" __global__ void __launch_bounds__(BLOCK_LANES, 2) name(__VA_ARGS__)
#define TEAM_BARRIER() blocks_barrier(v.exchange)
#define TEAM_REDUCE(operation, values, count, exchange) blocks_reduce<operation, count>(values, exchange)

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

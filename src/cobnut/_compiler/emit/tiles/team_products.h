// Matrix products on a GPU; `products.py` says what the four macros do.
#ifdef __CUDA_ARCH__

// A warp computes a block of 16 rows by WIDTH times 8 columns. Of each 8 columns a lane holds two, in two rows that are
// 8 apart, which is how the float64 tensor cores deal them out.
template <int M, int N> struct Blocks {
    static constexpr int WARPS = LANES / 32, DOWN = (M + 15) / 16, EIGHTS = (N + 7) / 8;
    // The widest that leaves no warp idle, since a wide block reads less for each multiplication.
    static constexpr int WIDTH = EIGHTS > 2 && DOWN * ((EIGHTS + 3) / 4) >= WARPS   ? 4
                                 : EIGHTS > 1 && DOWN * ((EIGHTS + 1) / 2) >= WARPS ? 2
                                                                                    : 1;
    static constexpr int COUNT = DOWN * ((EIGHTS + WIDTH - 1) / WIDTH), TURNS = (COUNT + WARPS - 1) / WARPS;
    static constexpr int UNROLLED_TURNS = TURNS <= 4 ? TURNS : 1;  // More sums than that do not fit in registers.
    int top, left;  // This lane's first row, and the block's first column.
    bool exists;

    // Neighbouring quads of lanes take rows that are two apart, whose stores fall in different banks of a tile.
    __device__ __forceinline__ Blocks(int turn) {
        const int block = turn * WARPS + LANE / 32, quad = LANE % 32 / 4;
        top = block % DOWN * 16 + (quad & 4) + quad % 2 * 2 + quad / 2 % 2;
        left = block / DOWN * WIDTH * 8;
        exists = COUNT % WARPS == 0 || block < COUNT;
    }

    // Past an edge the last row or column is read again, and its results are dropped.
    __device__ __forceinline__ static int row(int m) { return M % 16 == 0 || m < M ? m : M - 1; }
    __device__ __forceinline__ static int column(int n) { return N % (WIDTH * 8) == 0 || n < N ? n : N - 1; }

    template <typename Place, typename Sum>
    __device__ __forceinline__ void store(Place *c, int down, const Sum (&sums)[WIDTH][4]) const {
        UNROLLED for (int j = 0; j < WIDTH * 4; j++) {
            const int m = top + j / 2 % 2 * 8, n = left + j / 4 * 8 + LANE % 4 * 2 + j % 2;
            if (row(m) == m && column(n) == n) c[m * down + n] = sums[j / 4][j % 4];
        }
    }
};

struct Factor {
    const real *start;
    int down, across;  // Strides.
    __device__ __forceinline__ real at(int m, int n) const { return start[m * down + n * across]; }
};

FUNCTION void tensor_step(double (&c)[4], double upper, double lower, double b) {
#if __CUDA_ARCH__ >= 900
    asm volatile("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
                 : "+d"(c[0]), "+d"(c[1]), "+d"(c[2]), "+d"(c[3]) : "d"(upper), "d"(lower), "d"(b));
#elif __CUDA_ARCH__ >= 800
    UNROLLED for (int j = 0; j < 4; j += 2)
        asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};"
                     : "+d"(c[j]), "+d"(c[j + 1]) : "d"(j ? lower : upper), "d"(b));
#endif
}

// Adds to `sums` the terms from the inner index `from` on.
template <int K, typename Block, typename Sum>
FUNCTION void multiply_block(Sum (&sums)[Block::WIDTH][4], Block block, Factor a, Factor b, int from) {
    const int upper = block.row(block.top), lower = block.row(block.top + 8);
    if constexpr (sizeof(Sum) == 8 && __CUDA_ARCH__ >= 800) {
        _Pragma("unroll 8") for (int base = 0; base < K; base += 4) {
            const int k = base + LANE % 4;
            const bool counts = k >= from && (K % 4 == 0 || k < K);
            const Sum high = counts ? a.at(upper, k) : 0, low = counts ? a.at(lower, k) : 0;
            UNROLLED for (int j = 0; j < Block::WIDTH; j++)
                tensor_step(sums[j], high, low, counts ? b.at(k, block.column(block.left + j * 8 + LANE % 32 / 4)) : 0);
        }
    } else {
        _Pragma("unroll 8") for (int k = from; k < K; k++)
            UNROLLED for (int j = 0; j < Block::WIDTH * 4; j++)
                sums[j / 4][j % 4] += a.at(j / 2 % 2 ? lower : upper, k) *
                                      b.at(k, block.column(block.left + j / 4 * 8 + LANE % 4 * 2 + j % 2));
    }
}

template <int M, int N, int K> FUNCTION void multiply(real *c, int down, Factor a, Factor b) {
    using Block = Blocks<M, N>;
    ROLLED for (int turn = 0; turn < Block::TURNS; turn++) {
        const Block block(turn);
        if (!block.exists) break;
        real sums[Block::WIDTH][4] = {};
        multiply_block<K>(sums, block, a, b, 0);
        block.store(c, down, sums);
    }
}

template <int M, int N> using ProductSums = wide[Blocks<M, N>::TURNS][Blocks<M, N>::WIDTH][4];

template <int M, int N, int K> FUNCTION void add_product(ProductSums<M, N> &sums, Factor a, Factor b, int from) {
    using Block = Blocks<M, N>;
#pragma unroll Block::UNROLLED_TURNS
    for (int turn = 0; turn < Block::TURNS; turn++) {
        const Block block(turn);
        if (!block.exists) break;
        if constexpr (sizeof(real) == sizeof(wide)) {
            if (from) multiply_block<K>(sums[turn], block, a, b, from);
            else multiply_block<K>(sums[turn], block, a, b, 0);  // The usual case, which needs no tests.
        } else {
            real terms[Block::WIDTH][4] = {};
            multiply_block<K>(terms, block, a, b, from);
            UNROLLED for (int j = 0; j < Block::WIDTH * 4; j++) sums[turn][j / 4][j % 4] += terms[j / 4][j % 4];
        }
    }
}

template <int M, int N, typename Place> FUNCTION void store_sums(Place *c, const ProductSums<M, N> &sums) {
    using Block = Blocks<M, N>;
#pragma unroll Block::UNROLLED_TURNS
    for (int turn = 0; turn < Block::TURNS; turn++)
        if (const Block block(turn); block.exists) block.store(c, N, sums[turn]);
}

#define MULTIPLY(c, c_down, a, a_down, a_across, b, b_down, b_across, M, N, K) \
    multiply<M, N, K>(c, c_down, {a, a_down, a_across}, {b, b_down, b_across})
#define PRODUCT_SUMS(sums, M, N) ProductSums<M, N> sums = {}
#define ADD_PRODUCT(sums, a, a_down, a_across, b, b_down, b_across, M, N, K, from) \
    add_product<M, N, K>(sums, {a, a_down, a_across}, {b, b_down, b_across}, from)
#define STORE_SUMS(c, sums, M, N) store_sums<M, N>(c, sums)

#else

// A lane owns every LANES-th element of the result. An OpenCL function would fix its pointers' address spaces.
#define FOR_ELEMENTS(M, N) ROLLED for (int turn = 0, place = LANE; place < (M) * (N); turn++, place += LANES)
#define DOT(total, a, a_down, a_across, b, b_down, b_across, N, K, from) \
    wide total = 0; \
    OVERLAPPED for (int k = from; k < (K); k++) \
        total += (a)[place / (N) * (a_down) + k * (a_across)] * (b)[k * (b_down) + place % (N) * (b_across)]

#define MULTIPLY(c, c_down, a, a_down, a_across, b, b_down, b_across, M, N, K) \
    FOR_ELEMENTS(M, N) { \
        DOT(total, a, a_down, a_across, b, b_down, b_across, N, K, 0); \
        (c)[place / (N) * (c_down) + place % (N)] = total; \
    }
#define PRODUCT_SUMS(sums, M, N) \
    wide sums[((M) * (N) + LANES - 1) / LANES]; \
    FOR_ELEMENTS(M, N) sums[turn] = 0
#define ADD_PRODUCT(sums, a, a_down, a_across, b, b_down, b_across, M, N, K, from) \
    FOR_ELEMENTS(M, N) { \
        DOT(total, a, a_down, a_across, b, b_down, b_across, N, K, from); \
        sums[turn] += total; \
    }
#define STORE_SUMS(c, sums, M, N) FOR_ELEMENTS(M, N) (c)[place] = sums[turn]

#endif

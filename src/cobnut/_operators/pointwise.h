// Computes one result for each element. The headers before this one define `element(FLAGS, option, operands...)`.
// Where they can do better with many elements at once, they bring a kernel with the same parameters.
#if OPERANDS == 2
#define READ_ALL(i) READ(0, i), READ(1, i)
#elif OPERANDS == 3
#define READ_ALL(i) READ(0, i), READ(1, i), READ(2, i)
#endif

#ifndef HAS_OWN_KERNEL
KERNEL(run, FLAG_PARAMETERS, i64 count, i64 option, GLOBAL RESULT *restrict out, OPERAND_PARAMETERS) {
    for (i64 first = WORKER * TILE; first < count; first += WORKERS * TILE)
        for (i64 i = first + LANE; i < first + TILE && i < count; i += LANES)
            out[i] = TO(RESULT, (real)element(FLAGS, (int)option, READ_ALL(i)));
}
#endif

// Reports operand 1 wherever operand 0 is false.
KERNEL(run, FLAG_PARAMETERS, i64 count, OPERAND_PARAMETERS) {
    for (i64 i = WORKER * LANES + LANE; i < count; i += WORKERS * LANES)
        if (!READ(0, i)) raise_flag(FLAGS, 0, READ(1, i));
}

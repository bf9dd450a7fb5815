// A kernel's side of flags.py. Lanes may race to report; any one of their values serves.
#define FLAG_PARAMETERS GLOBAL wide *board, i64 first_row
#define FLAGS board, first_row

// Reports `value` under the kernel's message number `message`, and returns the NaN that stands for the result.
FUNCTION real raise_flag(FLAG_PARAMETERS, int message, wide value) {
    board[2 * (first_row + message) + 1] = value;
    board[2 * (first_row + message)] = 1;
    board[0] = 1;
    return NAN;
}

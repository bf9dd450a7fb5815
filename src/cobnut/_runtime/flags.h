// The kernel's side of flags.py. Lanes may race to report an error, and it does not matter whose value is kept.
#define FLAG_PARAMETERS GLOBAL wide *flag_table, i64 first_row
#define FLAGS flag_table, first_row

// Reports `value` under the kernel's message number `message`, and returns the NaN that stands for the result.
FUNCTION real raise_flag(FLAG_PARAMETERS, int message, wide value) {
    flag_table[2 * (first_row + message) + 1] = value;
    flag_table[2 * (first_row + message)] = 1;
    flag_table[0] = 1;
    return NAN;
}

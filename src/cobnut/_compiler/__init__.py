"""A torch function in, C source out: trace, lower, schedule, emit. Knows no statistics."""

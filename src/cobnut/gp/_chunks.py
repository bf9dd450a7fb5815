"""Cuts a job into pieces whose temporaries are small."""

_ELEMENTS = 2**22


def chunks(count: int, elements_each: int) -> list[slice]:
    """At least one slice, and together they cover `range(count)`."""
    step = max(1, _ELEMENTS // max(1, elements_each))
    return [slice(start, start + step) for start in range(0, max(1, count), step)]

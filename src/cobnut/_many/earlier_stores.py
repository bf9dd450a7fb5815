"""Stores that record no `capacities`, whose data sets were padded by an earlier rule.

The rule decides which data sets share a launch, and where a recorded quantity lies among the stored values. So such a
store goes on under the rule that began it.
"""

import itertools
import math
from collections.abc import Collection

import numpy as np

from cobnut._many.padding import PaddingRule, length_class
from cobnut._many.row_count import Lengths


def _first_prime(rows: int, taken: Collection[int]) -> int | None:
    candidates = itertools.count(length_class(rows) + 1)
    prime = next(n for n in candidates if all(n % factor for factor in range(2, math.isqrt(n) + 1)))
    return None if prime in taken else prime


def _lengths(counts: np.ndarray, capacity: int) -> Lengths:
    """Broadcasting asks whether an extent is 1, and a data set of one row did not drop out for that."""
    return Lengths(np.maximum(counts, 2), capacity)


EARLIER_RULES = (PaddingRule(_first_prime, _lengths), None)
"""None stands for no padding, which a model got if it took the number of rows out of a shape for any purpose."""

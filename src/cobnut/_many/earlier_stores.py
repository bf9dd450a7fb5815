"""Stores that record no `capacities`, whose data sets were padded by an earlier rule.

The rule decides which data sets share a launch, and where a recorded quantity lies among the stored values. So such a
store goes on under the rule that began it.
"""

import itertools
import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from cobnut._inference.run.options import Options
from cobnut._inference.run.resuming import has_model
from cobnut._many.data_sets import DataSets
from cobnut._many.groups import Grouping
from cobnut._many.identity import models_identity
from cobnut._many.padding import PaddingRule, length_class
from cobnut._many.row_count import Lengths


def _first_prime(rows: int, taken: Collection[int]) -> int | None:
    candidates = itertools.count(length_class(rows) + 1)
    prime = next(n for n in candidates if all(n % factor for factor in range(2, math.isqrt(n) + 1)))
    return None if prime in taken else prime


def _lengths(counts: np.ndarray, capacity: int) -> Lengths:
    """Broadcasting asks whether an extent is 1, and a data set of one row did not drop out for that."""
    return Lengths(np.maximum(counts, 2), capacity)


def grouped_as_before(
    grouped: Callable[[PaddingRule | None], Grouping], sets: DataSets, options: Options, earlier: dict[str, Any] | None
) -> Grouping | None:
    """None unless `earlier` describes such a store. If no grouping has its model, the store will refuse the call."""
    if not earlier or "by" not in earlier or "capacities" in earlier:
        return None
    found = []
    # A model was not padded at all if it took the number of rows out of a shape, even to compare it or hand it back.
    for rule in (PaddingRule(_first_prime, _lengths), None):
        identity = models_identity(grouping := grouped(rule))
        if has_model(earlier, identity, options):
            # Where each group has one length, both rules give the same groups. Padding then shows in the constants.
            agreement = _share_in(identity["constants"], earlier["model"]["constants"])
            if agreement == 1 or any(np.ptp(sets.counts[group.members]) for group in grouping.groups):
                return grouping
            found.append((agreement, grouping))
    return max(found, key=lambda each: each[0])[1] if found else grouping


def _share_in(constants: list[list[float]], stored: list[list[float]]) -> float:
    """The share of the constants whose `rough_sums` are among those stored, to five digits."""
    ours, theirs = ([f"{scale:.5g}" for _, scale in each] for each in (constants, stored))
    return float(np.isin(ours, theirs).mean()) if ours else 1.0

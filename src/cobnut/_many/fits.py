"""What `cn.sample_many` returns."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from cobnut._data.data_values import brief
from cobnut._data.label_matching import find_labels
from cobnut._many.batch import Batch
from cobnut._results import Fit
from cobnut._results.diagnostics.measures import SUMMARY


class Fits(Mapping[Any, Fit]):
    """A `Fit` for each label whose data could be fitted.

    Attributes:
        failures: the error's message, by label, for the others.
        problems: a word for each kind of trouble, by label, for the fits that have warnings.
        seed: the seed that repeats the call.
        timings: seconds by phase, for all the fits together.
    """

    def __init__(
        self,
        by: str,
        labels: Sequence[Any],
        batches: Sequence[Batch],
        failures: Mapping[int, str],
        seed: int,
        timings: dict[str, float],
    ) -> None:
        places = {number: (batch, place) for batch in batches for place, number in enumerate(batch.members)}
        self._by, self._labels, self.seed, self.timings = by, labels, seed, timings
        self._places = {labels[number]: places[number] for number in sorted(places.keys() - failures.keys())}
        self._fits: dict[Any, Fit | None] = dict.fromkeys(self._places)  # Each is made when it is first asked for.
        self._unpickled_summary: pd.DataFrame | None = None
        self.failures = {labels[number]: failures[number] for number in sorted(failures)}
        self.problems = {
            label: words for label, (batch, place) in self._places.items() if (words := batch.problems[place])
        }

    def __getitem__(self, label: Any) -> Fit:
        label = self._own(label)
        if label in self.failures:
            raise KeyError(f"The data of {label!r} could not be fitted: {self.failures[label]}")
        if label not in self._fits:
            raise KeyError(f"{self._by} has no label {label!r}; it has {brief(list(self._labels))}.")
        if (fit := self._fits[label]) is None:
            batch, place = self._places[label]
            fit = self._fits[label] = batch.fit(place, self.timings)
        return fit

    def __contains__(self, label: object) -> bool:
        return self._own(label) in self._fits

    def _own(self, label: Any) -> Any:
        """The label as the data spell it, which may differ for a date."""
        if label in self._fits or (number := find_labels([label], list(self._labels))[0]) is None:
            return label
        return self._labels[number]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._fits)

    def __len__(self) -> int:
        return len(self._fits)

    def summary(self) -> pd.DataFrame:
        """`Fit.summary` for every label, with a column of `problems`. A failure has one row, with its message."""
        if self._unpickled_summary is not None:
            return self._unpickled_summary.copy()
        labels, elements, tables, problems = [], [], [], []
        for label in self._labels:
            names, table = [""], np.full((1, len(SUMMARY)), np.nan)
            if label in self._places:
                batch, place = self._places[label]
                names, table = batch.rows(place)
            labels += [label] * len(names)
            elements += names
            tables.append(table)
            problems += [self.failures.get(label) or self.problems.get(label, "")] * len(names)
        levels = [pd.Index(labels, dtype=object, name=self._by), pd.Index(elements, dtype=object, name="element")]
        frame = pd.DataFrame(np.concatenate(tables), pd.MultiIndex.from_arrays(levels), list(SUMMARY))
        return frame.assign(problems=np.array(problems, dtype=object))

    def __repr__(self) -> str:
        return (
            f"<{len(self):,} fits by {self._by!r}; {len(self.problems):,} with warnings; {len(self.failures):,} failed>"
        )

    def __getstate__(self) -> dict[str, Any]:
        # A batch holds the model's function and its trace, which may not pickle. So what it would give is made now.
        return vars(self) | {"_places": {}, "_fits": dict(self), "_unpickled_summary": self.summary()}

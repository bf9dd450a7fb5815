"""The digests notice a change to the code or to a draw, and nothing else."""

import torch

from tests import digests
from tests.results.builders import make_fit

SOURCE = "const real v1 = x[i] * 0.5;  // Half.\nsum += v1;"


def test_a_source_is_known_by_its_tokens():
    def are_alike(other, ignore_names):
        return digests.of_source(SOURCE, ignore_names) == digests.of_source(other, ignore_names)

    assert are_alike("const real v1=x[i]*0.5; sum += v1;", False)
    assert not are_alike(SOURCE.replace("v1", "half"), False) and are_alike(SOURCE.replace("v1", "half"), True)
    for other in SOURCE.replace("0.5", "0.6"), SOURCE.replace("+= v1", "+= x"), SOURCE.replace("*", "/"):
        assert not are_alike(other, True)


def test_a_fit_is_known_to_the_last_bit():
    x = torch.ones(2, 5, dtype=torch.float64)
    other = x.clone()
    other[1, 4] = other[1, 4].nextafter(other[1, 4] + 1)
    first, same, changed = (digests.of_fits(make_fit({"x": each})) for each in (x, x.clone(), other))
    assert first == same != changed


def test_each_engine_gives_a_source_for_each_of_its_targets():
    found = {(kernel, target): source for kernel, target, source in digests.sources(digests.correlated, None)}
    assert len(set(found.values())) == len(found) == 10

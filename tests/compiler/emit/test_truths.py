"""Conditions on the data share words of a table, a bit each."""

import pytest
import torch

from tests.compiler.checks import assert_matches_eager


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_more_than_a_word_holds(device, dtype):
    def function(x, codes):
        return sum(torch.where(codes % (k + 2) == k // 3, x * (k + 1), x * x) for k in range(34))

    data, tolerance = {"codes": torch.arange(70) * 7}, 1e-10 if dtype == torch.float64 else 1e-5
    assert_matches_eager(function, [(70,)], device, data=data, dtype=dtype, tolerance=tolerance)

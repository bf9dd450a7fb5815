"""A loop in which NVRTC 12.6 to 13.1, left to themselves, send every fourth store to a wrong address."""

import pytest
import torch

from cobnut._runtime import open_target, parse_device, prelude
from tests.devices import needs_cuda, needs_opencl

ROW, COUNT = 16_000, 896
KERNEL = f"""
KERNEL(run, i64 rows, GLOBAL real *memory) {{
    for (i64 task = WORKER; task < rows; task += WORKERS) {{
        GLOBAL real *own = memory + task % rows * {ROW};
        FOR_LANES_UNROLLED(i, {COUNT}) own[i + 7472] = exp(own[i + 6456] * own[i + 1872] + own[i + 2776]);
    }}
}}"""


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=needs_cuda), pytest.param("opencl", marks=needs_opencl)])
def test_an_unrolled_loop_stores_where_it_should(device):
    target = open_target(parse_device(device))
    expected = torch.rand(3, ROW, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    memory = target.upload(expected.clone())
    target.load(prelude(target.dialect, torch.float64, 32) + KERNEL, "run", 32)(2, 3, memory)
    result, a, b, c = (expected[:, start : start + COUNT] for start in (7472, 6456, 1872, 2776))
    result.copy_((a * b + c).exp())
    torch.testing.assert_close(target.download(memory).cpu(), expected)

import pytest
import torch
from scipy import stats

from cobnut._runtime import kernel_source
from tests.kernels import run_elementwise
from tests.random import philox_twin
from tests.statistics import assert_distributed

HEADER = kernel_source("cobnut.random", "philox.h")

# Counter, key and output, as published with Random123 (Salmon and others, 2011).
KNOWN = [
    ((0, 0, 0, 0), (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
    ((0xFFFFFFFF,) * 4, (0xFFFFFFFF,) * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
    (
        (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
        (0xA4093822, 0x299F31D0),
        (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
    ),
]


def test_known_answers(device):
    body = """const i64 *row = in + 6 * i;
        const Bits bits = philox((u64)row[5] << 32 | row[4], row[0], row[1], row[2], row[3]);
        out[4 * i] = bits.x, out[4 * i + 1] = bits.y, out[4 * i + 2] = bits.z, out[4 * i + 3] = bits.w;"""
    inputs = torch.tensor([counter + key for counter, key, _ in KNOWN])
    assert run_elementwise(device, body, inputs, torch.zeros(3, 4, dtype=torch.int64), HEADER).tolist() == [
        list(case[2]) for case in KNOWN
    ]
    assert all(philox_twin.philox(key[1] << 32 | key[0], counter) == output for counter, key, output in KNOWN)


def test_uniforms_avoid_both_ends(device):
    words = torch.tensor([0, 0xFFFFFFFF])
    got = run_elementwise(device, "out[i] = uniform(in[i], in[i]);", words, torch.zeros(2, dtype=torch.float64), HEADER)
    assert got.tolist() == [2**-53, 1 - 2**-53]


def test_normals(device):
    count = 200_000
    got = run_elementwise(
        device,
        "out[i] = normal(7, in[i], 1, 2, 3);",
        torch.arange(count),
        torch.zeros(count, dtype=torch.float64),
        HEADER,
    )
    assert got[:50].tolist() == pytest.approx(
        [philox_twin.normal(*philox_twin.philox(7, (i, 1, 2, 3))) for i in range(50)], abs=1e-13
    )
    assert_distributed(got, stats.norm.cdf)
    with pytest.raises(AssertionError, match="wrong distribution"):
        assert_distributed(1.05 * got, stats.norm.cdf)

"""Whole teams of lanes, on whichever OpenCL device is first."""

import numpy as np
import pytest
import torch

import cobnut as cn
from cobnut import distributions as D
from cobnut._runtime import opencl
from tests.devices import needs_opencl
from tests.everything import DATA, everything
from tests.statistics import assert_mean

pytestmark = [needs_opencl, pytest.mark.filterwarnings("ignore::UserWarning")]


def blocks(m):
    m.param("a", D.Normal(1, 2), shape=(2, 3))
    m.param("none", shape=0)
    m.param("b", D.Gamma(3, 1), shape=100)
    m.param("c", D.Normal(-1, 1))


def points(density, *batch):
    return torch.randn(*batch, density.dim, dtype=density.dtype, generator=torch.Generator().manual_seed(1)) / 2


class Card:
    """The real device, with other limits."""

    def __init__(self, real, **limits):
        vars(self).update(limits, _real=real)

    def __getattr__(self, name):
        return getattr(self._real, name)


@pytest.fixture
def limit(monkeypatch):
    def apply(**limits):
        monkeypatch.setattr(opencl, "_card", lambda number, real=opencl._card: Card(real(number), **limits))

    return apply


@pytest.mark.slow
@pytest.mark.parametrize("most_lanes", [8, 256])
def test_the_density_is_the_hosts(most_lanes, limit):
    limit(max_work_group_size=most_lanes, max_compute_units=10**4)
    density, twin = (cn.compile(everything, DATA, device=name, engine="fused") for name in ("opencl", "cpu"))
    q = points(density, 2, 3)
    assert f"#define LANES {most_lanes}\n" in density.source
    torch.testing.assert_close(density.log_density_and_gradient(q), twin.log_density_and_gradient(q))


def test_parameters_and_gradient_stay_on_the_device_in_sub_buffers():
    import pyopencl as cl
    import pyopencl.array

    density = cn.compile(blocks, device="opencl")
    layout, q = density.layout, points(density, 4)
    assert layout.align == density.queue.device.mem_base_addr_align // 8
    buffer = pyopencl.array.to_device(density.queue, layout.pack(q).numpy())
    value, gradient = density.log_density_and_gradient(buffer)
    expected = cn.compile(blocks, device="cpu").log_density_and_gradient(q)
    np.testing.assert_allclose(value.get(), expected[0])
    np.testing.assert_allclose(gradient.get(), layout.pack(expected[1]))

    one = pyopencl.array.to_device(density.queue, layout.pack(q[0]).numpy())
    views = layout.views(one)
    assert views["a"].shape == (2, 3) and views["b"].data.get_info(cl.mem_info.OFFSET) == layout.offsets["b"]
    views["c"].set(np.array(2.0))
    assert layout.views(density.log_density_and_gradient(one)[1])["c"].get() == -3

    with pytest.raises(ValueError, match=r"shape \(4, 107\).*layout.pack"):
        density.log_density_and_gradient(pyopencl.array.to_device(density.queue, q.numpy()))


def test_constrain_and_unconstrain():
    density = cn.compile(blocks, device="opencl")
    q = points(density, 3)
    torch.testing.assert_close(density.unconstrain(density.constrain(q)), q)
    assert density.log_density_and_gradient(q[:0])[1].shape == (0, 107)


@pytest.mark.parametrize("self_caching", [False, True])
def test_a_binary_is_kept_unless_the_platform_keeps_its_own(self_caching, monkeypatch, tmp_path):
    target = opencl.OpenCL(0)
    monkeypatch.setenv("COBNUT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(opencl, "_SELF_CACHING_PLATFORMS", [target.queue.device.platform.name] if self_caching else [])
    monkeypatch.setattr(opencl, "_program", opencl._program.__wrapped__)  # Each load is as in a new process.
    for value in (7, 8):
        out = target.allocate((1,), torch.int64)
        target.load("__kernel void put(long value, __global long *out) { *out = value; }", "put", 1)(1, value, out)
        assert target.download(out).item() == value
        assert len(list(tmp_path.iterdir())) == (0 if self_caching else 1)


def check_sampling(**options):
    fit = cn.sample(blocks, chains=30, warmup=100, draws=100, seed=1, device="opencl", **options)
    assert fit.device == "opencl:0" and fit.engine == "fused" and fit["a"].device.type == "cpu"
    assert_mean(fit["b"].mean(-1), 3, largest_error=0.01)
    assert_mean((fit["a"] - 1).square().mean((-1, -2)), 4, largest_error=0.1)
    return fit


@pytest.mark.slow
def test_a_device_with_little_local_memory_and_small_groups(limit):
    limit(local_mem_size=1024, max_work_group_size=24)
    assert check_sampling().choices["team"].startswith("16 lanes")


@pytest.mark.slow
def test_a_device_without_float64(limit):
    limit(double_fp_config=0)
    for call in (cn.sample, cn.compile):
        with pytest.raises(ValueError, match=r"'opencl:0' has no float64.*dtype=torch.float32"):
            call(blocks, device="opencl")
    assert check_sampling(dtype=torch.float32)["a"].dtype == torch.float32
    with pytest.raises(ValueError, match="draws=20,000,000 is too many"):
        cn.sample(blocks, device="opencl", dtype=torch.float32, draws=20_000_000, thin=10**6)


def test_an_array_beyond_the_devices_largest(limit):
    limit(max_mem_alloc_size=2**20)
    with pytest.raises(MemoryError, match="opencl:0 allows"):
        cn.sample(blocks, device="opencl")


@pytest.mark.parametrize("part", [np.s_[:], np.s_[:, 1:3], np.s_[2:, 3:], np.s_[:1, 2:], np.s_[3:], np.s_[:, :0]])
def test_a_slice_moves_by_itself(part):
    target, expected = opencl.OpenCL(0), torch.arange(60.0).view(5, 4, 3)
    array = target.upload(expected)
    assert torch.equal(target.download(array[part]), expected[part])
    expected[part] = new = torch.tensor([-1.0, -2.0, -3.0])
    target.overwrite(array[part], new)
    assert torch.equal(target.download(array), expected)


def test_what_opencl_cannot_do():
    with pytest.raises(ValueError, match="engine='batched' needs PyTorch"):
        cn.sample(blocks, device="opencl", engine="batched")
    with pytest.raises(ValueError, match="the operation 'sort'"):
        cn.sample(lambda m: m.add(m.param("x", shape=99).sort().values[0]), device="opencl")
    with pytest.raises(ValueError, match=r"'opencl:99' is not available.*'opencl:0'"):
        cn.sample(blocks, device="opencl:99")


@pytest.mark.slow_except("options0")
@pytest.mark.parametrize("options", [{}, {"thin": 3}, {"keep": "none"}, {"chains": 1, "warmup": 0}])
def test_draws_that_leave_in_several_parts_are_the_same(options, monkeypatch):
    options = {"chains": 3, "warmup": 40, "draws": 50, "seed": 1, "device": "opencl"} | options
    whole = cn.sample(blocks, **options)
    for size in (1, 1200, 20_000):
        monkeypatch.setattr("cobnut._runtime.async_download._STAGE_BYTES", size)
        monkeypatch.setattr("cobnut._runtime.async_download._PIECE_BYTES", size // 3)
        parts = cn.sample(blocks, **options)
        torch.testing.assert_close({**parts, **parts.stats}, {**whole, **whole.stats}, rtol=0, atol=0)

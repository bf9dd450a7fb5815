"""Every kind of kernel compiles for CUDA and as OpenCL C. Neither needs a device."""

import functools
import shutil
import subprocess
from unittest import mock

import pytest
import torch

import cobnut as cn
from cobnut import distributions as D
from cobnut._density.batches import BatchFunction
from cobnut._density.rows import RowKernel
from cobnut._density.traced import TracedModel
from cobnut._inference.engines import batched
from cobnut._inference.engines.fused import FusedEngine, sampler_program
from cobnut._inference.engines.settings import Settings
from cobnut._inference.nuts.sampler import Nuts
from cobnut._inference.nuts.settings import NutsSettings
from cobnut._inference.warmup.metric_choice import plan_metric
from cobnut._many.data_sets import DataSets
from cobnut._many.engine import ManyEngine
from cobnut._many.groups import into_groups
from cobnut._many.sample_many import _checked
from cobnut._operators import checks, strided
from cobnut._runtime import kernel_source, open_target, prelude
from cobnut._runtime.cuda import Cuda, _compile, compile_cubin
from cobnut._runtime.opencl import OpenCL
from cobnut._special.tails import log_beta_tail, log_gamma_tail
from cobnut._support.torch_internals import no_distribution_checks
from cobnut.distributions._discrete.saddle_point import poisson_mass
from cobnut.linalg import _blocked_sweep as sweep
from cobnut.linalg import _kernels as linalg
from tests.everything import CROSSED, DATA, crossed, everything, layers, loops
from tests.recorder import Recorder

SETTINGS = Settings(chains=4, warmup=100, draws=10, seed=1)
# What the tensor operations use and OpenCL's header lacks, since torch cannot run them there.
FOR_OPERATIONS = """
#define SIMD_LOOP
#define SIMD_WIDTH 1
typedef real Simd;
#define quick_log log
#define quick_exp exp
#define quick_cospi cospi
#define quick_sqrt sqrt
#define quick_rsqrt rsqrt
#define quick_reciprocal(x) (1 / (x))
#define bits_of_float as_uint
#define float_of_bits as_float
float float_of_half(ushort bits);
ushort half_of_float(float x);
typedef ushort Place;
int team_append(SHARED Place *queue, int length, int item, int wants);
"""


def nuts(traced, metric):
    return Nuts(traced, NutsSettings(), plan_metric(metric, traced.dim, 1, 0))


@functools.cache
def fused_sources(dtype, metric, shared_bytes):
    traced, target = TracedModel(everything, DATA, dtype), Recorder(shared_bytes)
    target.multiprocessors = 1  # With one each, the chains would get a launch's shared memory, which OpenCL lacks.
    FusedEngine(traced, target, SETTINGS, nuts(traced, metric), list(traced.shapes))
    RowKernel(traced, traced.log_density, target)
    return target.sources


@functools.cache
def loop_sources():
    traced, target = TracedModel(loops, DATA, torch.float32), Recorder(0)
    RowKernel(traced, traced.log_density, target)
    return target.sources


@functools.cache
def many_sources():
    """Two lengths, so that the sizes come from tables. Then padded rows, whose loop ends at each fit's own count."""
    target, rows = Recorder(40 * 2**10), {name: torch.cat([each, each[:650]]) for name, each in DATA.items()}
    sets = DataSets(everything, rows | {"shop": [0] * 700 + [1] * 650}, "shop", torch.float32)
    groups = into_groups(sets, lambda traced: sampler_program(traced, ["shape"], target), _checked({})).groups
    ManyEngine(groups, [1, 2], 1, target, SETTINGS, NutsSettings(), ["shape"])
    assert all("indices[-1]" in source for source in target.sources)

    def robust(m, y):
        m.observe("y", D.StudentT(4, m.param("a"), 1), y)

    sets = DataSets(robust, {"shop": [0] * 9 + [1] * 70, "y": torch.linspace(0, 1, 79)}, "shop", torch.float32)
    groups = into_groups(sets, lambda traced: sampler_program(traced, ["a"], target), _checked({})).groups
    ManyEngine(groups, [1, 2], 1, target, SETTINGS, NutsSettings(), ["a"])
    assert any("(i0, indices[0]," in source for source in target.sources)
    return target.sources


@functools.cache
def batched_sources(size):
    def model(m):
        m.add(m.param("x", shape=size).sin().sum() ** 2 + m.param("dropped").cos())

    traced, target = TracedModel(model, None, torch.float64), Recorder(0)
    with mock.patch.object(batched, "capture", lambda *arguments: None):
        batched.BatchedEngine(traced, target, SETTINGS, nuts(traced, "low_rank"), ["x"])
    return target.sources


@functools.cache
def stage_sources():
    traced, target = TracedModel(crossed, CROSSED, torch.float32), Recorder(0)
    BatchFunction(traced, traced.log_density, target, rows=4)
    return target.sources


@functools.cache
def layer_sources(dtype):
    traced, target = TracedModel(layers, DATA, dtype), Recorder(0)
    RowKernel(traced, traced.log_density, target)
    return target.sources


@functools.cache
def operation_sources(dtype):
    """The kernels that the tensor operations ask for, forward and backward. None of them is run."""
    found = set()

    def record(kernel, variant, device):
        found.add(kernel.source(variant, Cuda.dialect, 32))
        return open_target(device), lambda *arguments: None

    x, R = torch.ones(3, 600, dtype=dtype, requires_grad=True), cn.random
    with mock.patch.object(strided, "_loaded", record), no_distribution_checks():
        factors = R.lkj_cholesky(3, x)
        results = [R.gamma(x), R.beta(x, x), R.dirichlet(x), R.dirichlet(x[:, :5]), D.Gamma(x, x).rsample()]
        results += [D.LKJCholesky(3, x).log_prob(factors), log_gamma_tail(x, x, True), log_beta_tail(x, x, x, True)]
        results += [cn.losses.gaussian_nll_loss(x, x[0], 2.0, reduction=each) for each in ("mean", "none")]
        sum(each.sum() for each in results).backward()
        R.poisson(x), R.binomial(x, x), R.gamma_grad(x, x), R.beta_grad(x, x, x), poisson_mass(x, x, x[0], x)
        checks.KERNEL.launch(torch.float64, torch.float64, (x > 0, x), 1)
    return found


def inverse_sources():
    kinds = [("diagonal", 1), *((name, linalg.BLOCK) for name in linalg.HEADERS)]
    for dtype in (torch.float32, torch.float64):
        yield from (linalg.source(name, block, dtype, Cuda.dialect, linalg.GPU_LANES) for name, block in kinds)
    for n, name in [(30, "sweep_block"), (200, "sweep_block"), (200, "mirror")]:
        record = sweep.Record.in_blocks(n, torch.float64)
        yield sweep.source(record, torch.float64, Cuda.dialect, sweep.gpu_lanes(record, name), name)


every_kind = pytest.mark.parametrize(
    "sources",
    [
        pytest.param(lambda: fused_sources(torch.float64, "dense", 40 * 2**10), id="fused-float64"),
        pytest.param(lambda: fused_sources(torch.float32, "low_rank", 0), id="fused-float32"),
        pytest.param(loop_sources, id="loops"),
        pytest.param(many_sources, id="many"),
        pytest.param(lambda: batched_sources(400), id="batched"),
        pytest.param(lambda: layer_sources(torch.float32), id="layers"),
        pytest.param(stage_sources, id="stages"),
        pytest.param(lambda: operation_sources(torch.float64), id="operations-float64"),
        pytest.param(lambda: operation_sources(torch.float16), id="operations-float16"),
        pytest.param(inverse_sources, id="inverses"),
    ],
)


@pytest.mark.slow_except("fused-float32", "batched", "inverses")
@every_kind
def test_nvrtc_compiles_every_kernel(sources):
    """Unoptimised, which is seven times as quick."""
    pytest.importorskip("cuda.core")
    for source in sources():
        assert _compile(source, ("-arch=sm_90", "-std=c++17", "-Ofc=max")).startswith(b"\x7fELF")


@pytest.mark.slow
def test_nvrtc_optimises_the_sampler_with_every_operation():
    pytest.importorskip("cuda.core")
    sampler = max(fused_sources(torch.float64, "dense", 40 * 2**10), key=len)
    assert compile_cubin(sampler, "sm_90").startswith(b"\x7fELF")


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_90"])
def test_nvrtc_compiles_tiles_with_each_kind_of_tensor_core(architecture):
    pytest.importorskip("cuda.core")
    traced, target = TracedModel(layers, DATA, torch.float64), Recorder(0)
    BatchFunction(traced, traced.log_density, target)
    (source,) = (each for each in target.sources if "#define LANES 256" in each)
    assert "LAUNCH_SHARED_ARRAY(real, tile)" in source
    assert _compile(source, (f"-arch={architecture}", "-std=c++17", "-Ofc=max")).startswith(b"\x7fELF")


def test_nvrtc_says_what_it_refused():
    pytest.importorskip("cuda.core")
    with pytest.raises(RuntimeError, match=r'(?s)NVRTC_ERROR_COMPILATION.*"missing" is undefined'):
        compile_cubin("__global__ void run() { missing(); }", "sm_90")


@pytest.mark.slow
@pytest.mark.parametrize("size, kind", [(2000, "BLOCKS 8\n#define IS_CLUSTER 1"), (100_000, "BLOCKS 32")])
def test_nvrtc_compiles_a_team_of_many_blocks(size, kind):
    pytest.importorskip("cuda.core")
    sources = batched_sources(size)
    assert any(kind in source for source in sources)
    assert all(compile_cubin(source, "sm_90").startswith(b"\x7fELF") for source in sources)


@pytest.mark.slow
def test_nvrtc_compiles_a_team_that_keeps_some_vectors_in_the_launchs_shared_memory():
    pytest.importorskip("cuda.core")
    traced, target = TracedModel(lambda m: m.param("x", D.Normal(0, 1), shape=7000), None, torch.float64), Recorder()
    FusedEngine(traced, target, SETTINGS, nuts(traced, "diagonal"), ["x"])
    (source,) = target.sources
    assert "#define SHARED_VECTORS 3\n" in source
    assert _compile(source, ("-arch=sm_90", "-std=c++17", "-Ofc=max")).startswith(b"\x7fELF")


BROADCAST = """
FUNCTION real broadcast(SHARED real *restrict cell, real value) {
    if (LANE == 0) *cell = value;
    TEAM_BARRIER();
    return *cell;
}
KERNEL(run, GLOBAL real *values) {
    SHARED_ARRAY(real, cells, LANES);
    cells[LANE] = 0;
    TEAM_BARRIER();
    values[LANE] = broadcast(cells + 1, values[LANE]);
}
"""


def loads_after_the_last_barrier(source):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel", 0, [], [])
    nvrtc.nvrtcCompileProgram(program, 1, [b"-arch=compute_90"])
    ptx = bytes(nvrtc.nvrtcGetPTXSize(program)[1])
    nvrtc.nvrtcGetPTX(program, ptx)
    return ptx.index(b"ld.shared") > ptx.rindex(b"bar.")


@pytest.mark.parametrize("lanes", [32, 256])
def test_what_one_lane_stores_is_loaded_after_the_barrier(lanes):
    start = prelude(Cuda.dialect, torch.float32, lanes)
    assert loads_after_the_last_barrier(start + BROADCAST)
    assert not loads_after_the_last_barrier(start + BROADCAST.replace("restrict", "__restrict__"))


@pytest.mark.slow_except("batched", "inverses")
@pytest.mark.skipif(not shutil.which("clang"), reason="no clang to read OpenCL C")
@every_kind
def test_every_kernel_is_opencl_c(sources):
    command = ["clang", "-x", "cl", "-cl-std=CL1.2", "-Xclang", "-finclude-default-header", "-fsyntax-only", "-w", "-"]
    for source in sources():
        header = kernel_source("cobnut._runtime", *OpenCL.dialect) + FOR_OPERATIONS
        opencl = source.replace(kernel_source("cobnut._runtime", *Cuda.dialect), header)
        result = subprocess.run(command, input=opencl, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[:3000]


def test_the_source_can_be_printed(device):
    source = cn.compile(lambda m: m.param("x", D.Gamma(3, 1)), device=device, engine="fused").source
    assert "wide compute(" in source and "exp(" in source

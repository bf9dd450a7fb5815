"""Every kind of kernel compiles for CUDA and as OpenCL C. Neither needs a device."""

import math
import shutil
import subprocess
from unittest import mock

import pytest
import torch

import cobnut as cn
from cobnut import distributions as D
from cobnut.compiler.torch_internals import no_distribution_checks
from cobnut.distributions._saddle_point import poisson_mass
from cobnut.inference.fused import Plan, sampler_program
from cobnut.linalg import _kernels as linalg
from cobnut.model.rows import row_source
from cobnut.model.traced import TracedModel
from cobnut.operators import checks, strided
from cobnut.runtime import kernel_source, open_target, prelude
from cobnut.runtime.cuda import Cuda, compile_cubin
from cobnut.special._tails import log_beta_tail, log_gamma_tail

OPENCL = """
typedef REAL real; typedef double wide; typedef uint u32; typedef ulong u64; typedef long i64;
#define KERNEL(name, ...) __kernel void name(__VA_ARGS__)
#define FUNCTION static inline
#define OUTLINED_FUNCTION static
#define GLOBAL __global
#define SHARED __local
#define SHARED_ARRAY(type, name, size) __local type name[size]
#define WORKER get_group_id(0)
#define WORKERS get_num_groups(0)
#define LANE ((int)get_local_id(0))
#define FOR_LANES(i, n, ...) for (int i = LANE; i < (n); i += LANES)
#define FOR_LANES_UNROLLED FOR_LANES
#define SHORT_LOOP
#define TEAM_BARRIER() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
enum { SUM, PRODUCT, MAXIMUM, LOG_SUM_EXP };
void TEAM_REDUCE(int operation, wide *values, int count, SHARED wide *exchange);
#define lane_exp exp
#define lane_log log
#define lane_log1p log1p
#define cospi_of cospi
#define log_gamma lgamma
#define UNROLLED
#define SIMD_LOOP
#define SIMD_WIDTH 1
typedef real Simd;
#define restrict
#define READ_ONLY __restrict
#define quick_log log
#define quick_exp exp
#define quick_cospi cospi
#define quick_sqrt sqrt
#define quick_rsqrt rsqrt
#define quick_reciprocal(x) (1 / (x))
#define wide_product(a, b) ((u64)(a) * (b))
#define bits_of_float as_uint
#define float_of_bits as_float
float float_of_half(ushort bits);
ushort half_of_float(float x);
typedef ushort Place;
int team_append(SHARED Place *queue, int length, int item, int wants);
"""


def everything(m, group, y):
    """Reaches each step that the compiler can emit, and each function in its headers."""
    effect = m.param("effect", D.Normal(0, 1), shape=50)
    weights = m.param("weights", D.Dirichlet(torch.ones(40)))
    shape = m.param("shape", D.Gamma(2, 1))
    m.record("best", effect.argmax())
    m.observe("y", D.StudentT(shape, effect[group], weights.max()), y, mask=y > -1)
    m.add(
        (effect[:, None] * weights).logsumexp(1) + effect[(effect > 0).long()] + effect.logcumsumexp(0) + effect.prod()
    )
    special = torch.special
    m.add(special.log_ndtr(shape) + special.ndtri(weights[0]) + weights[1].erfinv() + shape.i0() + shape.digamma())
    m.add(torch.polygamma(2, shape) + torch.igamma(torch.tensor(2.0), shape))


def model_sources(dtype, lanes, shared_bytes):
    traced = TracedModel(everything, {"group": torch.arange(3000) % 50, "y": torch.linspace(-2, 2, 3000)}, dtype)
    program = sampler_program(traced, list(traced.shapes), simd=False)
    kept = sum(map(math.prod, traced.shapes.values()))
    yield Plan(traced.dim, kept, program.scratch_size, lanes, False, dtype, shared_bytes).source(program, Cuda.dialect)
    for program in (
        traced.program({"compute": traced.log_density}, False),
        traced.inverse_program("compute", False),
    ):
        yield row_source(program, Cuda.dialect, dtype, lanes, traced.dim, traced.dim)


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


every_kind = pytest.mark.parametrize(
    "sources",
    [
        pytest.param(lambda: model_sources(torch.float64, 32, 48 * 2**10), id="model-float64"),
        pytest.param(lambda: model_sources(torch.float32, 256, 0), id="model-float32"),
        pytest.param(lambda: operation_sources(torch.float64), id="operations-float64"),
        pytest.param(lambda: operation_sources(torch.float16), id="operations-float16"),
        pytest.param(inverse_sources, id="inverses"),
    ],
)


@every_kind
def test_nvrtc_compiles_every_kernel(sources):
    pytest.importorskip("cuda.core")
    for source in sources():
        assert compile_cubin(source, "sm_90").startswith(b"\x7fELF")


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


@pytest.mark.skipif(not shutil.which("clang"), reason="no clang to read OpenCL C")
@every_kind
def test_every_kernel_is_opencl_c(sources):
    command = ["clang", "-x", "cl", "-cl-std=CL1.2", "-Xclang", "-finclude-default-header", "-fsyntax-only", "-w", "-"]
    for source in sources():
        opencl = source.replace(kernel_source("cobnut.runtime", *Cuda.dialect), OPENCL)
        result = subprocess.run(command, input=opencl, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[:3000]


def test_the_source_can_be_printed(device):
    source = cn.compile(lambda m: m.param("x", D.Gamma(3, 1)), device=device).source
    assert "wide compute(" in source and "exp(" in source

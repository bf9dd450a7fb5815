"""Every kind of kernel compiles for CUDA and as OpenCL C. Neither needs a device."""

import math
import shutil
import subprocess

import pytest
import torch

import cobnut as cn
from cobnut import distributions as D
from cobnut.inference.fused import Plan, sampler_program
from cobnut.model.rows import row_source
from cobnut.model.traced import TracedModel
from cobnut.runtime import kernel_source
from cobnut.runtime.cuda import Cuda, compile_cubin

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


def sources(dtype, lanes, shared_bytes):
    traced = TracedModel(everything, {"group": torch.arange(3000) % 50, "y": torch.linspace(-2, 2, 3000)}, dtype)
    program = sampler_program(traced, list(traced.shapes), simd=False)
    kept = sum(map(math.prod, traced.shapes.values()))
    yield Plan(traced.dim, kept, program.scratch_size, lanes, False, dtype, shared_bytes).source(program, Cuda.dialect)
    for program in (
        traced.program({"compute": traced.log_density}, False),
        traced.inverse_program("compute", False),
    ):
        yield row_source(program, Cuda.dialect, dtype, lanes, traced.dim, traced.dim)


VARIANTS = [(torch.float64, 32, 48 * 2**10), (torch.float32, 256, 0)]


@pytest.mark.parametrize("dtype, lanes, shared_bytes", VARIANTS)
def test_nvrtc_compiles_every_kernel(dtype, lanes, shared_bytes):
    pytest.importorskip("cuda.core")
    for source in sources(dtype, lanes, shared_bytes):
        assert compile_cubin(source, "sm_90").startswith(b"\x7fELF")


@pytest.mark.skipif(not shutil.which("clang"), reason="no clang to read OpenCL C")
@pytest.mark.parametrize("dtype, lanes, shared_bytes", VARIANTS)
def test_every_kernel_is_opencl_c(dtype, lanes, shared_bytes):
    command = [
        "clang",
        "-x",
        "cl",
        "-cl-std=CL1.2",
        "-Xclang",
        "-finclude-default-header",
        "-fsyntax-only",
        "-w",
        "-",
    ]
    for source in sources(dtype, lanes, shared_bytes):
        opencl = source.replace(kernel_source("cobnut.runtime", *Cuda.dialect), OPENCL)
        result = subprocess.run(command, input=opencl, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[:3000]


def test_the_source_can_be_printed(device):
    source = cn.compile(lambda m: m.param("x", D.Gamma(3, 1)), device=device).source
    assert "wide compute(" in source and "exp(" in source

"""Marks for tests that need a device. With COBNUT_REQUIRE_OPENCL set, OpenCL's tests fail where they would skip."""

import os

import pytest
import torch

from cobnut._runtime import opencl

REQUIRES_OPENCL = bool(os.environ.get("COBNUT_REQUIRE_OPENCL"))
_FIRST = opencl._devices()[:1]
HAS_OPENCL_GPU = any(each.type & 4 for each in _FIRST)  # CL_DEVICE_TYPE_GPU

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
needs_opencl = pytest.mark.skipif(not _FIRST and not REQUIRES_OPENCL, reason="no OpenCL device")
needs_opencl_gpu = pytest.mark.skipif(not HAS_OPENCL_GPU, reason="no OpenCL GPU")

RUNNERS = [
    "fused-cpu",
    "batched-cpu",
    pytest.param("fused-cuda", marks=needs_cuda),
    pytest.param("batched-cuda", marks=needs_cuda),
    pytest.param("fused-opencl", marks=[needs_opencl, pytest.mark.slow]),  # PoCL takes seconds for each kernel.
]

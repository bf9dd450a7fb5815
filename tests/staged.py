"""Runs the batched engine's kernels as they are laid out for a GPU, on an OpenCL device."""

import re

import pytest
import torch

from cobnut._density.batches import BatchFunction
from cobnut._density.traced import TracedModel
from cobnut._runtime import open_target, parse_device
from cobnut._runtime.opencl import OpenCL
from cobnut._runtime.target import TeamTooLarge, TorchMemory
from tests.devices import needs_cuda, needs_opencl

ON_A_GPU = [pytest.param("opencl", marks=[needs_opencl, pytest.mark.slow]), pytest.param("cuda", marks=needs_cuda)]


class OpenCLOnTensors(TorchMemory):
    """Copies the tensors to the device and back around each kernel, so that torch can run in between."""

    device, dialect, simd = torch.device("cpu"), OpenCL.dialect, False

    def load(self, source, name, threads):
        target = open_target(parse_device("opencl"))
        lanes = int(re.search(r"#define LANES (\d+)", source)[1])
        try:
            kernel = target.load(source, name, lanes)
        except TeamTooLarge:
            pytest.skip(f"this OpenCL device has no team of {lanes} lanes, as CUDA has")

        def launch(workers, *arguments):
            tensors = {id(each): each for each in arguments if isinstance(each, torch.Tensor) and each.numel()}
            copies = {key: target.upload(each) for key, each in tensors.items()}
            spare = target.allocate((1,), torch.int32)
            kernel(workers, *(each if isinstance(each, int) else copies.get(id(each), spare) for each in arguments))
            for key, each in tensors.items():
                each.copy_(target.download(copies[key]))

        return launch

    def streaming_workers(self, tiles):
        return tiles


def as_on_a_gpu(model, data, device, dtype=torch.float64, chains=4):
    """The model's stages for so many chains: on CUDA itself, or else on OpenCL."""
    traced = TracedModel(model, data, dtype)
    target = open_target(parse_device(device)) if device == "cuda" else OpenCLOnTensors()
    return traced, BatchFunction(traced, traced.log_density, target, rows=chains)

"""An operation skips torch's dispatcher only where nothing would notice."""

import subprocess
import sys

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import cobnut as cn
from cobnut._support.torch_internals import dispatch_is_idle


def loss(x):
    return cn.losses.gaussian_nll_loss(x, 1.0, 2.0, reduction="none")


def test_only_ordinary_tensors_skip_it(device):
    x = torch.ones(3, device=device)
    assert dispatch_is_idle((x, torch.nn.Parameter(x), 1.5, "mean"))
    for special in (x.to("meta"), x.to_sparse(), (1j * x).conj().imag, x.as_subclass(type("Own", (torch.Tensor,), {}))):
        assert not dispatch_is_idle((x, special))


@pytest.mark.filterwarnings("ignore")
def test_tracers_and_the_profiler_see_the_operation():
    x = torch.ones(3)
    for traced in (make_fx(loss)(x), torch.jit.trace(loss, x)):
        assert torch.equal(traced(3 * x), loss(3 * x))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        loss(x)
    assert "cobnut::gaussian_nll" in {event.name for event in profile.events()}


def test_a_vectorised_jacobian(device):
    x = torch.tensor([0.0, 2.0, 5.0], device=device)
    torch.testing.assert_close(torch.autograd.functional.jacobian(loss, x, vectorize=True), ((x - 1) / 2).diag())


@pytest.mark.slow
def test_an_operation_outside_torch_compile_does_not_import_dynamo():
    code = "import sys, cobnut; cobnut.random.gamma(2.0); assert 'torch._dynamo' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)

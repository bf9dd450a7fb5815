import gc
import os

import pytest
import torch

from cobnut import odeint
from tests.devices import HAS_OPENCL_GPU, RUNNERS, needs_cuda

pytest_plugins = ["pytester", "tests.tiers"]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request):
    return request.param


@pytest.fixture(params=RUNNERS)
def runner(request):
    """`engine` and `device`, as options."""
    if request.param == "fused-opencl" and request.node.get_closest_marker("not_on_pocl") and not HAS_OPENCL_GPU:
        pytest.skip("no OpenCL GPU")
    return dict(zip(("engine", "device"), request.param.split("-"), strict=True))


@pytest.fixture
def explicit_odes(monkeypatch):
    """For equations that are not stiff. The implicit method would double the time to compile them, and never run."""
    monkeypatch.setitem(odeint.__kwdefaults__, "method", "explicit")


@pytest.fixture(scope="session", autouse=True)
def private_kernel_cache(tmp_path_factory):
    """Tests neither read nor fill the cache of the person who runs them. The workers of one run share theirs."""
    own = tmp_path_factory.getbasetemp()
    os.environ["COBNUT_CACHE_DIR"] = str((own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "kernels")


def pytest_configure(config):
    # The workers of pytest-xdist already fill the cores, and inherit this: a thread that spins holds up the others.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    if hasattr(config, "workerinput"):
        torch.set_num_threads(2)


def pytest_collection_finish():
    gc.freeze()  # Otherwise every full collection walks all that the test modules import.

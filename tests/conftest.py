import gc
import os

import pytest
import torch

from tests.devices import RUNNERS, needs_cuda
from tests.tiers import mark_slow_cases


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request):
    return request.param


@pytest.fixture(params=RUNNERS)
def runner(request):
    """`engine` and `device`, as options."""
    return dict(zip(("engine", "device"), request.param.split("-"), strict=True))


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


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    cases = yield
    if cases and isinstance(cases, list):
        mark_slow_cases(cases)
    return cases


def pytest_collection_finish():
    gc.freeze()  # Otherwise every full collection walks all that the test modules import.


def pytest_deselected(items):
    """pytest-xdist does not report what its workers deselect, so each passes it on, for the hook below."""
    if items and hasattr(items[0].config, "workeroutput"):
        items[0].config.workeroutput.setdefault("deselected", []).extend(item.nodeid for item in items)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    """Every worker deselects the same tests. The last line of the report counts them once."""
    if deselected := getattr(node, "workeroutput", {}).get("deselected"):
        node.config.pluginmanager.get_plugin("terminalreporter").stats["deselected"] = deselected

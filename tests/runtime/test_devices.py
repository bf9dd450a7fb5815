import pytest
import torch

import cobnut as cn


def model(m):
    m.param("x", cn.distributions.Normal(0, 1))


@pytest.mark.parametrize("name", ["cuda:99", "gpu", "mps", "cuda:-1", ""])
def test_no_such_device(name):
    with pytest.raises(ValueError, match=f"device='{name}' is not available.*'cpu'"):
        cn.sample(model, device=name)


@pytest.mark.parametrize(
    "compiler, message", [("/no/such/cc", "needs a C compiler"), ("false", "failed with status 1")]
)
def test_no_c_compiler(monkeypatch, compiler, message):
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(RuntimeError, match=f"{message}.*set CC"):
        cn.sample(model, device="cpu")


def test_loading_a_kernel_leaves_subnormals_alone():
    cn.compile(model, device=torch.device("cpu"))
    assert torch.tensor(1e-308, dtype=torch.float64) / 100 > 0

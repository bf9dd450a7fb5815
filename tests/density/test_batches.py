"""The batched engine's density against eager PyTorch: torch's own operations, and loops spread over many teams."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cobnut as cn
from cobnut import distributions as D
from cobnut._density.torch_calls import _split_k
from tests.compiler.checks import assert_matches_eager


def noise(*shape):
    return torch.from_numpy(np.random.default_rng(len(shape)).normal(size=shape))


def square(a):
    return a @ a.mT + torch.eye(a.shape[-1])


UNFUSED = {
    "sort": (lambda x: x.exp().sort().values.sin(), [(40,)]),
    "topk": (lambda x: [x.topk(3).values, x.median(), x.flatten().quantile(0.3)], [(4, 9)]),
    "fft": (lambda x, y: torch.fft.irfft(torch.fft.rfft(x) * torch.fft.rfft(y).conj()), [(16,), (16,)]),
    "eigh": (lambda a: torch.linalg.eigvalsh(square(a)).log(), [(6, 6)]),
    "svd": (lambda a: [torch.linalg.svdvals(a), torch.linalg.qr(a).R.square()], [(6, 4)]),
    "lstsq": (lambda a, b: [torch.linalg.lstsq(a, each).solution for each in (b, b[:, 0])], [(6, 3), (6, 2)]),
    "matrix_exp": (lambda a: torch.linalg.matrix_exp(a / 3), [(3, 3)]),
    "convolution": (lambda w: F.max_pool2d(F.conv2d(noise(2, 1, 8, 8), w).tanh(), 2), [(3, 1, 3, 3)]),
    "cdist": (lambda x: torch.cdist(x, noise(5, 2)), [(7, 2)]),
}
ROWS = 70_001
GROUP = (torch.arange(ROWS) ** 2 % 1009 - 500).clamp(min=0)  # Half the rows are in one group.
LARGE = {
    "vector": (lambda x, s: (x * s).sin() * x.square().mean() + x.max(), [(100_000,), ()]),
    "groups": (lambda a, b: (a[GROUP] + b * noise(ROWS)).cos(), [(509,), ()]),
    "two groups": (lambda a, b: (a[GROUP] * b[torch.arange(ROWS) % 7]).cos(), [(509,), (7,)]),
    "table": (lambda a, b: (a[:, None] * b).tanh().logsumexp(0), [(300,), (400,)]),
    "gaps": (lambda x: torch.stack([torch.zeros(99, 98, 5), x.sin()], 2), [(99, 98, 5)]),
    "few columns": (lambda b: (noise(ROWS, 5) @ b).sin(), [(5,)]),
    "product": (lambda b: F.softplus(noise(ROWS, 20) @ b), [(20,)]),
    "wide product": (lambda b: (noise(30, 600) @ b / 9).sin(), [(600,)]),
    "layers": (lambda u, v: ((noise(600, 30) @ u).tanh() @ v).sin(), [(30, 40), (40, 12)]),
    "factorisation": (lambda a, y: D.MultivariateNormal(0 * y, square(a / 9)).log_prob(y), [(90, 90), (90,)]),
}


@pytest.mark.parametrize("case", UNFUSED)
def test_operations_that_do_not_fuse(case, device, capfd):
    assert_matches_eager(*UNFUSED[case], device, engine="auto", tolerance=1e-9)
    assert "performance drop" not in capfd.readouterr().err


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_a_long_table_lies_in_blocks_on_the_cpu(dtype):
    x, group = noise(ROWS), torch.arange(ROWS) ** 2 % 1501

    def total(a, b, x, group):
        return -F.softplus(torch.where(x > 0, a[group], 0.5) + b * x).sum()

    def model(m, x, group):
        m.add(total(m.param("a", shape=1501), m.param("b"), x, group))

    density = cn.compile(model, {"x": x, "group": group}, device="cpu", dtype=dtype, engine="fused")
    assert "* block + own0" in density.source
    q = noise(1502)
    gradient, value = torch.func.grad_and_value(lambda q: total(q[:-1], q[-1], x, group))(q)
    torch.testing.assert_close(density.log_density_and_gradient(q.to(dtype)), (value.to(dtype), gradient.to(dtype)))


def test_a_small_batch_keeps_its_results_when_the_next_reuses_its_buffers():
    density = cn.compile(lambda m: m.add(-m.param("x", shape=3).square() / 2), device="cpu", engine="batched")
    points = noise(3, 2, 3)
    with torch.inference_mode():
        found = [density.log_density_and_gradient(points[0])]
    found += map(density.log_density_and_gradient, points[1:])
    for q, (value, gradient) in zip(points, found, strict=True):
        torch.testing.assert_close((value, gradient), (-q.square().sum(1) / 2, -q))


@pytest.mark.parametrize("case", LARGE)
def test_large_loops_and_products(case, device):
    assert_matches_eager(*LARGE[case], device, engine="batched", tolerance=1e-9)


@pytest.mark.parametrize("pieces", [7, 10])
def test_a_product_in_pieces(pieces):
    rows, matrix, out = noise(3, 120)[:, 10:110], noise(5, 100).T, noise(3, 8)[:, 2:7]
    _split_k(rows, matrix, out, pieces)()
    torch.testing.assert_close(out, rows @ matrix)


def test_float32(device):
    def function(b):
        return F.softplus(noise(900, 20).to(b.dtype) @ b)

    assert_matches_eager(function, [(20,)], device, engine="batched", dtype=torch.float32, tolerance=2e-4)


def test_asking_to_fuse_names_the_operation_and_its_line():
    def model(m):
        m.add(m.param("x", shape=99).sort().values[0])

    with pytest.raises(ValueError, match=r"(?s)cannot compile the operation 'sort'.*batched.*\.sort\(\)"):
        cn.sample(model, engine="fused")
    assert cn.compile(model).engine == "batched"


def test_masked_rows_of_a_large_matrix_may_be_nan(device):
    def model(m, X, y):
        m.observe("y", D.Normal(X @ m.param("b", shape=30), 1), y, mask=~X.isnan().any(1))

    X, y, q = noise(2000, 30), noise(2000), noise(2, 30).to(device)
    X[0, 3] = torch.nan
    whole, rest = (cn.compile(model, {"X": X[k:], "y": y[k:]}, device=device, engine="batched") for k in (0, 1))
    torch.testing.assert_close(whole.log_density_and_gradient(q), rest.log_density_and_gradient(q))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory = nn.LSTM(4, 3, batch_first=True)

    def forward(self, x):
        return self.memory(x)[0]


NETS = {
    "convolution": lambda: nn.Sequential(nn.Conv1d(5, 3, 2), nn.BatchNorm1d(3), nn.GELU(), nn.AvgPool1d(2)),
    "recurrent": Recurrent,
    "attention": lambda: nn.TransformerEncoderLayer(4, 2, 6, batch_first=True),
}


@pytest.mark.slow_in("attention", "recurrent")
@pytest.mark.parametrize("kind", NETS)
def test_networks(kind, device):
    torch.manual_seed(1)
    net, x = NETS[kind]().double().eval(), noise(3, 5, 4)
    density = cn.compile(lambda m: m.add(m.module("net", net, D.Normal(0, 1))(x).sin()), device=device)
    q = noise(2, density.dim) / 2
    values, gradients = density.log_density_and_gradient(q.to(device))
    for point, value, gradient in zip(q, values.cpu(), gradients.cpu(), strict=True):
        nn.utils.vector_to_parameters(point, net.parameters())
        total = net(x).sin().sum()
        slopes = nn.utils.parameters_to_vector(torch.autograd.grad(total, list(net.parameters())))
        torch.testing.assert_close(value, total.detach() + D.Normal(0 * point, 1).log_prob(point).sum())
        torch.testing.assert_close(gradient, slopes - point)


def test_the_kronecker_likelihood(device):
    x, y = noise(30, 2), noise(30, 3).sin()
    y[4, 1] = torch.nan

    def likelihood(lengthscale, root, variance):
        covariance = cn.gp.covariance(x, x, lengthscale.exp(), kernel="matern52")
        return cn.gp.log_marginal_likelihood(covariance, square(root), variance.exp(), y)

    assert_matches_eager(likelihood, [(2,), (3, 3), (3,)], device, engine="auto", tolerance=1e-7)

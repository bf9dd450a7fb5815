"""Whole runs of the batched engine, on models that are its own."""

import pytest
import torch

import cobnut as cn
from cobnut import distributions as D
from cobnut._inference.engines.batched import BatchedEngine
from tests.devices import needs_cuda
from tests.statistics import assert_mean

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.slow
def test_order_statistics(device):
    def model(m):
        x = m.record("sorted", m.param("x", D.Uniform(0, 1), shape=5).topk(5, largest=False).values)
        m.add(x[0].log())  # The gaps are then Dirichlet(2, 1, 1, 1, 1, 1).

    fit = cn.sample(model, chains=50, warmup=150, draws=300, seed=1, device=device)
    assert fit.engine == "batched" and "'topk' does not fuse" in fit.choices["engine"]
    assert_mean(fit["sorted"], torch.arange(2, 7) / 7, largest_error=0.003)


@pytest.mark.slow
def test_a_linear_network_has_its_conjugate_posterior(device):
    torch.manual_seed(1)
    net, x, y = torch.nn.Linear(20, 1, bias=False), torch.randn(900, 20).double(), torch.randn(900).double()

    def model(m, x, y):
        m.observe("y", D.Normal(m.module("net", net, D.Normal(0, 1))(x)[:, 0], 1), y)

    fit = cn.sample(model, {"x": x, "y": y}, chains=40, warmup=100, draws=100, seed=1, device=device, engine="batched")
    precision = x.T @ x + torch.eye(20)
    white = (fit["net.weight"][:, :, 0].cpu() - precision.inverse() @ x.T @ y) @ torch.linalg.cholesky(precision)
    assert_mean(white, 0, largest_error=0.03)
    assert_mean(white.square().mean(-1), 1, largest_error=0.015)


@pytest.mark.slow
def test_a_gaussian_process_against_quadrature(device):
    x = torch.linspace(0, 5, 40, dtype=torch.float64)[:, None]
    y = (2 * x).sin() * torch.tensor([1, -0.5]) + torch.randn(40, 2, generator=torch.Generator().manual_seed(1)) / 3
    tasks = torch.tensor([[1, -0.3], [-0.3, 0.5]], dtype=torch.float64)

    def log_posterior(log_length):
        covariance = cn.gp.covariance(x, x, log_length.exp().reshape(1))
        return cn.gp.log_marginal_likelihood(covariance, tasks, torch.full((2,), 0.1), y) - log_length**2 / 2

    options = {"chains": 16, "warmup": 60, "draws": 60, "seed": 1, "device": device}
    fit = cn.sample(lambda m: m.add(log_posterior(m.param("log_length"))), **options)
    grid = torch.linspace(-3, 2, 200, dtype=torch.float64)
    assert_mean(fit["log_length"], torch.stack(list(map(log_posterior, grid))).softmax(0) @ grid, largest_error=0.02)


@needs_cuda
def test_a_hundred_thousand_parameters():
    scales = torch.logspace(-1, 1, 100_000, dtype=torch.float64)

    def model(m):
        white = m.param("x", D.Normal(0, scales)) / scales
        m.record("moments", torch.stack([white.mean(), white.square().mean()]))

    fit = cn.sample(model, chains=8, warmup=150, draws=100, seed=1, device="cuda", keep="moments")
    assert fit.engine == "batched" and int(fit.choices["team"].split()[0]) > 1024
    assert_mean(fit["moments"], [0, 1], largest_error=0.002)


@needs_cuda
def test_ticks_never_wait_for_the_device(monkeypatch):
    def watched(engine, steps, advance=BatchedEngine.advance):
        torch.cuda.set_sync_debug_mode("error")
        try:
            advance(engine, steps)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    def model(m):
        root = m.param("root", D.Normal(0, 1), shape=(80, 2))
        m.observe("y", D.MultivariateNormal(torch.zeros(80), root @ root.T + torch.eye(80)), torch.ones(80))

    monkeypatch.setattr(BatchedEngine, "advance", watched)
    fit = cn.sample(model, warmup=20, draws=5, max_depth=4, seed=1, device="cuda", engine="batched")
    assert "without a CUDA graph" not in fit.choices["engine"]


@needs_cuda
def test_a_graph_that_cannot_be_captured_says_so():
    def model(m):
        m.add(-torch.linalg.eigvalsh(m.param("a", D.Normal(0, 1), shape=(3, 3))).square())

    fit = cn.sample(model, warmup=20, draws=5, seed=1, device="cuda")
    assert "without a CUDA graph: '_linalg_eigh' waits" in fit.choices["engine"]

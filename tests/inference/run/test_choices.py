"""What "auto" picks. The cost model needs only a card's size, so most of this needs no card."""

from types import SimpleNamespace

import pytest
import torch

import cobnut as cn
from benchmarks.working import datasets, in_cobnut
from benchmarks.workloads import WORKING
from cobnut import distributions as D
from cobnut._compiler.ir.functions import FUNCTIONS
from cobnut._density.engines import quickest
from cobnut._density.speeds import predict
from cobnut._density.traced import TracedModel

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def h100(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(multi_processor_count=132))


def regression(m, X):
    m.add(D.Bernoulli(logits=X @ m.param("b", D.Normal(0, 1), shape=X.shape[1])).log_prob(torch.ones(len(X))))


@pytest.mark.parametrize(
    "rows, columns, chains, expected",
    [
        (100, 3, 4, ("cpu", "fused")),
        (100, 3, 1024, ("cuda", "fused")),
        (50_000, 100, 4, ("cuda", "batched")),
        (50_000, 100, 1024, ("cuda", "batched")),
        (2_000_000, 2, 4, ("cuda", "batched")),
    ],
)
def test_the_quickest_way(rows, columns, chains, expected, h100):
    X = torch.randn(rows, columns, generator=torch.Generator().manual_seed(1))
    work = TracedModel(regression, {"X": X}, torch.float64).work
    ways = [(device, engine) for device in ("cpu", "cuda") for engine in ("fused", "batched")]
    assert min(ways, key=lambda way: predict(work, columns, chains, torch.device(way[0]), way[1])) == expected


@pytest.mark.parametrize("chains", [4, 1024])
def test_a_team_is_too_slow_to_read_many_rows(chains, h100):
    def intercepts(m, group, y):
        alpha = m.param("alpha", D.Normal(0, 1), shape=400)
        m.observe("y", D.Laplace(alpha[group], m.param("scale", D.HalfNormal(1))), y)

    data = {"group": torch.arange(100_000) % 400, "y": torch.linspace(-1, 1, 100_000)}
    work, gpu = TracedModel(intercepts, data, torch.float64).work, torch.device("cuda")
    assert predict(work, 401, chains, gpu, "batched") < predict(work, 401, chains, gpu, "fused")


@pytest.mark.slow
@pytest.mark.parametrize("name", WORKING)
def test_the_working_models_get_the_engine_that_was_measured_quicker(name, h100, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    traced = TracedModel(getattr(in_cobnut, name), datasets.make(name), torch.float64)

    def choice(device, chains):
        return quickest(traced, "auto", torch.device(device), chains)

    assert choice("cuda", 4) == ("fused" if name == "volatility" else "batched")
    assert choice("cuda", 128) == ("fused" if name in ("volatility", "spatial") else "batched")
    assert choice("cpu", 4) == "fused"


@pytest.mark.parametrize(
    "update, is_scanned",
    [
        (lambda x, y, a, e: (a * x + e.exp(), y - x / a), True),
        (lambda x, y, a, e: (a * x + e, a * y + x**2), True),  # As in GARCH: x is solved first.
        (lambda x, y, a, e: (a * x + y, a * y + x**2), False),
        (lambda x, y, a, e: (x.tanh() + e, y), False),
        (lambda x, y, a, e: (x * x * a, y), False),
        (lambda x, y, a, e: (a / x + e, y), False),
    ],
)
def test_only_an_affine_recurrence_is_counted_as_a_parallel_scan(update, is_scanned):
    def model(m):
        a = m.param("a", D.Normal(0, 1)).sigmoid()
        m.add(sum(cn.scan(lambda carry, e: (update(*carry, a, e), None), (a, a / 2), torch.ones(300))[0]))

    work = TracedModel(model, {}, torch.float64).work
    assert work.scanned > work.serial / 2 if is_scanned else not work.scanned


def test_a_function_of_a_broadcast_value_is_counted_once():
    def work_of(spread):
        def model(m):
            x = m.param("x", D.Normal(0, 1), shape=1000)
            m.add(spread(x).exp().sum())

        return TracedModel(model, {}, torch.float64).work.pointwise

    each_row = 1000 * FUNCTIONS["exp"].cost
    assert work_of(lambda x: x) - work_of(lambda x: x[0].expand(1000)) == pytest.approx(each_row, rel=0.1)


@pytest.mark.parametrize("threads", [1, 16])
@pytest.mark.parametrize(
    "rows, columns, chains, expected", [(500, 3, 1024, "fused"), (5000, 24, 4, "fused"), (50_000, 100, 64, "batched")]
)
def test_the_quickest_engine_on_the_cpu(rows, columns, chains, expected, threads, monkeypatch):
    work = TracedModel(regression, {"X": torch.ones(rows, columns).cumsum(0)}, torch.float64).work
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    cpu = torch.device("cpu")
    assert min(("fused", "batched"), key=lambda engine: predict(work, columns, chains, cpu, engine)) == expected


@pytest.mark.slow
def test_the_fit_says_what_was_chosen_and_why():
    data = {"X": torch.linspace(-1, 1, 30).view(10, 3)}
    fit = cn.sample(regression, data, warmup=100, draws=10, seed=1)
    assert (fit.device, fit.engine) == ("cpu", "fused") and list(fit.choices) == [
        "device",
        "engine",
        "team",
        "metric",
        "reparameterize",
        "modes",
    ]
    assert fit.choices["engine"].startswith("fused, since a step") and "batched on cpu" in fit.choices["engine"]
    asked = cn.sample(regression, data, warmup=100, draws=10, seed=1, device="cpu", engine="batched", metric="dense")
    assert [asked.choices[key] for key in ("device", "engine")] == ["cpu, as asked.", "batched, as asked."]
    assert asked.choices["metric"].startswith("dense, as asked.")

import math
from types import SimpleNamespace

import pytest
import torch
from scipy import stats

import cobnut as cn
from cobnut import distributions as D
from cobnut._density.traced import TracedModel
from tests.devices import needs_cuda


def regression(m, group, x, y, scale=1.0):
    effect = m.param("effect", D.Normal(0, scale), shape=30)
    slope = m.param("slope", D.Normal(float(y.mean()), y.std()))
    m.record("positive", effect > 0)
    m.observe("y", D.Normal(effect[group] + slope * (x - x.mean()), 1), y)


def regression_data(rows, seed):
    generator = torch.Generator().manual_seed(seed)
    x, y = torch.randn(2, rows, generator=generator, dtype=torch.float64)
    return {
        "group": torch.randint(1 + seed % 30, (rows,), generator=generator),
        "x": x,
        "y": y,
        "scale": 0.37 * seed,
    }


def at(density, *coordinates):
    value, gradient = density.log_density_and_gradient(
        torch.tensor(coordinates, dtype=density.dtype, device=density.device)
    )
    return value.item(), gradient.tolist()


@pytest.mark.parametrize("batch", [(), (0,), (3, 2), (5000,)])
def test_any_batch_shape_and_strides(batch, device):
    density = cn.compile(regression, regression_data(200, 29), device=device)
    q = torch.randn(*batch, 62, dtype=torch.float64, generator=torch.Generator().manual_seed(1)).to(device)[..., ::2]
    value, gradient = density.log_density_and_gradient(q)
    assert value.shape == batch and gradient.shape == q.shape and value.device == gradient.device == q.device
    if q.numel():
        assert torch.equal(density.log_density_and_gradient(q.reshape(-1, 31)[-1])[1], gradient.reshape(-1, 31)[-1])
    assert torch.equal(density.constrain(q)["positive"], q[..., :30] > 0)
    assert torch.equal(density.layout.views(density.layout.pack(q))["slope"], q[..., 30])


def test_new_values_give_the_same_source_and_more_rows_no_longer_one(device):
    first, second, large = (
        cn.compile(regression, regression_data(*case), device=device).source
        for case in [(5000, 29), (5000, 1), (200_000, 29)]
    )
    assert first == second
    assert large.count("\n") <= first.count("\n") + 12


@pytest.mark.parametrize("columns", [5, 24, 40])
@pytest.mark.parametrize("simd", [True, False])
def test_a_product_and_its_gradient_read_one_copy_of_the_matrix(columns, simd):
    def model(m, X):
        m.add((X @ m.param("b", shape=columns)).sin())

    X = torch.randn(800, columns, generator=torch.Generator().manual_seed(1))
    traced = TracedModel(model, {"X": X}, torch.float64)
    target = SimpleNamespace(simd=simd, wide=torch.float64)
    assert sum(map(len, traced.program({"compute": traced.log_density}, target).tables)) < 1.1 * X.numel()


def test_python_numbers_keep_float64(device):
    density = cn.compile(lambda m: m.param("time", D.Normal(2459000.37, 0.01)), device=device)
    assert at(density, 2459000.375)[0] == pytest.approx(stats.norm(2459000.37, 0.01).logpdf(2459000.375), abs=1e-7)
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize("columns", [2, 40])
def test_masked_rows_add_nothing_even_if_their_predictors_are_nan(columns, device):
    def model(m, X, y, group, seen):
        mean = X @ m.param("b", shape=columns) + m.param("a", shape=3)[group] * X[:, 0]
        m.observe("y", D.LogNormal(mean.tanh(), m.param("s").exp()), y, mask=seen)

    generator = torch.Generator().manual_seed(1)
    data = {
        "X": torch.randn(60, columns, generator=generator),
        "y": torch.rand(60, generator=generator),
        "group": torch.arange(60) % 3,
    }
    data["seen"] = seen = torch.arange(60) % 4 > 0
    complete = {name: value[seen] for name, value in data.items()}
    data["X"][~seen] = data["y"][~seen] = math.nan
    point = [0.1] * (columns + 4)
    masked, dropped = (at(cn.compile(model, each, device=device), *point) for each in (data, complete))
    assert masked[0] == pytest.approx(dropped[0]) and masked[1] == pytest.approx(dropped[1])


@pytest.mark.slow_except("3")
@pytest.mark.parametrize("classes", [3, 12, 40])
def test_masked_rows_with_nan_predictors_in_a_categorical(classes, device):
    def model(m, X, y):
        m.observe("y", D.Categorical(logits=X @ m.param("B", shape=(2, classes))), y, mask=~X.isnan().any(1))

    X, y = torch.linspace(-1, 1, 120).reshape(60, 2), torch.arange(60) % classes
    X[0, 1] = math.nan
    point = torch.linspace(-1, 1, 2 * classes).tolist()
    masked, dropped = (at(cn.compile(model, {"X": X[k:], "y": y[k:]}, device=device), *point) for k in (0, 1))
    assert masked[0] == pytest.approx(dropped[0]) and masked[1] == pytest.approx(dropped[1])


def test_codes_compare_with_their_labels():
    def model(m, sex):
        m.add(m.param("a") * (sex == "m") + m.param("b") * (sex != "m"))
        m.add(m.param("c") * (sex[1:] == "m"))

    assert at(cn.compile(model, {"sex": ["m", "f", "m"]}, device="cpu"), 0.0, 0.0, 0.0)[1] == [2, 1, 1]
    assert (torch.ones(2) != "m") is True, "torch's own operator is back"


def test_labels_as_outcomes_with_a_blank_masked():
    def model(m, answer):
        m.observe("answer", D.Categorical(logits=m.param("w", dims="answer")), answer, mask=answer >= 0)

    density = cn.compile(model, {"answer": ["no", "yes", None, "yes"]}, device="cpu")
    assert at(density, 0.0, 0.0) == (pytest.approx(3 * math.log(0.5)), [-0.5, 0.5])


def test_size_zero_is_legal(device):
    def model(m, X, y):
        b = m.param("b", D.Normal(0, 1), shape=X.shape[1])
        m.observe("y", D.Normal(X @ b + m.param("a"), 1), y)
        m.observe("none", D.Normal(b, 1), y[:0])

    density = cn.compile(model, {"X": torch.zeros(2, 0), "y": [1.0, 2.0]}, device=device)
    assert at(density, 1.0) == (pytest.approx(stats.norm.logpdf([0, 1]).sum()), [1.0])
    assert density.constrain(torch.zeros(4, 1, dtype=torch.float64, device=device))["b"].shape == (4, 0)


def test_any_string_is_a_name_and_none_reaches_the_source(device):
    names = ["*/ evil(); /*", "", "a\nb\0", "σ²", "#include <x>"]
    density = cn.compile(lambda m: [m.param(name, D.Normal(0, 1)) for name in names], device=device)
    assert list(density.layout.shapes) == names
    assert not any(name in density.source for name in names if name)


def test_the_model_may_change_its_data_and_values_in_place():
    def model(m, y):
        y -= y.mean()
        x = m.record("before", m.param("x"))
        x += 1
        m.observe("y", D.Normal(x, 1), y)

    y = torch.tensor([1.0, 3.0], dtype=torch.float64)
    density = cn.compile(model, {"y": y}, device="cpu")
    assert at(density, 0.0)[1] == [-2.0] and y.tolist() == [1, 3]
    assert {name: value.item() for name, value in density.constrain(y[:1]).items()} == {"x": 1, "before": 1}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_grad_mode_does_not_matter(mode):
    with mode():
        assert at(
            cn.compile(lambda m, y: m.observe("y", D.Normal(m.param("x"), 1), y), {"y": torch.ones(3)}, device="cpu"),
            0.0,
        )[1] == [3]


def test_a_wrong_point_is_refused():
    density = cn.compile(lambda m: m.param("x", shape=3), device="cpu")
    for q in (
        torch.zeros(2, dtype=torch.float64),
        torch.zeros(3),
        torch.zeros(3, dtype=torch.float64, device="meta"),
    ):
        with pytest.raises(ValueError, match=r"shape \(\.\.\., 3\) and dtype torch.float64 on cpu"):
            density.log_density_and_gradient(q)


@needs_cuda
def test_cuda_never_waits_and_works_on_a_side_stream_and_in_a_graph():
    density = cn.compile(regression, regression_data(200, 29), device="cuda")
    q = torch.zeros(64, 31, dtype=torch.float64, device="cuda")
    expected = density.log_density_and_gradient(q + 1)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # Captures on a side stream, and raises at any wait.
        captured = density.log_density_and_gradient(density.layout.unpack(density.layout.pack(q)))
    q += 1
    graph.replay()
    torch.testing.assert_close(captured, expected, rtol=0, atol=0)


@needs_cuda
def test_cuda_tensors_serve_as_data_and_in_closures():
    x = torch.arange(10.0, device="cuda")
    density = cn.compile(lambda m, y: m.observe("y", D.Normal(m.param("b") * x[1:], 1), y), {"y": x[1:]}, device="cuda")
    assert at(density, 0.0)[1] == [x.square().sum().item()]

"""Crossed factors in one pass over the rows, and stages as a GPU has them, against eager PyTorch."""

import pytest
import torch

from cobnut._density.traced import TracedModel
from tests.compiler.checks import assert_matches_eager
from tests.everything import CROSSED, crossed
from tests.recorder import Recorder
from tests.staged import ON_A_GPU, as_on_a_gpu


def random_factors(seed, rows):
    """Two to four. Some are skewed or sorted, or have nearly all rows in one level, or more levels than rows."""
    generator = torch.Generator().manual_seed(seed)
    factors = []
    for place in range(2 + seed % 3):
        levels = (11, 300, 2 * rows, 40, 2000)[(seed + place) % 5]
        codes = (levels * torch.rand(rows, generator=generator) ** (1, 6, 1, 1e9)[(seed + 2 * place) % 4]).long()
        codes[7] = levels - 1
        factors.append((levels, codes.sort().values if (seed + place) % 3 == 0 else codes))
    return factors, torch.randn(rows, 12, dtype=torch.float64, generator=generator)


def random_program(seed, rows):
    """Intercepts, slopes and products of effects. Odd seeds also have a parameter for each row."""
    factors, X = random_factors(seed, rows)

    def function(b, own, *effects):
        total = X.to(b.dtype) @ b / 3 + own
        for place, ((_, codes), effect) in enumerate(zip(factors, effects, strict=True)):
            slope = (1, X[:, place].to(b.dtype), total.sin())[(seed // 2 + place) % 3]
            total = total + effect[codes] * slope
        return [torch.nn.functional.logsigmoid(total).sum() / 100, total.cos()]

    return function, [(12,), (rows if seed % 2 else 1,), *((levels,) for levels, _ in factors)]


@pytest.mark.slow_in("0-fused-1025")
@pytest.mark.parametrize(("seed", "engine", "rows"), [(0, "fused", 1025), (1, "fused", 2048), (5, "batched", 70_001)])
def test_on_a_cpu(seed, engine, rows):
    assert_matches_eager(*random_program(seed, rows), "cpu", engine=engine, points=2)


@pytest.mark.parametrize("device", ON_A_GPU)
@pytest.mark.parametrize(
    ("seed", "chains", "dtype"), [(2, 4, torch.float64), (3, 128, torch.float64), (4, 128, torch.float32)]
)
def test_on_a_gpu(seed, chains, dtype, device):
    function, shapes = random_program(seed, 17_001)

    def model(m):
        for each in function(*(m.param(f"x{k}", shape=shape) for k, shape in enumerate(shapes))):
            m.add(each)

    traced, compiled = as_on_a_gpu(model, None, device, dtype, chains)
    assert "int tile" in compiled.source
    q = torch.randn(11, traced.dim, dtype=dtype, generator=torch.Generator().manual_seed(seed))
    q[1, 0] = torch.nan
    values, gradients = (each.cpu() for each in compiled(q if device == "opencl" else q.cuda()))
    assert values.isnan().nonzero().tolist() == [[1]]
    tolerance = 1e-11 if dtype == torch.float64 else 1e-4
    for row in (0, 2, 10):
        point = q[row].double().requires_grad_()
        expected = sum(each.sum() for each in function(*point.split([shape[0] for shape in shapes])))
        (slopes,) = torch.autograd.grad(expected, point)
        torch.testing.assert_close(values[row].double(), expected.detach(), rtol=tolerance, atol=100 * tolerance)
        torch.testing.assert_close(gradients[row].double(), slopes, rtol=tolerance, atol=100 * tolerance)
    again = compiled(q[2:] if device == "opencl" else q[2:].cuda())[1].cpu()
    assert torch.equal(again, gradients[2:])


@pytest.mark.parametrize("device", ON_A_GPU)
def test_the_edges_of_a_graph(device):
    """Most nodes have a few, some have none, and one has hundreds."""
    edges = torch.arange(1500)
    left, right = edges**2 % 701, (edges % 900 - 200).clamp(min=0)

    def function(field, vectors):
        return (field[left] - field[right]).cos(), (vectors[left] * vectors[right]).sin()

    assert_matches_eager(function, [(701,), (701, 11)], device)


def test_other_codes_compile_nothing():
    def source(seed):
        generator = torch.Generator().manual_seed(seed)
        shuffled = {name: CROSSED[name][torch.randperm(len(CROSSED["y"]), generator=generator)] for name in CROSSED}
        shuffled["item"][1:] //= seed
        traced = TracedModel(crossed, shuffled, torch.float64)
        return traced.stages(traced.log_density, Recorder()).source

    assert source(1) == source(7) and "int tile" in source(1)

"""Matrix products as steps of their own, and runs of steps that go a tile of rows at a time."""

import itertools
import os
import random

import pytest
import torch
from torch.nn import functional

import cobnut as cn
from cobnut._compiler import program
from cobnut._compiler.inspection.rules import MalformedIR
from cobnut._compiler.ir.passes import observing
from cobnut._compiler.schedule import tiles
from cobnut._compiler.schedule.steps import Multiply, Tiles, flattened
from cobnut._compiler.schedule.tile_memory import Capacity
from cobnut._density.traced import TracedModel
from tests.compiler.checks import assert_matches_eager, weighted
from tests.devices import needs_cuda, needs_opencl
from tests.recorder import Recorder
from tests.staged import as_on_a_gpu

RANDOM_NETWORKS = int(os.environ.get("COBNUT_RANDOM_PROGRAMS", "40")) // 20


def rows_of(count, columns):
    return {"X": torch.randn(count, columns, dtype=torch.float64, generator=torch.Generator().manual_seed(2))}


def two_layers(a, bias, b, c, X):
    return ((X @ a / 3 + bias).tanh() @ b / 4).relu() @ c


def classes(a, X):
    return (X @ a).log_softmax(1).gather(1, torch.arange(len(X))[:, None] % a.shape[1])


def centred(a, b, X):
    hidden = (X @ a).sin()
    return ((hidden - hidden.mean(0)) @ b).cos()


def shifted(a, b, X):
    return ((X @ a).sin().roll(1, 0) @ b).cos()


def both_totals(a, X):
    hidden = (X @ a).sin()
    return hidden.sum(0).cos(), hidden.amax(1).exp(), (1 + hidden / 9).prod(1)


def in_a_scan(a, b):
    return cn.scan(lambda carry, x: (((carry @ b).flip(0) / 6 + x).tanh(), carry.sum()), a, torch.ones(3))


def gram(a):
    return (-(a @ a.T).square() / 99).exp()


NETWORK = (two_layers, [(10, 33), (33,), (33, 18), (18, 1)], rows_of(1100, 10))
CASES = {  # And how many runs of tiles each has.
    "a network": (*NETWORK, 1),
    "classes": (classes, [(9, 11)], rows_of(256, 9), 1),
    "few classes": (classes, [(20, 3)], rows_of(333, 20), 1),
    "a reference class": (lambda a, X: functional.pad(X @ a, (1, 0)).logsumexp(1), [(9, 11)], rows_of(300, 9), 1),
    "a mean over the rows": (centred, [(9, 12), (12, 10)], rows_of(300, 9), 3),
    "a neighbouring row": (shifted, [(9, 12), (12, 10)], rows_of(300, 9), 3),
    "totals of rows and of columns": (both_totals, [(8, 40)], rows_of(270, 8), 2),
    "a parameter in each row": (lambda a, b: (a @ b).sin(), [(290, 7), (7, 13)], None, 1),
    "long columns": (lambda a, X: (a @ X.T).sin(), [(13, 9)], rows_of(290, 9), 1),
    "a long inner side": (lambda a, b: (a.T @ b.sin()).cos(), [(150, 19), (150, 37)], None, 0),
    "a matrix and its transpose": (gram, [(45, 21)], None, 0),
    "in a scan": (in_a_scan, [(13, 40), (40, 40)], None, 0),
}


def model_of(function, shapes):
    def model(m, **data):
        m.add(weighted(function(*(m.param(f"x{k}", shape=shape) for k, shape in enumerate(shapes)), **data)))

    return model


def steps_of(function, shapes, data):
    found, traced = [], TracedModel(model_of(function, shapes), data, torch.float64)
    with observing(lambda name, *made: found.append(made[0]) if name in ("schedule", "tiles") else None):
        traced.program({"density": traced.log_density}, Recorder())
    return list(flattened(found[-1]))


@pytest.mark.parametrize("case", CASES)
def test_the_case_has_its_steps(case):
    steps = steps_of(*CASES[case][:3])
    assert sum(isinstance(step, Tiles) for step in steps) == CASES[case][3]
    assert any(isinstance(step, Multiply) for step in steps)


@pytest.mark.parametrize("case, lines", [("a network", 33 + 18 + 18 + 33), ("a reference class", 4 * 12)])
def test_only_sums_leave_the_tile(case, lines):
    (step,) = (each for each in steps_of(*CASES[case][:3]) if isinstance(each, Tiles))
    assert {write.target for loop in step.body for write in loop.writes} == {*step.places, *step.sums}
    assert max(place.lines.stop for place in step.places.values()) <= lines


ON_EVERY_RUNNER = ["a network", "totals of rows and of columns", "a parameter in each row"]


@pytest.mark.slow_except("fused-cpu-a parameter in each row", "batched-cpu-a network")
@pytest.mark.parametrize("case", ON_EVERY_RUNNER)
def test_matches_eager(case, runner):
    function, shapes, data, _ = CASES[case]
    assert_matches_eager(function, shapes, data=data, **runner)


@pytest.mark.slow
@pytest.mark.parametrize("device, engine", [("cpu", "fused"), pytest.param("cuda", "batched", marks=needs_cuda)])
@pytest.mark.parametrize("case", [case for case in CASES if case not in ON_EVERY_RUNNER])
def test_the_other_cases_match_eager(case, device, engine):
    function, shapes, data, _ = CASES[case]
    assert_matches_eager(function, shapes, device, data, engine=engine)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["classes", "a matrix and its transpose"])
def test_float32(case, runner):
    function, shapes, data, _ = CASES[case]
    assert_matches_eager(function, shapes, data=data, dtype=torch.float32, tolerance=2e-4, **runner)


@pytest.mark.slow
@needs_opencl
def test_teams_that_divide_the_tiles():
    model = model_of(*CASES["a mean over the rows"][:2])
    traced, compiled = as_on_a_gpu(model, rows_of(900, 9), "opencl")
    assert "sum_of_parts(totals" in compiled.source
    q = torch.randn(2, traced.dim, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    expected = cn.compile(model, rows_of(900, 9), device="cpu", engine="fused").log_density_and_gradient(q)
    torch.testing.assert_close(compiled(q), expected, rtol=1e-10, atol=1e-10)


@pytest.mark.slow
def test_a_run_too_large_for_a_tile_is_halved(monkeypatch):
    monkeypatch.setattr(program, "capacities", lambda *arguments: [Capacity((64,), 8, 40 * 72, 400)])
    assert sum(isinstance(step, Tiles) for step in steps_of(*NETWORK)) > 2
    assert_matches_eager(*NETWORK[:2], "cpu", NETWORK[2])


def test_the_verifier_refuses_a_tile_that_reads_another_row(monkeypatch):
    monkeypatch.setattr(tiles, "_reads_own_rows", lambda *arguments: True)
    with pytest.raises(MalformedIR, match="only that row"):
        steps_of(*CASES["a neighbouring row"][:3])


@pytest.mark.slow
def test_bits_repeat_and_a_nan_stays_in_its_chain(runner):
    density = cn.compile(model_of(*NETWORK[:2]), NETWORK[2], **runner)
    q = torch.randn(3, density.dim, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).to(density.device)
    clean = density.log_density_and_gradient(q)
    q[1, 0] = torch.nan
    spoilt = density.log_density_and_gradient(q)
    assert spoilt[0][1].isnan() and all(torch.equal(a[::2], b[::2]) for a, b in zip(clean, spoilt, strict=True))


ACTIVATIONS = [torch.tanh, torch.relu, torch.sigmoid, functional.gelu, functional.elu, functional.softplus, torch.sin]
MIXERS = [
    *[lambda h: h] * 5,
    lambda h: h - h.mean(1, keepdim=True),
    lambda h: h.softmax(1),
    lambda h: h.flip(1) + h,
    lambda h: h * h[:, :1],
    lambda h: torch.cat([h[:, 1:], h[:, :1].cos()], 1),
    lambda h: h - h.mean(0),
    lambda h: h.flip(0),
    lambda h: h.cumsum(1) / 9,
    lambda h: torch.where(torch.arange(len(h))[:, None] % 3 > 0, h, 0),
]


def random_network(seed):
    choose = random.Random(seed)
    widths = [choose.choice([2, 3, 5, 8, 9, 16, 17, 32, 40, 70, 150]) for _ in range(choose.randint(1, 3))]
    widths = [*widths[:1], choose.randint(9, 48), *widths[1:], choose.choice([1, 3, 10])]
    layers = [(choose.choice(ACTIVATIONS), choose.choice(MIXERS)) for _ in widths[1:]]

    def network(*parameters, X):
        for (activation, mix), weight, bias in zip(layers, parameters[::2], parameters[1::2], strict=True):
            X = mix(activation(functional.linear(X, weight / weight.shape[1] ** 0.5, bias)))
        return X

    shapes = [shape for before, after in itertools.pairwise(widths) for shape in ((after, before), (after,))]
    return network, shapes, rows_of(choose.randint(256, 1500), widths[0])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(RANDOM_NETWORKS))
def test_random_networks(seed, runner):
    function, shapes, data = random_network(seed)
    assert_matches_eager(function, shapes, data=data, **runner)

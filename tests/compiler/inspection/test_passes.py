"""Real models pass the verifier, which this folder's conftest.py switches on, and can be printed."""

import contextvars
import os
import typing

import pytest
import torch

import cobnut as cn
from benchmarks.models import MODELS, read_data
from cobnut import distributions as D
from cobnut._compiler.build.array import Array
from cobnut._compiler.inspection.print_expressions import arrays_text
from cobnut._compiler.inspection.printer import printing
from cobnut._compiler.ir.algebra import add, apply
from cobnut._compiler.ir.expr import buffer, expression_count, expression_scope
from cobnut._compiler.ir.passes import Pass, observing
from cobnut._compiler.program import plan
from cobnut._density.traced import TracedModel
from cobnut._model.running import torch_settings
from cobnut._runtime.host import Host
from tests.everything import DATA, everything
from tests.recorder import Recorder
from tests.test_docs import FENCED, read

FOLDER = os.environ.get("COBNUT_POSTERIORS")


def passes_run(traced):
    """For the density on a CPU and in stages on a GPU, and for the kept values. No C is compiled."""
    seen = set()
    with observing(lambda name, *made: seen.add(name)):
        traced.program({"density": traced.log_density, "values": traced.values(traced.shapes)}, Host())
        traced.stages(traced.log_density, Recorder())
    return seen


def test_everything_is_verified_and_printed(capsys):
    with printing():
        seen = passes_run(TracedModel(everything, DATA, torch.float64))
    assert {line[3:-3] for line in capsys.readouterr().out.splitlines() if line.startswith("== ")} == seen - {"call"}


@pytest.mark.slow
@pytest.mark.skipif(not FOLDER, reason="COBNUT_POSTERIORS does not name the reference posteriors")
@pytest.mark.parametrize("name", MODELS)
def test_a_benchmark_model_is_verified(name):
    traced = TracedModel(MODELS[name], read_data(FOLDER, name), torch.float64)
    assert passes_run(traced) >= {"trace", "lower", "schedule", "stages"}


def rewritten(m, x, group):
    a, b = m.param("a"), m.param("b", shape=5)
    m.observe("squares", D.Normal(a * x, 1), x.sin())
    m.observe("logarithms", D.Bernoulli(logits=b[group]), x > 0)
    m.add(cn.scan(lambda carry, each: (carry * (a * each).exp(), carry), a, x)[1])
    m.add((torch.arange(2700.0).view(300, 9).sin() @ m.param("weights", shape=(9, 9))).tanh())


@pytest.fixture(scope="module")
def traced():
    return TracedModel(rewritten, {"x": torch.linspace(-1, 1, 100), "group": torch.arange(100) % 5}, torch.float64)


def test_every_pass_calls_the_hook_and_can_be_printed(traced, capsys):
    with printing(*typing.get_args(Pass)):
        assert passes_run(traced) == set(typing.get_args(Pass))
    text = capsys.readouterr().out
    for shown in [
        "# exp\n",
        "bounded_log1p(",
        "sum_segments(",
        "in reversed(range(100)):",
        "restore cell",
        "kernel 0:",
        "for each tile of ",
        "add_parts(",
    ]:
        assert shown in text


def test_observers_make_no_expressions(traced):
    def count():
        with torch_settings(torch.float64), expression_scope():
            plan(traced.graph, traced.log_density, simd=True)
            return expression_count()

    with printing():
        observed = count()
    assert observed == contextvars.Context().run(count)


LINE = """\
== lower ==
constant0: [10] = [0, 3, 6, 9, ...]
constant1: [10] = [0, 1, 2, 3, ...]
input0 = input(start=0)
v0 = constant0[i10] - (constant1[i10] * input0)
reduction0 = SUM over i10 of (v0 * constant1[i10])
result0 = reduction0 * 2
reduction1 = SUM over i10 of (v0 * v0)
result1 = reduction1 * -1

"""


def test_a_small_model_reads_as_its_formulas(capsys):
    def line(m, x, y):
        m.add(-((y - m.param("slope") * x) ** 2))

    traced = TracedModel(line, {"x": torch.arange(10.0), "y": 3 * torch.arange(10.0)}, torch.float64)
    with printing("lower"):
        traced.program({"density": traced.log_density}, Host())
    assert capsys.readouterr().out == LINE


def test_a_deep_expression_takes_a_line_for_each_shared_part():
    with expression_scope():
        value = Array.of_buffer(buffer("input", (), 0, ())).element
        for _ in range(2000):  # Written out in full, it would have 2^2000 terms.
            value = add(apply("sin", value), value)
        lines = arrays_text([Array((), value)]).splitlines()
    assert len(lines) == 2001 and lines[-1] == "result0 = sin(v1998) + v1998"


def test_an_unknown_pass_is_refused():
    with pytest.raises(ValueError, match=r"no pass 'emit'\. Choose among trace,"):
        printing("lower", "emit")


def test_the_manual_shows_what_its_example_prints(capsys):
    blocks = dict(FENCED.findall(read("docs/ir.md")))
    exec(blocks["python"], {})
    assert blocks["text"] in capsys.readouterr().out

"""Tells which way the compiler took with a function's loops, and chooses where a case runs."""

import itertools
import math

import pytest
import torch

import cobnut as cn
from cobnut._compiler.ir.expr import expression_scope, size
from cobnut._compiler.program import plan
from cobnut._compiler.schedule.steps import Loop, Repeat, Routine
from cobnut._density.traced import TracedModel
from tests.compiler.checks import weighted
from tests.devices import RUNNERS


def steps_of(function, shapes, data=None, simd=True):
    def model(m: cn.Model, **given):
        m.add(weighted(function(*(m.param(f"x{k}", shape=shape) for k, shape in enumerate(shapes)), **given)))

    traced = TracedModel(model, data or {}, torch.float64)
    with expression_scope():
        return plan(traced.graph, traced.log_density, simd)[0]


def kinds_of_loops(steps):
    """Of the outermost ones."""
    repeats = ["members" if step.side_by_side else "sequential" for step in steps if isinstance(step, Repeat)]
    return repeats + [step.name for step in steps if isinstance(step, Routine) and step.name == "affine_scan"]


def elements_written(steps):
    """In all, by a function whose loops have a fixed length."""
    own = (size(step.order) * len(step.writes) for step in steps if isinstance(step, Loop))
    inner = (step.iteration.attr[1] * elements_written(step.body) for step in steps if isinstance(step, Repeat))
    return math.fsum([*own, *inner])


def on_runners(names, everywhere):
    """Parametrises `name` and `runner`. Every case runs on the fused engine's CPU and on CUDA; some on all runners."""
    cases = []
    for name, runner in itertools.product(names, RUNNERS):
        (runner,), marks = (runner.values, runner.marks) if hasattr(runner, "marks") else ((runner,), ())
        if name in everywhere or runner == "fused-cpu" or runner.endswith("cuda"):
            cases.append(pytest.param(name, runner, marks=marks, id=f"{runner}-{name}"))
    return pytest.mark.parametrize(("name", "runner"), cases, indirect=["runner"])

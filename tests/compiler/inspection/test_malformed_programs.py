"""A real model's graph, schedule or stages are damaged as they leave their pass, and the verifier must object."""

import dataclasses

import pytest
import torch

import cobnut as cn
from cobnut._compiler.build.array import Array
from cobnut._compiler.inspection.rules import MalformedIR
from cobnut._compiler.ir.expr import Axis, buffer
from cobnut._compiler.ir.graph import Graph, Value
from cobnut._compiler.ir.passes import observing
from cobnut._compiler.ir.positions import affine
from cobnut._compiler.lowering.lowerings import LOWERINGS
from cobnut._compiler.schedule.stages import Stage
from cobnut._compiler.schedule.steps import Assign, CallTorch, Fill, Loop, PrefixSum, Repeat, Routine, SumSegments
from cobnut._density.traced import TracedModel
from tests.recorder import Recorder

ROWS = 5000


def model(m, group, y):
    effect, spread = m.param("effect", shape=50), m.param("spread", shape=(6, 6))
    m.add((effect[group] * y).sin())
    m.add(effect[:40].cumsum(0).cos())
    m.add(cn.scan(lambda carry, x: ((carry * effect[0]).sin() + x, carry), effect[1], y[:9])[1])
    m.add(torch.linalg.cholesky_ex(spread + 9 * torch.eye(6))[0] + effect.kthvalue(1)[0])
    grid = (spread.view(36, 1) * y[:300]).sin()
    m.add(grid.sum(0).cos().sum() + grid.sum(1).cos().sum())


@pytest.fixture(scope="module")
def traced():
    return TracedModel(model, {"group": torch.arange(ROWS) % 50, "y": torch.linspace(-2, 2, ROWS)}, torch.float64)


def compile_with(traced, damaged_pass, damage):
    def observer(name, *made):
        if name == damaged_pass:
            damage(*made)

    with observing(observer):
        traced.stages(traced.log_density, Recorder(), Graph(list(traced.graph.inputs), list(traced.graph.calls)), 4)


def first(items, kind, condition=lambda item: True):
    return next(place for place, item in enumerate(items) if isinstance(item, kind) and condition(item))


def drop(kind, condition=lambda item: True):
    return lambda items, *_: items.pop(first(items, kind, condition))


def twice(kind):
    return lambda items, *_: items.insert(first(items, kind), items[first(items, kind)])


def change_call(name, change):
    def damage(graph, outputs):
        place = first(graph.calls, tuple, lambda call: call.name == name)
        graph.calls[place] = change(graph.calls[place])

    return damage


def change_operand(**fields):
    return change_call("cumsum", lambda call: call._replace(args=(dataclasses.replace(call.args[0], **fields), 0)))


def change_write(op, change):
    def damage(steps, *_):
        for loop in (step for step in steps if isinstance(step, Loop)):
            loop.writes[:] = [change(write) if write.target.op == op else write for write in loop.writes]

    return damage


def change_loop(**fields):
    def damage(steps, _):
        place = first(steps, Loop, lambda loop: loop.order)
        steps[place] = dataclasses.replace(steps[place], **fields)

    return damage


def body(steps, reverse):
    return steps[first(steps, Repeat, lambda repeat: repeat.reverse == reverse)].body


def lose_the_loop(steps, _):
    place = first(steps, Repeat, lambda repeat: repeat.reverse)
    steps[place : place + 1] = steps[place].body


def merge_into_a_shared_stage(stages, _):
    place = first(stages, Stage, lambda stage: stage.parts > 1)
    stages[place].steps.append(stages[place].steps[0])


def change_parts(was_shared, parts):
    def damage(stages, _):
        place = first(stages, Stage, lambda stage: (stage.parts > 1) == was_shared and stage.steps)
        stages[place] = Stage(stages[place].steps[:1], parts)

    return damage


def share_the_sums(stages, _):
    steps = [step for stage in stages if isinstance(stage, Stage) for step in stage.steps]
    change_write("parts", lambda write: write._replace(target=write.target.args[0], indices=write.indices[1:]))(steps)


def join_the_kernels(stages, _):
    stages[:] = [stage._replace(beside=True) if isinstance(stage, Stage) else stage for stage in stages]


def call_torch_in_a_kernel(stages, _):
    stages[first(stages, CallTorch)] = Stage([stages[first(stages, CallTorch)]], 1)


def shifted(write):
    return write._replace(indices=tuple(affine([(index, 1)], 1) for index in write.indices))


UNWRITTEN = "wholly written before it is read"
DAMAGE = {
    "trace": {
        "calls out of order": (lambda graph, _: graph.calls.reverse(), "defined before it is used"),
        "lost input": (lambda graph, _: graph.inputs.pop(), "defined before it is used"),
        "call made twice": (lambda graph, _: graph.calls.append(graph.calls[0]), "defined only once"),
        "view past the end": (change_operand(offset=11), "within its base"),
        "view without strides": (change_operand(strides=()), "a stride for each dimension"),
        "raw tensor": (change_call("sin", lambda call: call._replace(args=(torch.ones(1),))), "have become views"),
        "cotangent": (change_call("sin", lambda call: call._replace(cotangents=(1,))), "one of the arguments"),
        "gaps": (change_call("sin", lambda call: call._replace(results=[Value((3,), (2,), None)])), "densely"),
        "loop that never ends": (change_call("loop_end", lambda call: call._replace(name="cat")), "out of a loop"),
    },
    "segments": {
        "unfinished sum": (lambda writes, finishes: finishes.clear(), "must be finished"),
        "key left": (lambda writes, _: writes.append(writes[0]._replace(key=writes[0].value)), "a segmented sum"),
        "rows left": (lambda writes, _: writes.append(writes[0]._replace(domain=(Axis(ROWS),))), "in its domain"),
        "groups": (lambda _, steps: steps.append(steps[0]._replace(starts=steps[0].long_groups)), "shapes that agree"),
    },
    "schedule": {
        "steps out of order": (lambda steps, _: steps.reverse(), UNWRITTEN),
        "lost gaps": (drop(Fill, lambda fill: fill.target.op == "assembly"), UNWRITTEN),
        "lost start of a sum": (drop(Fill, lambda fill: fill.target.op == "reduction"), "start from a fill"),
        "lost prefix sum": (drop(PrefixSum), UNWRITTEN),
        "lost routine": (drop(Routine), UNWRITTEN),
        "lost segmented sum": (drop(SumSegments), UNWRITTEN),
        "lost call of torch": (drop(CallTorch), UNWRITTEN),
        "lost first carry": (drop(Assign, lambda step: step.writes), UNWRITTEN),
        "stale carry": (lambda steps, _: body(steps, True).pop(0), UNWRITTEN),
        "prefix sum twice": (twice(PrefixSum), "only once"),
        "late fill": (twice(Fill), "before any other write"),
        "early prefix sum": (lambda steps, _: steps.insert(0, steps[first(steps, PrefixSum)]), "changes it in place"),
        "write after read": (lambda steps, _: steps.append(steps[first(steps, SumSegments)]), "after it has been read"),
        "body without its loop": (lose_the_loop, "only within its loop"),
        "loop in itself": (lambda steps, _: body(steps, False).append(steps[first(steps, Repeat)]), "within itself"),
        "lost axis": (change_loop(order=(), lane_axis=None), "its loop's axes"),
        "no lanes": (change_loop(lane_axis=None), "Lanes must divide"),
        "write past the end": (change_write("output", shifted), "within its buffer's shape"),
        "sum as a store": (change_write("reduction", lambda write: write._replace(operation=None)), "its own element"),
        "unknown fold": (change_write("reduction", lambda write: write._replace(operation="MEAN")), "that C has"),
        "write to the input": (
            change_write("output", lambda write: write._replace(target=buffer("input", (), 0, write.target.shape))),
            "a kernel's buffer",
        ),
        "part of an output": (
            change_write("output", lambda w: w._replace(target=buffer("output", (), 0, (99,) * len(w.indices)))),
            "Every element of an output",
        ),
    },
    "stages": {
        "lost kernel": (drop(Stage, lambda stage: stage.parts > 1), UNWRITTEN),
        "two steps for many teams": (merge_into_a_shared_stage, "must have one step"),
        "too few parts": (change_parts(True, 2), "cover their axis"),
        "undivided step": (change_parts(False, 2), "divide their step"),
        "race for a sum": (share_the_sums, "the same element"),
        "torch in a kernel": (call_torch_in_a_kernel, "between kernels"),
        "one kernel": (join_the_kernels, "must not depend on each other"),
        "shared end": (lambda stages, _: stages.append(Stage([], 2)), "The last stage"),
    },
}


@pytest.mark.parametrize("name", DAMAGE)
def test_the_undamaged_model_is_accepted_after_each_pass(traced, name):
    seen = []
    compile_with(traced, name, lambda *made: seen.append(made))
    assert seen


@pytest.mark.parametrize(("name", "case"), [(name, case) for name in DAMAGE for case in DAMAGE[name]])
def test_damage_is_found_after_its_own_pass(traced, name, case):
    damage, rule = DAMAGE[name][case]
    with pytest.raises(MalformedIR, match=f"(?s){rule}.*after the pass '{name}'"):
        compile_with(traced, name, damage)


def test_a_lowering_that_returns_the_wrong_shape_is_named(traced, monkeypatch):
    monkeypatch.setitem(LOWERINGS, "cos", lambda result, x: Array((1, *x.shape), x.element))
    with pytest.raises(MalformedIR, match=r"(?s)the shapes that torch does.*lowering of 'cos'"):
        traced.stages(traced.log_density, Recorder())

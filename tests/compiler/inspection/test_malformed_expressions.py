"""The verifier rejects each kind of malformed expression."""

import pytest
import torch

from cobnut._compiler.build.array import Array
from cobnut._compiler.build.recurrences import Carried, Recurrence, cells_of, iteration_of
from cobnut._compiler.inspection.rules import MalformedIR
from cobnut._compiler.inspection.verify_expressions import ExpressionVerifier
from cobnut._compiler.ir.algebra import add, apply, as_index, as_real
from cobnut._compiler.ir.expr import Axis, Kind, buffer, constant, expression_scope, literal, make
from cobnut._compiler.ir.passes import after_pass
from cobnut._compiler.ir.positions import affine, unflatten, variable
from cobnut._compiler.ir.substitute import load

REAL, BOOL, INDEX = Kind.REAL, Kind.BOOL, Kind.INDEX
ROWS = Axis(10)


@pytest.fixture(autouse=True)
def scope():
    with expression_scope():
        yield


def i():
    return variable(ROWS)


def x(*indices):
    return load(buffer("input", (), 0, (10,)), indices or [i()])


def key(groups):
    return as_index(load(constant(torch.arange(10) % 3), [i()]), groups)


def state(loop=0):
    return load(cells_of(loop, loop, ())[0], [])


def recurrence(first=None, following=None, cell=None, operands=None, carries=True, conditional=False):
    carried = Carried(cell or state().args[0], first or x(0), following or add(state(), 1))
    loop = Recurrence(iteration_of(0, 5), False, conditional, (carried,) if carries else (), (), ())
    return buffer("recurrence", operands or loop.values, loop, (), loops=frozenset())


def assembly(*boxes, piece=None):
    return buffer("assembly", (piece or x(0),) * len(boxes), tuple((box,) for box in boxes), (6,))


MALFORMED = {
    "unknown op": (lambda: make("cube", (x(),), None, REAL), "must have a row"),
    "too few operands": (lambda: make("add", (x(),), None, REAL), "number and kinds"),
    "too many operands": (lambda: make("exp", (x(), x()), None, REAL), "number and kinds"),
    "index as a number": (lambda: make("add", (x(), i()), None, REAL), "number and kinds"),
    "number as a condition": (lambda: make("select", (x(), x(), x(0)), None, REAL), "number and kinds"),
    "number as an index": (lambda: make("load", (x().args[0], x()), None, REAL), "number and kinds"),
    "load of nothing": (lambda: make("load", (), None, REAL), "number and kinds"),
    "result": (lambda: make("lt", (x(), x(0)), None, REAL), "result must have the kind"),
    "literal's kind": (lambda: make("literal", (), 1.5, BOOL), "result must have the kind"),
    "spare attribute": (lambda: make("exp", (x(),), 3, REAL), "fields in the op's row"),
    "missing field": (lambda: make("within", (i(),), (3,), BOOL), "fields in the op's row"),
    "field's type": (lambda: buffer("reduction", (x(),), ("SUM", (10,)), ()), "fields in the op's row"),
    "shape outside attr": (lambda: make("input", (), 0, Kind.BUFFER), "its shape and its attribute"),
    "hidden axis": (lambda: make("exp", (x(),), None, REAL, axes=frozenset()), "free in it"),
    "hidden input": (lambda: make("exp", (x(),), None, REAL, varies=False), "must vary"),
    "hidden loop": (lambda: make("exp", (state(),), None, REAL, loops=frozenset()), "iteration or cells"),
    "cell of no loop": (lambda: buffer("cell", (), (0, 0), ()), "one sequential loop"),
    "narrow bounds": (lambda: make("affine", (i(),), ((2,), 0), INDEX, bounds=(0, 9)), "hold all its values"),
    "missing factor": (lambda: make("affine", (i(),), ((), 0), INDEX), "a factor for each term"),
    "negative quotient": (lambda: make("quotient", (affine([(i(), 1)], -1),), 2, INDEX), "negative number"),
    "past the end": (lambda: x(affine([(i(), 1)], 1)), "within its buffer's shape"),
    "before the start": (lambda: x(affine([(i(), 1)], -1)), "within its buffer's shape"),
    "gather past the end": (lambda: x(key(11)), "within its buffer's shape"),
    "remainder past the end": (lambda: x(unflatten(variable(Axis(99)), [11], [1])[0]), "within its buffer's shape"),
    "too many indices": (lambda: x(i(), i()), "an index for each dimension"),
    "load of a loop": (lambda: load(recurrence(), []), "holds values"),
    "bound of a logarithm": (lambda: apply("bounded_log1p", x(), x(0)), "must be a literal"),
    "unbound in a store": (lambda: buffer("stored", (x(),), None, (9,)), "must be bound"),
    "unbound in a routine": (lambda: buffer("routine", (x(),), ("cholesky", (1, 3)), (3, 3)), "must be bound"),
    "unbound in a piece": (lambda: assembly(range(3), piece=x()), "must be bound"),
    "unbound in a scatter": (lambda: buffer("scatter", (x(variable(Axis(4))), key(3)), (ROWS, ()), (3,)), "be bound"),
    "unbound in a carry": (lambda: recurrence(following=x()), "must be bound"),
    "nothing reduced": (lambda: buffer("reduction", (x(),), ("SUM", (ROWS,)), (10,)), "but not all"),
    "foreign axis kept": (lambda: buffer("reduction", (x(),), ("SUM", (Axis(4),)), (4,)), "its value's axes"),
    "reduction's shape": (lambda: buffer("reduction", (x(),), ("SUM", ()), (10,)), "that of its contents"),
    "reduction's operation": (lambda: buffer("reduction", (x(),), ("MEAN", ()), ()), "one that C has"),
    "prefix sum's operation": (lambda: buffer("prefix_sum", (x(),), ("MAXIMUM", 0), (10,)), "one that C has"),
    "prefix sum's dimension": (lambda: buffer("prefix_sum", (x(),), ("SUM", 1), (10,)), "one of its dimensions"),
    "overlap": (lambda: assembly(range(0, 6, 2), range(4, 6)), "must not overlap"),
    "box outside": (lambda: assembly(range(4, 7)), "within its assembly"),
    "missing box": (lambda: buffer("assembly", (x(0),), (), (6,)), "a box for each piece"),
    "key from parameters": (lambda: buffer("scatter", (x(), as_index(x(), 3)), (ROWS, ()), (3,)), "data of its rows"),
    "key past the groups": (lambda: buffer("scatter", (x(), key(4)), (ROWS, ()), (3,)), "within its buffer's shape"),
    "no recurrence": (lambda: buffer("recurrence", (), (), ()), "must have an iteration"),
    "first from within": (lambda: recurrence(first=as_real(iteration_of(0, 5))), "from outside its loop"),
    "foreign cell": (lambda: recurrence(cell=state(1).args[0]), "its own loop's cells"),
    "hidden outer loop": (lambda: recurrence(following=state(1)), "iteration or cells"),
    "hidden operand": (lambda: recurrence(operands=(x(0),)), "all the values"),
    "no condition": (lambda: recurrence(carries=False, conditional=True), "a scalar cell"),
    "final of no cell": (lambda: buffer("final", (recurrence(),), 1, ()), "a recurrence's cell"),
    "outcome of an input": (lambda: buffer("outcome", (x().args[0],), 0, (3,)), "a recurrence or an external"),
    "torch in a loop": (lambda: buffer("external", (state().args[0],), ("mm", 0), ()), "within a sequential loop"),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_a_malformed_expression_is_rejected(name):
    build, rule = MALFORMED[name]
    with pytest.raises(MalformedIR, match=rule):
        ExpressionVerifier().verify([build()])


def test_the_sound_neighbours_of_those_are_accepted():
    remainder = unflatten(variable(Axis(99)), [10], [1])[0]
    assert remainder.bounds[0] < 0  # So its bounds alone do not show that it is in range.
    scatter = buffer("scatter", (x(), key(3)), (ROWS, ()), (3,))
    interleaved = assembly(range(0, 6, 2), range(1, 6, 2))
    ExpressionVerifier().verify([x(remainder), x(key(10)), scatter, interleaved, recurrence(conditional=True)])


@pytest.mark.parametrize("name", ["least_squares", "logarithms", "lookahead"])
def test_a_rewrite_is_verified_down_to_its_leaves(name):
    for after, rule in [(add(x(10), 1), "within its buffer's"), (state(), "into a sequential loop"), (i(), "REAL")]:
        with pytest.raises(MalformedIR, match=f"(?s){rule}.*after the pass '{name}'"):
            after_pass(name, [x()], [after])


def test_a_lowered_output_is_closed():
    after_pass("lower", [Array((10,), x()), Array((3,), literal(1))])
    for shape, element, rule in [((9,), x(), "be bound"), ((), state(), "outside every"), ((10,), i(), "REAL or BOOL")]:
        with pytest.raises(MalformedIR, match=rule):
            after_pass("lower", [Array(shape, element)])

"""The tables of built-in functions, against the signatures that stanc lists."""

import functools
import itertools
import re
from collections import defaultdict

import pytest

from cobnut._stan.library.builtins import BUILTINS, match_builtin, unsupported_feature
from cobnut._stan.library.solvers import SOLVERS
from cobnut._stan.value_types import Type, total_promotions, tuple_of
from tests.stan.oracle import needs_stanc, stanc

pytestmark = [needs_stanc, pytest.mark.slow]

BASES = ("int", "real", "vector", "row_vector", "matrix")
TRIED = [Type(base, dims) for base in BASES for dims in range(3)]


def parsed(text):
    found = [Type(base, max(0, len(dims) - 1)) for dims, base in re.findall(r"(?:array(\[,*\]) )?(\w+)", text)]
    return (tuple_of(*found[1:]),) if text.startswith("tuple") else tuple(found)


@functools.cache
def listed():
    """By name and argument types, the result. It leaves out what cobnut refuses by name."""
    found = defaultdict(dict)
    for line in stanc("--dump-stan-math-signatures").stdout.splitlines():
        name, arguments, result = re.fullmatch(r"(\w+)\((.*)\) => (.*)", line).groups()
        if not ("complex" in line or name in SOLVERS or unsupported_feature(name)):
            found[name][parsed(arguments)] = parsed(result)[0]
    return found


def their_result(signatures, given):
    if given in signatures:
        return signatures[given]
    costs = {wanted: total_promotions(given, wanted) for wanted in signatures if len(wanted) == len(given)}
    best = min((wanted for wanted, cost in costs.items() if cost is not None), key=costs.get, default=None)
    return signatures.get(best)


def our_result(name, given):
    return (match := match_builtin(name, given)) and match.result


def test_the_names_are_stancs():
    assert BUILTINS.keys() - {"%/%"} == listed().keys()


def test_each_signature_gives_the_same_type():
    wrong = [
        (name, *map(str, given))
        for name, signatures in listed().items()
        for given, result in signatures.items()
        if our_result(name, given) != result
    ]
    assert not wrong


def test_a_call_with_one_argument_changed_is_taken_only_if_stanc_takes_it():
    wrong = []
    for name, signatures in listed().items():
        shallow = [given for given in signatures if all(each.array_dims < 3 for each in given)]
        seeds = shallow[:: 1 + len(shallow) // 4]
        calls = {(*seed[:n], new, *seed[n + 1 :]) for seed in seeds for n in range(len(seed) + 1) for new in TRIED}
        for given in itertools.chain(calls, (seed[:-1] for seed in seeds)):
            if (ours := our_result(name, given)) and ours != their_result(signatures, given):
                wrong.append((name, *map(str, given)))
    assert not wrong

"""What the body of a loop may do, as its text shows."""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from cobnut._stan.interpreter.windows import MEASURES
from cobnut._stan.syntax import nodes as n


class Effects(NamedTuple):
    assigned: list[str]
    accumulated: set[str]  # Those that it only adds to.
    read_back: set[str]  # The others that it also reads.
    may_leave: bool  # By `break` or `return`.
    draws: bool
    prints: bool
    reads_target: bool


def _children(item: Any) -> list[Any]:
    if isinstance(item, n.Node):
        return [
            getattr(item, each.name) for each in dataclasses.fields(item) if each.name not in ("function", "position")
        ]
    return list(item.values()) if isinstance(item, dict) else item if isinstance(item, list) else []


def walk(root: Any, into_functions: bool = False) -> Iterator[n.Node]:
    waiting, entered = [root], set[n.Function]()
    while waiting:
        if isinstance(item := waiting.pop(), n.Node):
            yield item
        if into_functions and (function := getattr(item, "function", None)) and function not in entered:
            entered.add(function)
            waiting.append(function)
        waiting += _children(item)


def _is_same(one: Any, other: Any) -> bool:
    if not isinstance(one, n.Node | list):
        return bool(one == other)
    ours, theirs = _children(one), _children(other)
    return type(one) is type(other) and len(ours) == len(theirs) and all(map(_is_same, ours, theirs))


def addends_of(assignment: n.Assignment) -> list[tuple[str, n.Expression]] | None:
    """The signs and the terms, if it only adds them to its target: `x += a`, `x = x + a - b` or `x = a + x`."""
    if assignment.operator:
        return [(assignment.operator, assignment.value)] if assignment.operator in "+-" else None
    if any(isinstance(each, n.Call) for each in walk(assignment.target)):
        return None
    found, rest = list[tuple[str, n.Expression]](), assignment.value
    while isinstance(rest, n.Operation) and rest.name in ("add", "subtract"):
        left, right = rest.operands
        if rest.name == "add" and _is_same(right, assignment.target):
            return [("+", left), *found]
        found, rest = [(rest.operator, right), *found], left
    return found if found and _is_same(rest, assignment.target) else None


def _names_in(target: n.Expression) -> list[str]:
    while isinstance(target, n.Indexing | n.Member):
        target = target.container
    if isinstance(target, n.Collection):
        return [name for each in target.elements for name in _names_in(each)]
    assert isinstance(target, n.Variable)
    return [target.name]


def breaks(item: Any) -> bool:
    if isinstance(item, n.Jump):
        return item.kind == "break"
    return isinstance(item, n.Block | n.If | list) and any(map(breaks, _children(item)))


def values_read(item: Any) -> set[str]:
    """The variables whose values it reads, and not just their sizes."""
    if isinstance(item, n.Call) and item.name in MEASURES and isinstance(item.arguments[0], n.Variable):
        return set()
    return {item.name} if isinstance(item, n.Variable) else set().union(*map(values_read, _children(item)))


def effects_of(body: n.Block) -> Effects:
    own, reached = list(walk(body)), list(walk(body, into_functions=True))
    mentions = Counter(each.name for each in own if isinstance(each, n.Variable))
    targets, adding = Counter[str](), Counter[str]()
    for each in (each for each in own if isinstance(each, n.Assignment)):
        for name in _names_in(each.target):
            targets[name] += 1
            mentions[name] += bool(each.operator)
            adding[name] += 2 * bool(addends_of(each))
    accumulated = {name for name in targets if adding[name] == mentions[name]}
    return Effects(
        list(targets),
        accumulated,
        {name for name in targets if mentions[name] > targets[name]} - accumulated,
        breaks(body) or any(isinstance(each, n.Return) for each in own),
        any(isinstance(each, n.Call) and each.name.endswith("_rng") for each in reached),
        any(isinstance(each, n.Message) and each.kind == "print" for each in reached),
        any(isinstance(each, n.Target) for each in reached),
    )


def fixed_exit(body: n.Block) -> n.Expression | None:
    """The `c` of `if (c) break;`, where that is the body's one way out and nothing in the body changes `c`."""
    exits, own = [each for each in body.statements if breaks(each)], list(walk(body))
    if len(exits) != 1 or not isinstance(test := exits[0], n.If) or any(isinstance(each, n.Return) for each in own):
        return None
    is_plain = not test.if_false and all(isinstance(each, n.Jump) for each in test.if_true.statements[:1])
    jumps = [each for each in walk(body.statements[: body.statements.index(test) + 1]) if isinstance(each, n.Jump)]
    changed = {*effects_of(body).assigned, *(each.name for each in own if isinstance(each, n.Declaration))}
    is_pure = all(
        not isinstance(each, n.Target)
        and not (isinstance(each, n.Variable) and each.name in changed)
        and not (isinstance(each, n.Call) and (each.function or each.name.endswith("_rng")))
        for each in walk(test.condition)
    )
    return test.condition if is_plain and len(jumps) == 1 and is_pure else None

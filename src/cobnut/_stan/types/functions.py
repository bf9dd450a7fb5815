"""Checks the functions block."""

from cobnut._stan.library.builtins import match_builtin
from cobnut._stan.syntax import nodes as n
from cobnut._stan.syntax.positions import error_at
from cobnut._stan.types.calls import PROBABILITIES, is_solver, normalised
from cobnut._stan.types.scope import UNNORMALISED, Scope, check_name
from cobnut._stan.types.statements import check_block
from cobnut._stan.value_types import REAL, Type, listed


def collect(functions: list[n.Function]) -> dict[str, list[n.Function]]:
    """The definitions of each name. A function may call one that is defined below it."""
    defined: dict[tuple[str, tuple[Type, ...]], n.Function] = {}
    for function in sorted(functions, key=lambda each: each.body is None):
        _check_head(function)
        name, key = function.name, (function.name, function.argument_types)
        earlier = defined.setdefault(key, function)
        if earlier.body is None:
            message = f"{name}{listed(key[1])} has no body, and cobnut does not support external C++. Write it in Stan."
            raise error_at(function.position, message)
        if earlier is not function and (function.body or function.result != earlier.result):
            raise error_at(function.position, f"{name} is already defined for {listed(key[1])}. Rename one.")
    found: dict[str, list[n.Function]] = {}
    for function in defined.values():
        found.setdefault(function.name, []).append(function)
    return found


def _check_head(function: n.Function) -> None:
    name, position, given = function.name, function.position, function.argument_types
    check_name(name, position)
    if name.endswith(UNNORMALISED):
        raise error_at(position, f"Stan makes {name} by itself. Define {normalised(name)}.")
    if is_solver(name) or ((builtin := match_builtin(name, given)) and not builtin.promotions):
        raise error_at(position, f"Stan already has {name}{listed(given)}. Rename this function, or remove it.")
    if name.endswith(PROBABILITIES) and function.result != REAL:
        raise error_at(position, f"{name} is a probability function. Make it return real.")
    if name.endswith("_lpdf") and (not given or given[0].is_discrete):
        raise error_at(
            position, f"The first argument of {name} must be continuous. For integers, end its name in _lpmf."
        )
    if name.endswith("_lpmf") and not (given and given[0].is_discrete):
        raise error_at(position, f"The first argument of {name} must be integers. For reals, end its name in _lpdf.")


def check_body(function: n.Function, scope: Scope) -> None:
    assert function.body
    scope.function = function
    with scope.inner():
        for each in function.arguments:
            scope.declare(each.name, each.position, each.type, is_constant=True, is_data=each.is_data)
        check_block(function.body, scope)
    scope.function = None
    if function.result.base != "void" and not _always_leaves(function.body):
        raise error_at(function.position, f"{function.name} can end without a value. Give every branch a return.")


def _always_leaves(statement: n.Statement | None) -> bool:
    """As stanc judges it. That takes a loop to run at least once, so running a function may still find no value."""
    match statement:
        case n.Return() | n.Message(kind="reject" | "fatal_error"):
            return True
        case n.Block(statements=statements):
            first = next((each for each in statements if _jumps(each) or _always_leaves(each)), None)
            return first is not None and not _jumps(first)
        case n.If():
            return _always_leaves(statement.if_true) and _always_leaves(statement.if_false)
        case n.While(condition=n.Number(value=value), body=body) if value:
            return not _jumps(body, ("break",))
        case n.While() | n.For():
            return _always_leaves(statement.body)
    return False


def _jumps(statement: n.Statement | None, kinds: tuple[str, ...] = ("break", "continue")) -> bool:
    """Whether it may leave the turn of the loop that it stands in."""
    match statement:
        case n.Block(statements=statements):
            return any(_jumps(each, kinds) for each in statements)
        case n.If():
            return _jumps(statement.if_true, kinds) or _jumps(statement.if_false, kinds)
    return isinstance(statement, n.Jump) and statement.kind in kinds

"""Checks statements."""

from cobnut._stan.syntax import nodes as n
from cobnut._stan.syntax.positions import error_at
from cobnut._stan.types import calls
from cobnut._stan.types.assignments import check_assignment, check_fits
from cobnut._stan.types.declarations import check_declaration
from cobnut._stan.types.expressions import annotate, check, check_condition, check_slice
from cobnut._stan.types.scope import UNNORMALISED, Scope
from cobnut._stan.value_types import INT, REAL, VOID, Type

_PLACES = {"target": (("model",), ("_lp",)), "jacobian": (("transformed parameters",), ("_jacobian",))}


def check_block(block: n.Block, scope: Scope) -> None:
    with scope.inner():
        for statement in block.statements:
            check_statement(statement, scope)


def check_statement(statement: n.Statement, scope: Scope) -> None:
    position = statement.position
    match statement:
        case n.Declaration():
            check_declaration(statement, scope, is_local=True)
        case n.Assignment():
            check_assignment(statement, scope)
        case n.CallStatement(call=call):
            if annotate(call, scope) != VOID:
                raise error_at(
                    position, f"{call.name} returns {call.type}, which is lost. Assign it, or write target +=."
                )
        case n.Tilde():
            _check_tilde(statement, scope)
        case n.Increment(total=total):
            scope.require(position, f"{total} +=", *_PLACES[total])
            check(statement.value, scope)
        case n.Jump(kind=kind) if not scope.loops:
            raise error_at(position, f"{kind} may only stand in a loop. Use an if.")
        case n.Return():
            _check_return(statement, scope)
        case n.Message(parts=parts):
            for part in parts:
                if isinstance(part, n.Expression):
                    check(part, scope)
        case n.Block():
            check_block(statement, scope)
        case n.If():
            check_condition(statement.condition, scope)
            for branch in filter(None, (statement.if_true, statement.if_false)):
                check_block(branch, scope)
        case n.While() | n.For():
            _check_loop(statement, scope)


def _check_loop(loop: n.While | n.For, scope: Scope) -> None:
    with scope.inner():
        if isinstance(loop, n.While):
            check_condition(loop.condition, scope)
        else:
            variable = loop.variable
            variable.type, variable.is_data = _item_of(loop.over, scope), getattr(loop.over, "is_data", True)
            scope.declare(variable.name, variable.position, variable.type, is_constant=True, is_data=variable.is_data)
        scope.loops += 1
        check_block(loop.body, scope)
        scope.loops -= 1


def _item_of(over: n.Expression | n.Slice, scope: Scope) -> Type:
    if isinstance(over, n.Slice):
        check_slice(over, scope)
        return INT
    if not check(over, scope).axes:
        raise error_at(over.position, f"A loop cannot run over {over.type}. Give a range, such as 1:N, or a container.")
    return over.type.array(-1) if over.type.array_dims else REAL


def _check_return(statement: n.Return, scope: Scope) -> None:
    if not (function := scope.function):
        raise error_at(statement.position, "return may only stand in a function. Use an if.")
    if (function.result == VOID) != (statement.value is None):
        remedy = "Remove the value" if statement.value else "Give it a value"
        raise error_at(statement.position, f"{function.name} returns {function.result}. {remedy}.")
    if statement.value:
        check(statement.value, scope)
        check_fits(statement.value, function.result, f"The result of {function.name}")


def _check_tilde(tilde: n.Tilde, scope: Scope) -> None:
    call, family = tilde.call, tilde.call.name
    scope.require(tilde.position, "A statement with ~", *_PLACES["target"])
    if family.endswith(calls.PROBABILITIES):
        raise error_at(call.position, f"After ~ comes a distribution's bare name. Write {family.rpartition('_')[0]}.")
    names = [family + suffix for suffix in UNNORMALISED if calls.is_known(calls.normalised(family + suffix), scope)]
    if not names:
        raise calls.unknown_function(n.Call(call.position, f"{family}_lpdf", []), scope)
    for argument in call.arguments:
        check(argument, scope)
    for call.name in reversed(names):  # An integer outcome takes a mass before a density.
        if calls.resolve(call, scope):
            break
    else:
        raise calls.mismatch(call, scope)
    call.type, call.is_data = REAL, all(each.is_data for each in call.arguments)
    _check_truncation(tilde, family, scope)


def _check_truncation(tilde: n.Tilde, family: str, scope: Scope) -> None:
    """With both bounds the mass is a difference of `_lcdf`s, and with only a lower one it is `_lccdf`."""
    for side, bound in (("lower", tilde.lower), ("upper", tilde.upper)):
        if bound is None:
            continue
        if not check(bound, scope).is_scalar:
            raise error_at(bound.position, f"A truncation's bound is a scalar, and this is {bound.type}. Use a loop.")
        for suffix in ("_lccdf", "_lcdf")[:: 1 if tilde.upper else -1]:
            tail = n.Call(bound.position, family + suffix, [bound, *tilde.call.arguments[1:]], True, type=REAL)
            if not calls.resolve(tail, scope):
                needed = f"{tail.name}{calls.listed(calls.types_of(tail.arguments))}"
                raise error_at(bound.position, f"This truncation needs a function {needed}. Define that.")
            tilde.tails[side] = tail

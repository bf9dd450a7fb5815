"""Gives an expression and its parts their types, and says which of them are data."""

import functools

from cobnut._stan.library.builtins import BUILTINS, match_builtin
from cobnut._stan.library.operators import INFIX, PREFIX
from cobnut._stan.syntax import nodes as n
from cobnut._stan.syntax.positions import error_at
from cobnut._stan.types import calls
from cobnut._stan.types.scope import DATA_BLOCKS, Scope
from cobnut._stan.value_types import INT, MATRIX, REAL, ROW_VECTOR, VECTOR, VOID, Type, common_type, listed, tuple_of


def check(expression: n.Expression, scope: Scope) -> Type:
    """For one whose value is used."""
    if annotate(expression, scope) == VOID:
        raise error_at(expression.position, "This function returns nothing, so call it as a statement of its own.")
    return expression.type


def check_integer(expression: n.Expression, scope: Scope, what: str, remedy: str = "") -> None:
    if check(expression, scope) != INT:
        remedy = remedy or "Declare its variables int, divide with %/%, or convert data with to_int."
        raise error_at(expression.position, f"{what} must be an int, and this is {expression.type}. {remedy}")


def check_condition(condition: n.Expression, scope: Scope) -> None:
    check_integer(condition, scope, "A condition", "Compare a number, as in x != 0.")


def annotate(expression: n.Expression, scope: Scope) -> Type:
    parts: list[n.Expression] = []
    match expression:
        case n.Number(value=value):
            expression.type = INT if isinstance(value, int) else REAL
        case n.Variable():
            _check_variable(expression, scope)
        case n.Target():
            scope.require(expression.position, "target()", ("model", "transformed parameters"), ("_lp",))
            expression.type, expression.is_data = REAL, False
        case n.Call():
            expression.type, parts = _type_of_call(expression, scope), expression.arguments
        case n.Operation(operands=parts):
            for each in parts:
                check(each, scope)
            expression.name, expression.type = apply_operator(expression, expression.operator, calls.types_of(parts))
        case n.Choice():
            check_condition(expression.condition, scope)
            parts = [expression.if_true, expression.if_false]
            expression.type = _common_type(parts, scope, "The branches of ?:")
        case n.Collection(elements=parts):
            expression.type = _type_of_collection(expression, scope)
        case n.Indexing():
            expression.type, parts = _type_of_indexing(expression, scope), [expression.container]
        case n.Member():
            expression.type, parts = _type_of_member(expression, scope), [expression.container]
    if parts:
        expression.is_data = expression.type.is_discrete or all(each.is_data for each in parts)
    return expression.type


def _check_variable(variable: n.Variable, scope: Scope) -> None:
    binding = scope.find(variable.name, variable.position)
    if scope.is_in_size and binding.block not in DATA_BLOCKS:
        message = (
            f"The size of a block's own variable cannot depend on {variable.name!r}. Compute it in transformed data."
        )
        raise error_at(variable.position, message)
    variable.type, variable.is_data = binding.type, binding.is_data or scope.block == "generated quantities"


def _type_of_call(call: n.Call, scope: Scope) -> Type:
    calls.check_spelling(call, scope)
    for argument in call.arguments[calls.is_solver(call.name) :]:
        check(argument, scope)
    if calls.is_solver(call.name):
        return calls.resolve_solver(call, scope)
    if not (result := calls.resolve(call, scope)):
        raise calls.mismatch(call, scope)
    return result


def apply_operator(use: n.Node, operator: str, given: tuple[Type, ...]) -> tuple[str, Type]:
    """The built-in function that it stands for, and the type of its result."""
    names = (INFIX if given[1:] else PREFIX)[operator]
    for name in names:
        if match := match_builtin(name, given):
            return name, match.result
    if operator in ("*", "/") and given[0] == given[1] and match_builtin("elt_multiply", given):
        raise error_at(use.position, f"{operator} cannot take {listed(given)}. To go by element, write .{operator}")
    raise calls.cannot_take(use, operator, given, [rule.text for name in names for rule in BUILTINS[name]])


def _common_type(parts: list[n.Expression], scope: Scope, what: str) -> Type:
    def join(so_far: Type, part: n.Expression) -> Type:
        if not (common := common_type(so_far, part.type)):
            raise error_at(part.position, f"{what} need one type, and {part.type} follows {so_far}. Convert one.")
        return common

    for each in parts:
        check(each, scope)
    return functools.reduce(join, parts, parts[0].type)


def _type_of_collection(collection: n.Collection, scope: Scope) -> Type:
    elements = collection.elements
    if collection.kind == "tuple":
        return tuple_of(*[check(each, scope) for each in elements])
    if collection.kind == "array":
        return _common_type(elements, scope, "The elements of {...}").array()
    element = _common_type(elements, scope, "The elements of [...]") if elements else REAL
    if element not in (INT, REAL, ROW_VECTOR):
        message = f"[...] holds scalars or row vectors, and not {element}. Transpose a vector, or write {{...}}."
        raise error_at(collection.position, message)
    return MATRIX if element == ROW_VECTOR else ROW_VECTOR


def _type_of_member(member: n.Member, scope: Scope) -> Type:
    container = check(member.container, scope)
    if container.array_dims or not 1 <= member.number <= len(container.members):
        raise error_at(member.position, f"{container} has no member {member.number}. A tuple's members count from 1.")
    return container.members[member.number - 1]


def keeps_axis(index: n.Expression | n.Slice) -> bool:
    return isinstance(index, n.Slice) or index.type != INT


def check_slice(bounds: n.Slice, scope: Scope) -> None:
    for each in filter(None, (bounds.first, bounds.last)):
        check_integer(each, scope, "The end of a range")


def _type_of_indexing(indexing: n.Indexing, scope: Scope) -> Type:
    container, indices = check(indexing.container, scope), indexing.indices
    for index in indices:
        if isinstance(index, n.Slice):
            check_slice(index, scope)
        elif check(index, scope) not in (INT, INT.array()):
            raise error_at(
                index.position, f"An index is an int or an array[] int, and this is {index.type}. Declare it so."
            )
    if len(indices) > container.axes:
        message = f"{container} has {container.axes} dimensions, and this indexes {len(indices)}. Remove an index."
        raise error_at(indexing.position, message)
    kept = [*map(keeps_axis, indices), *[True] * (container.axes - len(indices))]
    of_array, own = kept[: container.array_dims], kept[container.array_dims :]
    element = container.array(-container.array_dims)
    if own and not all(own):
        element = REAL if not any(own) else VECTOR if own[0] else ROW_VECTOR
    return element.array(sum(of_array))

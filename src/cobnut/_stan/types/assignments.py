"""Checks what is assigned to what."""

import itertools

from cobnut._stan.syntax import nodes as n
from cobnut._stan.syntax.positions import error_at
from cobnut._stan.types.expressions import apply_operator, check, keeps_axis
from cobnut._stan.types.scope import Scope
from cobnut._stan.value_types import Type, promotions

_Path = tuple[str | int, ...]  # A variable's name, and then the members of tuples that lead to a part of it.


def check_fits(value: n.Expression, wanted: Type, what: str) -> None:
    if promotions(value.type, wanted) is None:
        message = f"{what} is {wanted}, and this is {value.type}. Convert it, or change the declaration."
        raise error_at(value.position, message)


def check_assignment(assignment: n.Assignment, scope: Scope) -> None:
    target, operator = check(assignment.target, scope), assignment.operator
    paths = sorted(_written(assignment.target, scope), key=lambda path: (path[0], path[1:]))
    for first, second in itertools.pairwise(paths):
        if second[: len(first)] == first:
            raise error_at(assignment.position, f"This assigns to {first[0]!r} twice. Use two statements.")
    value = check(assignment.value, scope)
    if not operator:
        check_fits(assignment.value, target, "The left side")
        return
    assignment.name, result = apply_operator(assignment, operator, (target, value))
    if operator.startswith(".") and result.is_scalar:
        raise error_at(assignment.position, f"{operator}= is for containers. Write {operator[1:]}=.")
    if result != target:
        message = f"The left side is {target}, and {operator}= would make it {result}. Use another variable."
        raise error_at(assignment.position, message)


def _written(target: n.Expression, scope: Scope) -> list[_Path]:
    if isinstance(target, n.Collection) and target.kind == "tuple":
        return [path for each in target.elements for path in _written(each, scope)]
    members, part = list[int](), target
    while isinstance(part, n.Indexing | n.Member):
        if isinstance(part, n.Member):
            members.insert(0, part.number)
        elif part is not target and any(map(keeps_axis, part.indices)):
            raise error_at(
                part.position, "On the left, only the last brackets may hold a range or an array. Join them."
            )
        part = part.container
    if not isinstance(part, n.Variable):
        raise error_at(target.position, "This cannot be assigned to. Put a variable, or a part of one, on the left.")
    binding = scope.find(part.name, part.position)
    if binding.is_constant:
        message = f"{part.name!r} is an argument or a loop's variable, so it cannot change. Copy it to a new variable."
        raise error_at(part.position, message)
    if binding.block != scope.block:
        message = (
            f"{part.name!r} belongs to the {binding.block} block, so it cannot change here. Copy it to a new variable."
        )
        raise error_at(part.position, message)
    return [(part.name, *members)]

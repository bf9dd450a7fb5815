"""Checks the declaration of a variable."""

from cobnut._stan.syntax import nodes as n
from cobnut._stan.syntax.positions import error_at
from cobnut._stan.types.assignments import check_fits
from cobnut._stan.types.expressions import check, check_integer
from cobnut._stan.types.scope import Scope
from cobnut._stan.value_types import INT


def check_declaration(declaration: n.Declaration, scope: Scope, is_local: bool) -> None:
    """A block's own variables, but for the model's, are not local."""
    type_, position = declaration.sized.type, declaration.position
    _check_sized(declaration.sized, scope, is_local)
    if not is_local and scope.block.endswith("parameters") and type_.has_integers:
        remedy = "Sum it out of the model" if scope.block == "parameters" else "Declare it within braces"
        raise error_at(position, f"The {scope.block} block cannot have an integer. {remedy}.")
    scope.declare(declaration.name, position, type_, is_constant=False)  # Stan lets its own value read it.
    if declaration.value:
        if scope.block in ("data", "parameters"):
            raise error_at(position, f"The {scope.block} block only declares. Move this to transformed {scope.block}.")
        check(declaration.value, scope)
        check_fits(declaration.value, type_, repr(declaration.name))


def _check_sized(sized: n.SizedType, scope: Scope, is_local: bool) -> None:
    if is_local and (sized.bounds or n.BASES.get(sized.kind, sized.kind) != sized.kind):
        message = f"A local variable has no constraint. Declare it {n.BASES[sized.kind]}, with no <...>."
        raise error_at(sized.position, message)
    scope.is_in_size = not is_local
    for size in (*sized.array_sizes, *sized.sizes):
        check_integer(size, scope, "A size")
    scope.is_in_size = False
    for name, bound in sized.bounds.items():
        if sized.kind == "int" and name not in ("lower", "upper"):
            raise error_at(bound.position, f"An int has no {name}. Remove it.")
        given = check(bound, scope)
        if given != sized.type and not (given == INT if sized.type == INT else given.is_scalar):
            wanted = dict.fromkeys(["int" if sized.kind == "int" else "real", str(sized.type)])
            raise error_at(bound.position, f"This {name} is {given}. Make it {' or '.join(wanted)}.")
    for member in sized.members:
        _check_sized(member, scope, is_local)

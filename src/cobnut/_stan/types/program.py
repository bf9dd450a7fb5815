"""Checks a whole program."""

from cobnut._stan.syntax import nodes as n
from cobnut._stan.syntax.positions import error_at
from cobnut._stan.types.declarations import check_declaration
from cobnut._stan.types.functions import check_body, collect
from cobnut._stan.types.scope import Scope
from cobnut._stan.types.statements import check_statement


def check_program(program: n.Program) -> n.Program:
    """Fills in the types and the meanings of its calls, or raises a `StanError` at its first mistake."""
    scope = Scope(collect(program.functions))
    for function in program.functions:
        if function.body:
            check_body(function, scope)
    for scope.block, statements in program.blocks.items():
        if scope.block == "model":
            with scope.inner():
                for statement in statements:
                    check_statement(statement, scope)
        else:
            _check_own_variables(statements, scope)
    return program


def _check_own_variables(statements: list[n.Statement], scope: Scope) -> None:
    for statement in statements:
        if isinstance(statement, n.Declaration):
            check_declaration(statement, scope, is_local=False)
        elif scope.block in ("data", "parameters"):
            message = f"The {scope.block} block only declares. Move this to transformed {scope.block}, or the model."
            raise error_at(statement.position, message)
        else:
            check_statement(statement, scope)

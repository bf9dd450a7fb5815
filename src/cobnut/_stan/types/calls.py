"""Finds the function that a call means, once the types of its arguments are known."""

from cobnut._stan.library.builtins import BUILTINS, REMOVED, match_builtin, unsupported_feature
from cobnut._stan.library.solvers import PARTIAL_SUMS, SOLVERS, Slot, Solver, partial_sum
from cobnut._stan.syntax import nodes as n
from cobnut._stan.syntax.positions import StanError, error_at
from cobnut._stan.types.scope import UNNORMALISED, Scope, suggestion
from cobnut._stan.value_types import Type, listed, promotions, total_promotions

DENSITIES = ("_lpdf", "_lpmf")
PROBABILITIES = (*DENSITIES, *UNNORMALISED, "_cdf", "_lcdf", "_lccdf")

_MOST_LISTED = 8
# Where a function with each suffix may be called: in which blocks, and in functions with which suffixes.
_PLACES: dict[tuple[str, ...], tuple[tuple[str, ...], tuple[str, ...]]] = {
    ("_rng",): (("transformed data", "generated quantities"), ("_rng",)),
    ("_lp",): (("model", "transformed parameters"), ("_lp",)),
    ("_jacobian",): (("transformed parameters",), ("_jacobian",)),
    UNNORMALISED: (("model",), DENSITIES),
}


def normalised(name: str) -> str:
    """The name under which a `_lupdf` or a `_lupmf` is defined."""
    return f"{name[:-6]}_lp{name[-2:]}" if name.endswith(UNNORMALISED) else name


def is_solver(name: str) -> bool:
    return name in SOLVERS or name in PARTIAL_SUMS


def is_known(name: str, scope: Scope) -> bool:
    return name in scope.functions or name in BUILTINS or is_solver(name)


def types_of(arguments: list[n.Expression]) -> tuple[Type, ...]:
    return tuple(each.type for each in arguments)


def check_spelling(call: n.Call, scope: Scope) -> None:
    """Before its arguments are checked, since those of an unknown function may be other than variables."""
    name = call.name
    if not is_known(normalised(name), scope):
        raise unknown_function(call, scope)
    if call.has_bar and not name.endswith(PROBABILITIES):
        raise error_at(call.position, f"{name} is no probability function, so it takes a comma in place of the |.")
    if name.endswith(PROBABILITIES) and not call.has_bar and len(call.arguments) > 1:
        raise error_at(call.position, f"Put a | after the first argument, as in {name}(y | ...).")
    check_place(name, call, scope)


def check_place(name: str, use: n.Node, scope: Scope) -> None:
    for suffixes, places in _PLACES.items():
        if name.endswith(suffixes):
            scope.require(use.position, f"A call of {name}", *places)
    if scope.is_in_size and name.endswith("_rng"):
        raise error_at(
            use.position, "A block's own variable cannot have a random size. Draw it in transformed data first."
        )


def unknown_function(call: n.Call, scope: Scope) -> StanError:
    name = call.name
    if feature := unsupported_feature(name):
        return error_at(call.position, f"cobnut does not support {feature}, and so not {name}.")
    modern = [name.removesuffix(old) + new for old, new in _OLD_SUFFIXES if name.endswith(old)]
    if replacement := REMOVED.get(name) or next((each for each in modern if is_known(each, scope)), None):
        return error_at(call.position, f"Stan no longer has {name}. Write {replacement}.")
    remedy = suggestion(name, [*scope.functions, *BUILTINS, *SOLVERS]) or "Define it in the functions block."
    return error_at(call.position, f"There is no function {name!r}. {remedy}")


_OLD_SUFFIXES = (("_ccdf_log", "_lccdf"), ("_cdf_log", "_lcdf"), ("_log", "_lpdf"), ("_log", "_lpmf"))


def resolve(call: n.Call, scope: Scope) -> Type | None:
    """Sets the call's `function`, and returns its type. None if no signature takes its arguments."""
    name, given = normalised(call.name), types_of(call.arguments)
    found: list[tuple[int, Type, n.Function | None]] = [
        (count, function.result, function)
        for function in scope.functions.get(name, ())
        if (count := total_promotions(given, function.argument_types)) is not None
    ]
    if builtin := match_builtin(name, given):
        found.append((*builtin, None))
    if not found:
        return None
    found.sort(key=lambda each: each[0])
    if found[1:] and found[0][0] == found[1][0]:
        message = f"Two definitions of {name} suit {listed(given)} equally well. Make an integer argument a real."
        raise error_at(call.position, message)
    _, result, call.function = found[0]
    if call.function:
        check_data(call.arguments, [each.is_data for each in call.function.arguments], name)
    elif name == "to_int":
        check_data(call.arguments, [True], name)
    return result


def mismatch(call: n.Call, scope: Scope) -> StanError:
    name = normalised(call.name)
    ways = [listed(each.argument_types) for each in scope.functions.get(name, ())]
    return cannot_take(call, name, types_of(call.arguments), ways + [rule.text for rule in BUILTINS.get(name, ())])


def cannot_take(use: n.Node, name: str, given: tuple[Type, ...], ways: list[str]) -> StanError:
    lines = "".join(f"\n    {each}" for each in [*ways[:_MOST_LISTED], *["and more"] * (len(ways) > _MOST_LISTED)])
    remedy = "Convert an argument, as with to_vector or a transpose, to suit one of"
    return error_at(use.position, f"{name} cannot take {listed(given)}. {remedy}:{lines}")


def check_data(arguments: list[n.Expression], must_be_data: list[bool], name: str) -> None:
    for argument, must in zip(arguments, must_be_data, strict=False):
        if must and not argument.is_data:
            message = f"This argument of {name} must be data. Compute it in transformed data, or declare it `data`."
            raise error_at(argument.position, message)


def resolve_solver(call: n.Call, scope: Scope) -> Type:
    """All its arguments but the first have their types."""
    named, *arguments = call.arguments or [call]
    if not isinstance(named, n.Variable) or normalised(named.name) not in scope.functions:
        raise error_at(named.position, f"{call.name} takes first the name of a function from the functions block.")
    solver = _solver_of(call, arguments)
    own = next((way for way in solver.own if _suit(arguments[: len(way) if solver.is_variadic else None], way)), None)
    if own is None:
        more = ", ..." * solver.is_variadic
        ways = [f"(function, {', '.join(map(str, way))}{more})" for way in solver.own]
        raise cannot_take(call, call.name, (Type("function"), *types_of(arguments)), ways)
    check_data(arguments, [each.is_data for each in own], call.name)
    named.function = _find_callback(call, named, solver, arguments[len(own) :], scope)
    return solver.result


def _solver_of(call: n.Call, arguments: list[n.Expression]) -> Solver:
    if call.name in SOLVERS:
        return SOLVERS[call.name]
    if not (arguments and arguments[0].type.array_dims and arguments[0].type.is_numeric):
        raise error_at(call.position, f"{call.name} takes second the array to slice. Convert it, as with to_array_1d.")
    return partial_sum(arguments[0].type)


def _suit(arguments: list[n.Expression], slots: list[Slot]) -> bool:
    return total_promotions(types_of(arguments), tuple(each.type for each in slots)) is not None


def _find_callback(
    call: n.Call, named: n.Variable, solver: Solver, more: list[n.Expression], scope: Scope
) -> n.Function:
    allowed = (*DENSITIES, *UNNORMALISED) if call.name in PARTIAL_SUMS else ()
    if named.name.endswith(("_rng", "_lp", "_jacobian", *DENSITIES, *UNNORMALISED)) and not named.name.endswith(
        allowed
    ):
        raise error_at(named.position, f"{call.name} cannot take a function with this suffix. Rename it.")
    check_place(named.name, named, scope)
    given, count = tuple(each.type for each in solver.given), len(solver.given)
    found = [
        (cost, function)
        for function in scope.functions[normalised(named.name)]
        if function.argument_types[:count] == given
        and promotions(function.result, solver.wanted) == 0
        and (cost := total_promotions(types_of(more), function.argument_types[count:])) is not None
    ]
    if not found:
        wanted = f"{solver.wanted} {named.name}{listed((*given, *types_of(more)))}"
        raise error_at(named.position, f"For these arguments, {call.name} needs a function {wanted}. Define that.")
    function = min(found, key=lambda each: each[0])[1]
    for slot, argument in zip(solver.given, function.arguments, strict=False):
        if argument.is_data and not (slot.is_data or slot.type.is_discrete):
            raise error_at(argument.position, f"{call.name} passes no data here. Remove `data`.")
    check_data(more, [each.is_data for each in function.arguments[count:]], named.name)
    return function

"""The functions whose first argument is a user's function."""

from typing import NamedTuple

from cobnut._stan.library.rules import parse_type
from cobnut._stan.value_types import Type


class Slot(NamedTuple):
    type: Type
    is_data: bool

    def __str__(self) -> str:
        return f"{'data ' * self.is_data}{self.type}"


class Solver(NamedTuple):
    """If it is variadic, any arguments after its own go to the user's function after the `given` ones."""

    given: list[Slot]  # To the user's function,
    wanted: Type  # which returns this.
    own: list[list[Slot]]  # Each way to call it.
    result: Type
    is_variadic: bool


def _slots(text: str) -> list[Slot]:
    """A ! marks data."""
    return [Slot(parse_type(word.lstrip("!")), word.startswith("!")) for word in text.split()]


def _solvers(names: str, function: str, *ways: str, result: str, is_variadic: bool = True) -> dict[str, Solver]:
    given, wanted = function.split(" -> ")
    solver = Solver(_slots(given), parse_type(wanted), list(map(_slots, ways)), parse_type(result), is_variadic)
    return dict.fromkeys(names.split(), solver)


def _with_tolerances(names: str, function: str, own: str, result: str) -> dict[str, Solver]:
    longer = " ".join(f"{name}_tol" for name in names.split())
    return _solvers(names, function, own, result=result) | _solvers(
        longer, function, f"{own} !real !real !int", result=result
    )


def _fixed(names: str, function: str, own: str, optional: str, result: str) -> dict[str, Solver]:
    ways = dict.fromkeys([own, f"{own} {optional}".strip()])
    return _solvers(names, function, *ways, result=result, is_variadic=False)


_ODE, _TIMES = "real vector -> vector", "vector real real[]"
_ADJOINT = f"{_TIMES} !real !vector !real !vector !real !real !int !int !int !int !int"
_ROWS = "!real[] !int[]"
_OLD_ODE = f"real real[] real[] {_ROWS} -> real[]", f"real[] real real[] real[] {_ROWS}"
_SYSTEM, _TOLERANCES = f"vector vector {_ROWS} -> vector", "!real !real !real"

SOLVERS = {
    **_with_tolerances("ode_rk45 ode_ckrk ode_adams ode_bdf", _ODE, _TIMES, "vector[]"),
    **_solvers("ode_adjoint_tol_ctl", _ODE, _ADJOINT, result="vector[]"),
    **_with_tolerances("dae", "real vector vector -> vector", "vector vector !real !real[]", "vector[]"),
    **_with_tolerances("solve_newton solve_powell", "vector -> vector", "vector", "vector"),
    **_fixed("integrate_ode_rk45 integrate_ode_adams integrate_ode_bdf", *_OLD_ODE, _TOLERANCES, "real[,]"),
    **_fixed("integrate_ode", *_OLD_ODE, "", "real[,]"),
    **_fixed("algebra_solver algebra_solver_newton", _SYSTEM, f"vector vector {_ROWS}", _TOLERANCES, "vector"),
    **_fixed("integrate_1d", f"real real real[] {_ROWS} -> real", f"real real real[] {_ROWS}", "!real", "real"),
    **_fixed("map_rect", _SYSTEM, "vector vector[] !real[,] !int[,]", "", "vector"),
}

PARTIAL_SUMS = ("reduce_sum", "reduce_sum_static")


def partial_sum(sliced: Type) -> Solver:
    """`reduce_sum`, for an array of that type."""
    array, (whole,), real = Slot(sliced, False), _slots("int"), parse_type("real")
    return Solver([array, whole, whole], real, [[array, whole]], real, True)

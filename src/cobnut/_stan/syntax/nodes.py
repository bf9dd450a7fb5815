"""The tree of a Stan program. The parser builds it, and the type checker fills in the fields that have defaults."""

from dataclasses import dataclass, field
from typing import dataclass_transform

from cobnut._stan.syntax.positions import Position
from cobnut._stan.value_types import VOID, Type, tuple_of

BLOCKS = ("data", "transformed data", "parameters", "transformed parameters", "model", "generated quantities")


@dataclass_transform(eq_default=False, field_specifiers=(field,))
class _Fields:
    """Each subclass is a dataclass that compares by identity."""

    def __init_subclass__(cls) -> None:
        dataclass(eq=False)(cls)


class Node(_Fields):
    position: Position
    depth: int = field(default=1, kw_only=True, repr=False)  # Of the tree from here down.


class Expression(Node):
    type: Type = field(default=VOID, kw_only=True)
    is_data: bool = field(default=True, kw_only=True)  # Whether a function may take it for a `data` argument.


class Number(Expression):
    value: int | float


class Variable(Expression):
    name: str
    function: "Function | None" = None  # If it names one, as the first argument of a solver does.


class Call(Expression):
    name: str
    arguments: list[Expression]
    has_bar: bool = False
    function: "Function | None" = None  # Unless it is built in.


class Operation(Expression):
    operator: str  # As it is written. Its number of operands tells negation from subtraction.
    operands: list[Expression]
    name: str = ""  # Of the built-in function that it stands for.


class Choice(Expression):
    condition: Expression
    if_true: Expression
    if_false: Expression


class Slice(Node):
    first: Expression | None
    last: Expression | None


class Indexing(Expression):
    container: Expression
    indices: list[Expression | Slice]


class Member(Expression):
    container: Expression
    number: int  # From 1.


class Collection(Expression):
    kind: str  # "array" for {a, b}, "row" for [a, b], or "tuple" for (a, b).
    elements: list[Expression]


class Target(Expression):
    """`target()`."""


class SizedType(Node):
    kind: str  # As it is written, such as "simplex".
    array_sizes: list[Expression]
    sizes: list[Expression]
    bounds: dict[str, Expression]  # By "lower", "upper", "offset" or "multiplier".
    members: list["SizedType"]

    @property
    def type(self) -> Type:
        element = tuple_of(*(each.type for each in self.members)) if self.members else Type(BASES[self.kind])
        return element.array(len(self.array_sizes))


BASES = (
    {name: name for name in ("int", "real", "vector", "row_vector", "matrix")}
    | dict.fromkeys(("simplex", "unit_vector", "sum_to_zero_vector", "ordered", "positive_ordered"), "vector")
    | dict.fromkeys(("cholesky_factor_corr", "cholesky_factor_cov", "corr_matrix", "cov_matrix"), "matrix")
    | dict.fromkeys(("sum_to_zero_matrix", "column_stochastic_matrix", "row_stochastic_matrix"), "matrix")
)
"""The type of the values of each kind of declaration."""


class Statement(Node):
    pass


class Declaration(Statement):
    """One variable. `real a, b;` makes two, which share their `sized`."""

    sized: SizedType
    name: str
    value: Expression | None


class Assignment(Statement):
    target: Expression
    operator: str  # "" for `=`, "+" for `+=`, and so on.
    value: Expression
    name: str = ""  # Of that operator's built-in function.


class CallStatement(Statement):
    call: Call


class Tilde(Statement):
    call: Call  # The checker adds `_lupdf` or `_lupmf` to its name. The outcome is its first argument.
    lower: Expression | None
    upper: Expression | None
    tails: dict[str, Call] = field(default_factory=dict)  # Of a truncation, by "lower" and "upper".


class Increment(Statement):
    total: str  # "target" or "jacobian".
    value: Expression


class Jump(Statement):
    kind: str  # "break" or "continue".


class Return(Statement):
    value: Expression | None


class Message(Statement):
    kind: str  # "print", "reject" or "fatal_error".
    parts: list[Expression | str]


class Block(Statement):
    statements: list[Statement]


class If(Statement):
    condition: Expression
    if_true: Block
    if_false: Block | None


class While(Statement):
    condition: Expression
    body: Block


class For(Statement):
    variable: Variable
    over: Expression | Slice
    body: Block


class Argument(Node):
    name: str
    type: Type
    is_data: bool


class Function(Node):
    name: str
    result: Type
    arguments: list[Argument]
    body: Block | None  # None in a forward declaration.

    @property
    def argument_types(self) -> tuple[Type, ...]:
        return tuple(each.type for each in self.arguments)


class Program(_Fields):
    functions: list[Function]
    blocks: dict[str, list[Statement]]  # Each of BLOCKS, in that order.

"""Makes a node for each rule of stan.lark, as the parser reduces it. Nothing here recurses."""

from collections.abc import Callable
from typing import Any, NamedTuple

from lark import Token, Transformer, v_args

from cobnut._stan.syntax import nodes as n
from cobnut._stan.syntax.positions import Position, error_at
from cobnut._stan.value_types import VOID, Type, tuple_of

MOST_DEPTH = 150
"""Of a tree. Each term of a sum and each `else if` is a level. Whatever walks a tree takes a few frames for each."""

_LARGEST_INT = 2**31 - 1
_PUNCTUATION = set("()[]{},;:?~|")
_BOUND_PAIRS = ({"lower", "upper"}, {"offset", "multiplier"})


class _Part(NamedTuple):
    """What a rule gives that is no node."""

    position: Position
    value: Any
    depth: int


def _reduce(method: Callable[..., Any], _: str, children: list[Any], __: Any) -> Any:
    """Calls a method with the position of its rule, and its children but for the punctuation."""
    present = [each for each in children if each is not None]
    position = next((each.value if isinstance(each, Token) else each.position for each in present), None)
    kept = [each for each in children if not (isinstance(each, Token) and each in _PUNCTUATION)]
    result = method(position, *(each.value if isinstance(each, _Part) else each for each in kept))
    depth = max((getattr(each, "depth", 0) for each in present), default=0)
    if (
        isinstance(result, n.Program)
        or position is None
        or (kept and isinstance(result, n.Node) and result is kept[-1])
    ):
        return result
    depth += isinstance(result, n.Node | Type)
    if depth > MOST_DEPTH:
        message = f"This is nested over {MOST_DEPTH} deep, counting each term of a sum. Give its parts variables."
        raise error_at(position, message)
    if not isinstance(result, n.Node):
        return _Part(position, result, depth)
    result.depth = depth
    return result


def _flat(items: tuple[Any, ...]) -> list[Any]:
    """A declaration of several variables is a list, and so is an empty statement."""
    return [each for item in items for each in (item if isinstance(item, list) else [item])]


def _as_block(position: Position, item: Any) -> n.Block:
    return item if isinstance(item, n.Block) else n.Block(position, _flat((item,)))


@v_args(wrapper=_reduce)
class Builder(Transformer[Token, n.Program]):
    def program(self, _: Any, functions: Any, *blocks: Any) -> n.Program:
        return n.Program(functions or [], {name: each or [] for name, each in zip(n.BLOCKS, blocks, strict=True)})

    def contents(self, _: Position, *items: Any) -> list[Any]:
        return _flat(tuple(each for each in items if not isinstance(each, Token)))

    def function(self, _: Position, result: Type, name: Token, *rest: Any) -> n.Function:
        return n.Function(name.value, str(name), result, list(rest[:-1]), rest[-1])

    def void(self, *_: Any) -> Type:
        return VOID

    def undefined(self, _: Position) -> None:
        return None

    def argument(self, _: Position, data: Token | None, type_: Type, name: Token) -> n.Argument:
        return n.Argument(name.value, str(name), type_, data is not None)

    def unsized(self, _: Position, dims: int | None, element: Type) -> Type:
        return element.array(dims or 0)

    def unsized_dims(self, _: Position, __: Token, *commas: None) -> int:
        return 1 + len(commas)

    comma = undefined

    def unsized_tuple(self, _: Position, __: Token, *members: Type) -> Type:
        return tuple_of(*members)

    def plain_kind(self, _: Position, kind: Token) -> Type:
        return Type(str(kind))

    def declarations(self, _: Position, sized: n.SizedType, *declared: Any) -> list[n.Declaration]:
        return [n.Declaration(name.value, sized, str(name), value) for name, value in declared]

    def declared(self, _: Position, name: Token, *rest: Any) -> tuple[Token, n.Expression | None]:
        return name, rest[-1]

    def sized(self, _: Position, array_sizes: list[n.Expression] | None, element: n.SizedType) -> n.SizedType:
        sizes = array_sizes or []
        return n.SizedType(element.position, element.kind, sizes, element.sizes, element.bounds, element.members)

    def array_sizes(self, _: Position, __: Token, *sizes: n.Expression) -> list[n.Expression]:
        return list(sizes)

    def element(self, position: Position, kind: Token, *rest: Any) -> n.SizedType:
        bounds = rest[0] if rest and isinstance(rest[0], dict) else {}
        return n.SizedType(position, str(kind), [], list(rest[bool(bounds) :]), bounds, [])

    def tuple_element(self, position: Position, _: Token, *members: n.SizedType) -> n.SizedType:
        return n.SizedType(position, "tuple", [], [], {}, list(members))

    def bounds(self, position: Position, *items: Any) -> dict[str, n.Expression]:
        bounds = dict(items[1:-1])
        if len(bounds) < len(items) - 2 or not any(bounds.keys() <= pair for pair in _BOUND_PAIRS):
            raise error_at(position, "Give lower and upper, or else offset and multiplier, each at most once.")
        return bounds

    def bound(self, _: Position, kind: Token, __: Token, value: n.Expression) -> tuple[str, n.Expression]:
        return str(kind), value

    def assignment(self, position: Position, target: n.Expression, sign: Token, value: n.Expression) -> n.Assignment:
        return n.Assignment(position, target, sign[:-1], value)

    def call_statement(self, position: Position, call: n.Expression) -> n.CallStatement:
        if isinstance(call, n.Call):
            return n.CallStatement(position, call)
        first = call
        while isinstance(first, n.Operation) and first.operator != "<":
            first = first.operands[0]
        is_arrow = isinstance(first, n.Operation)
        remedy = "Stan no longer assigns with <-. Write =." if is_arrow else "Assign it with =, or give it a ~."
        raise error_at(position, f"This expression is no statement. {remedy}")

    def tilde(self, position: Position, outcome: n.Expression, name: Token, *rest: Any) -> n.Tilde:
        lower, upper = rest[-1] if rest and isinstance(rest[-1], tuple) else (None, None)
        arguments = [outcome, *(each for each in rest if isinstance(each, n.Expression))]
        return n.Tilde(position, n.Call(name.value, str(name), arguments, True), lower, upper)

    def truncation(self, position: Position, name: Token, *bounds: Any) -> tuple[Any, ...]:
        if name != "T":
            raise error_at(position, "Stan expects ';' here, or a truncation such as T[0, ].")
        return bounds

    def increment(self, position: Position, total: Token, _: Token, value: n.Expression) -> n.Increment:
        return n.Increment(position, str(total), value)

    def jump(self, position: Position, kind: Token) -> n.Jump:
        return n.Jump(position, str(kind))

    def return_(self, position: Position, _: Token, value: n.Expression | None) -> n.Return:
        return n.Return(position, value)

    def message(self, position: Position, kind: Token, *parts: n.Expression | str) -> n.Message:
        return n.Message(position, str(kind), list(parts))

    def text(self, _: Position, quoted: Token) -> str:
        return quoted[1:-1]

    def if_(self, position: Position, _: Token, condition: n.Expression, if_true: Any, *rest: Any) -> n.If:
        if_false = None if rest[-1] is None else _as_block(position, rest[-1])
        return n.If(position, condition, _as_block(position, if_true), if_false)

    def while_(self, position: Position, _: Token, condition: n.Expression, body: Any) -> n.While:
        return n.While(position, condition, _as_block(position, body))

    def for_(self, position: Position, _: Token, name: Token, __: Token, first: n.Expression, *rest: Any) -> n.For:
        over = first if rest[-2] is None else n.Slice(first.position, first, rest[-2])
        return n.For(position, n.Variable(name.value, str(name)), over, _as_block(position, rest[-1]))

    def profile(self, _: Position, __: Token, ___: Token, block: n.Block) -> n.Block:
        return block

    def nothing(self, _: Position) -> list[n.Statement]:
        return []

    def block(self, position: Position, *items: Any) -> n.Block:
        return n.Block(position, _flat(items))

    def choice(self, position: Position, *parts: n.Expression) -> n.Choice:
        return n.Choice(position, *parts)

    def infix(self, position: Position, left: n.Expression, operator: Token, right: n.Expression) -> n.Operation:
        return n.Operation(position, str(operator), [left, right])

    def prefix(self, position: Position, operator: Token, operand: n.Expression) -> n.Operation:
        return n.Operation(position, str(operator), [operand])

    def postfix(self, position: Position, operand: n.Expression, operator: Token) -> n.Operation:
        return n.Operation(position, str(operator), [operand])

    def variable(self, position: Position, name: Token) -> n.Variable:
        return n.Variable(position, str(name))

    def number(self, position: Position, digits: Token) -> n.Number:
        return n.Number(position, _integer(position, digits) if digits.replace("_", "").isdigit() else float(digits))

    def call(self, position: Position, name: Token, *arguments: n.Expression) -> n.Call:
        return n.Call(position, str(name), list(arguments))

    def call_with_bar(self, position: Position, name: Token, *arguments: n.Expression) -> n.Call:
        return n.Call(position, str(name), list(arguments), True)

    def target(self, position: Position, _: Token) -> n.Target:
        return n.Target(position)

    def array(self, position: Position, *elements: n.Expression) -> n.Collection:
        return n.Collection(position, "array", list(elements))

    def row(self, position: Position, *elements: n.Expression) -> n.Collection:
        return n.Collection(position, "row", list(elements))

    def tuple_(self, position: Position, *elements: n.Expression) -> n.Collection:
        return n.Collection(position, "tuple", list(elements))

    def parenthesised(self, _: Position, inner: n.Expression) -> n.Expression:
        return inner

    def member(self, position: Position, container: n.Expression, number: Token) -> n.Member:
        return n.Member(position, container, _integer(position, number[1:]))

    def indexing(self, position: Position, container: n.Expression, *indices: Any) -> n.Indexing:
        return n.Indexing(position, container, [each or n.Slice(position, None, None) for each in indices])

    def slice_(self, position: Position, first: n.Expression | None, last: n.Expression | None) -> n.Slice:
        return n.Slice(position, first, last)

    everything = undefined


def _integer(position: Position, digits: str) -> int:
    if (value := float(digits)) > _LARGEST_INT:
        raise error_at(position, f"An integer is at most {_LARGEST_INT:,}. Add a decimal point to make this a real.")
    return int(value)

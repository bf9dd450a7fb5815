"""The types of Stan's values, without sizes or constraints, and which of them can be promoted to which."""

from typing import NamedTuple

_OWN_AXES = {"vector": 1, "row_vector": 1, "matrix": 2}


class Type(NamedTuple):
    base: str  # int, real, vector, row_vector, matrix, tuple or void.
    array_dims: int = 0
    members: tuple["Type", ...] = ()  # Of a tuple.

    def __str__(self) -> str:
        element = f"tuple({', '.join(map(str, self.members))})" if self.members else self.base
        return f"array[{',' * (self.array_dims - 1)}] {element}" if self.array_dims else element

    def array(self, dims: int = 1) -> "Type":
        """An array of these. With a negative `dims`, an element."""
        return self._replace(array_dims=self.array_dims + dims)

    @property
    def axes(self) -> int:
        """How many indices it takes."""
        return self.array_dims + _OWN_AXES.get(self.base, 0)

    @property
    def is_scalar(self) -> bool:
        return self in (INT, REAL)

    @property
    def is_numeric(self) -> bool:
        return self.base not in ("tuple", "void")

    @property
    def is_discrete(self) -> bool:
        return self.base == "int" or (bool(self.members) and all(each.is_discrete for each in self.members))

    @property
    def has_integers(self) -> bool:
        return self.base == "int" or any(each.has_integers for each in self.members)

    def as_real(self) -> "Type":
        return self._replace(base="real") if self.base == "int" else self


INT, REAL, VECTOR, ROW_VECTOR, MATRIX, VOID = map(Type, ("int", "real", "vector", "row_vector", "matrix", "void"))


def tuple_of(*members: Type) -> Type:
    return Type("tuple", 0, members)


def promotions(given: Type, wanted: Type) -> int | None:
    """How many integers must become reals for a value to serve as `wanted`. None if it cannot."""
    if given.members and given.array_dims == wanted.array_dims:
        return total_promotions(given.members, wanted.members)
    return 0 if given == wanted else 1 if given.as_real() == wanted else None


def total_promotions(given: tuple[Type, ...], wanted: tuple[Type, ...]) -> int | None:
    counts = list(map(promotions, given, wanted))
    return None if len(given) != len(wanted) or None in counts else sum(filter(None, counts))


def common_type(first: Type, second: Type) -> Type | None:
    """The least to which both can be promoted."""
    if first.members and (first.array_dims, len(first.members)) == (second.array_dims, len(second.members)):
        members = tuple(filter(None, map(common_type, first.members, second.members)))
        return first._replace(members=members) if len(members) == len(first.members) else None
    return first if first == second else first.as_real() if first.as_real() == second.as_real() else None


def listed(types: tuple[Type, ...]) -> str:
    return f"({', '.join(map(str, types))})"

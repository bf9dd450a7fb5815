"""A tuple is held as a Python tuple of its members, and an array of tuples as a tuple of arrays."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from cobnut._stan.dataflow.boxes import Array
from cobnut._stan.machine.places import Place
from cobnut._stan.machine.variables import Variable

Value: TypeAlias = Array | tuple["Value", ...]
Places: TypeAlias = Place | tuple["Places", ...]
Variables: TypeAlias = Variable | tuple["Variables", ...]


def each_member(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    if type(first) is tuple:
        return tuple(each_member(function, *each) for each in zip(first, *others, strict=True))
    return function(first, *others)


def members(tree: Any) -> Iterator[Any]:
    if type(tree) is tuple:
        for each in tree:
            yield from members(each)
    else:
        yield tree

"""All the tables as one."""

from collections.abc import Sequence
from typing import Any

from cobnut._stan.dataflow.boxes import Array
from cobnut._stan.functions.algebra import ALGEBRA
from cobnut._stan.functions.containers import CONTAINERS
from cobnut._stan.functions.families import FAMILIES
from cobnut._stan.functions.kernels import KERNELS
from cobnut._stan.functions.multivariate import MULTIVARIATE
from cobnut._stan.functions.scalars import SCALARS
from cobnut._stan.functions.state_space import STATE_SPACE
from cobnut._stan.functions.transforms import TRANSFORMS
from cobnut._stan.functions.use import Use
from cobnut._stan.machine.machine import Machine
from cobnut._stan.types.calls import normalised
from cobnut._stan.value_types import Type

IMPLEMENTED = SCALARS | CONTAINERS | ALGEBRA | KERNELS | FAMILIES | MULTIVARIATE | STATE_SPACE | TRANSFORMS


def call_builtin(
    machine: Machine, name: str, types: tuple[Type, ...], arguments: Sequence[Array], by_element: bool = False
) -> Any:
    """A density keeps its constants, whether or not its name asks for them."""
    if not (builtin := IMPLEMENTED.get(name := normalised(name))):
        raise machine.error(f"cobnut does not support {name}. Write it in the functions block, under another name.")
    return builtin(Use(machine, name, types, by_element), *arguments)
